"""`fedcontract serve`: a standing server for analysts' studies, or a server of one study."""

from __future__ import annotations

import argparse
import contextlib
import logging
import pathlib
import time
from collections.abc import Iterable
from typing import Any

import attrs

from fedcontract.audit.policy import Policy
from fedcontract.cli import one_study, shared

SUMMARY = "run analysts' studies on the clients that connect, or train one learning process"


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's flags."""
    add, path = parser.add_argument, pathlib.Path
    add(
        "process",
        nargs="?",
        metavar="MODULE:NAME",
        help="a LearningProcess, or a function that builds one; without it, the server stays up",
    )
    add_server_flags(parser, deadline=3600)
    add = parser.add_argument_group("without MODULE:NAME").add_argument
    standing = [
        add(
            "--work-dir",
            type=path,
            default=path("fedcontract-server"),
            metavar="FOLDER",
            help="for submitted studies (%(default)s)",
        ),
        add("--policy", type=path, metavar="FILE", help="for analysts' contracts, in TOML"),
    ]
    parser.set_defaults(standing_flags=standing, one_study_flags=one_study.configure(parser))


def run(options: argparse.Namespace) -> None:
    """Serve until the one study's last round, or until the server is told to stop."""
    if options.process is None:
        why = "is for one study, so give MODULE:NAME. A standing server's studies set their own"
        _refuse(options, options.one_study_flags, why)
        _stand(options)
    else:
        _refuse(options, options.standing_flags, "is for a server with no MODULE:NAME")
        one_study.run(options, server_options(options))


def add_server_flags(parser: argparse.ArgumentParser, *, deadline: float) -> None:
    """Declare the flags that every server has."""
    add = parser.add_argument
    shared.add_trust(parser, "the server's")
    add("--address", help="default: [::]:7878, or 127.0.0.1:7878 with --insecure")
    add(
        "--deadline",
        type=float,
        default=deadline,
        metavar="SECONDS",
        help="for an answer (%(default)g)",
    )
    add("--grace", type=float, default=60, metavar="SECONDS", help="for a client to return (60)")
    add(
        "--limit",
        action="append",
        default=[],
        metavar="NAME=NUMBER",
        help="one of deploy.Limits, such as max_studies=64",
    )


def server_options(options: argparse.Namespace) -> dict[str, Any]:
    """Those flags, as arguments of `deploy.Server`."""
    names = ("address", "credentials", "insecure", "deadline", "grace")
    return {name: getattr(options, name) for name in names} | {"limits": _limits(options.limit)}


def _stand(options: argparse.Namespace) -> None:
    from fedcontract import deploy

    policy = None if options.policy is None else Policy.from_toml(options.policy)
    with (
        contextlib.suppress(KeyboardInterrupt),
        deploy.Server(
            **server_options(options), work_dir=options.work_dir, policy=policy
        ) as server,
    ):
        print(f"Listening on {server.address}", flush=True)
        logging.getLogger("fedcontract").info("The work folder is %s", options.work_dir.absolute())
        while True:
            time.sleep(1)  # On Windows, Ctrl-C interrupts this and not a wait for a lock.
    print("The server has stopped. Its studies go on when it starts again.")


def _refuse(options: argparse.Namespace, flags: Iterable[argparse.Action], why: str) -> None:
    for flag in flags:
        if getattr(options, flag.dest) != flag.default:
            raise ValueError(f"{flag.option_strings[0]} {why}.")


def _limits(given: Iterable[str]) -> Any:
    from fedcontract.deploy import Limits

    defaults, chosen = attrs.asdict(Limits()), {}
    for text in given:
        name, _, value = text.partition("=")
        if (name := name.strip().replace("-", "_")) not in defaults:
            raise ValueError(f"There is no limit {name!r}. The limits are {', '.join(defaults)}.")
        try:
            chosen[name] = type(defaults[name])(value)
        except ValueError:
            raise ValueError(f"Expected --limit {name}=NUMBER but got {text!r}.") from None
    return Limits(**chosen)
