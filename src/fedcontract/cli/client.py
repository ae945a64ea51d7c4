"""`fedcontract client`: take part in a federation."""

from __future__ import annotations

import argparse
import ast
import contextlib
import logging
import pathlib
import signal
from collections.abc import Iterator, Mapping
from typing import Any

from fedcontract.audit.policy import Policy
from fedcontract.cli import shared, stopping

SUMMARY = "take part in a federation, with data that stays here"


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's flags."""
    add, path = parser.add_argument, pathlib.Path
    add("address", metavar="HOST:PORT", help="the server")
    add_client_flags(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--data", type=path, metavar="FILE", help="CSV, .xlsx, Parquet or .npz")
    source.add_argument("--loader", metavar="MODULE:NAME", help="a function that returns the data")
    add("--x", nargs="+", metavar="COLUMN", help="the features; COLUMN=VALUE for one-hot")
    add("--y", nargs="+", metavar="COLUMN", help="the table's label, or several for a vector")
    add("--classes", nargs="+", metavar="VALUE", help="a text label's values, in the model's order")
    add(
        "--alias",
        nargs=2,
        action="append",
        default=[],
        metavar=("OWN", "AGREED"),
        help="the study's name for a column or class that this file calls otherwise",
    )
    add("--fill", type=float, metavar="NUMBER", help="for a gap in a feature")
    add("--batch-size", type=int, default=32, metavar="N", help="for --data (32)")
    add("--no-shuffle", action="store_true", help="keep the file's order in every round")
    add(
        "--reader-option",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="such as decimal=, or sheet_name=March",
    )
    add(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that defines Python leaves",
    )


def run(options: argparse.Namespace) -> None:
    """Serve until the server dismisses the client."""
    from fedcontract import deploy

    own = client_options(options)
    for module in options.modules:
        shared.imported(module)
    data = options.loader and shared.imported(options.loader)
    if options.data is not None:
        data = deploy.DataFile(
            options.data,
            x=options.x,
            y=options.y[0] if options.y and len(options.y) == 1 else options.y,
            classes=options.classes,
            aliases=dict(options.alias),
            fill=options.fill,
            batch_size=options.batch_size,
            shuffle=not options.no_shuffle,
            **dict(options.reader_option),
        )
    elif (
        any((options.x, options.y, options.classes, options.alias, options.reader_option))
        or options.fill is not None
    ):
        flags = "--x, --y, --classes, --alias, --fill and --reader-option"
        raise ValueError(f"{flags} describe a file, so give --data.")
    with serving(options, own) as work_dir:
        deploy.run_client(options.address, data, work_dir=work_dir, **own)


def add_client_flags(parser: argparse.ArgumentParser) -> None:
    """Declare the flags that every client has."""
    add, path = parser.add_argument, pathlib.Path
    shared.add_trust(parser, "this client's")
    add("--id", help="default: the name in the certificate")
    add("--policy", type=path, metavar="FILE", help="in TOML; default: the default policy")
    add(
        "--work-dir",
        type=path,
        metavar="FOLDER",
        help="for the log, ledger and states (fedcontract-client-ID, here or beside the policy)",
    )
    add("--share-errors", action="store_true", help="tell the server messages and tracebacks")
    add("--patience", type=float, metavar="SECONDS", help="to reach the server; default: for ever")


def client_options(options: argparse.Namespace) -> dict[str, Any]:
    """Those flags, as arguments of `deploy.run_client`. `serving` gives the work folder."""
    from fedcontract.deploy import Credentials
    from fedcontract.deploy.client import own_id

    credentials = options.credentials and Credentials.load(options.credentials)
    return {
        "credentials": credentials,
        "client_id": own_id(options.id, credentials),
        "policy": Policy() if options.policy is None else Policy.from_toml(options.policy),
        **{name: getattr(options, name) for name in ("insecure", "share_errors", "patience")},
    }


@contextlib.contextmanager
def serving(options: argparse.Namespace, own: Mapping[str, Any]) -> Iterator[pathlib.Path]:
    """The block in which a client with these `client_options` runs. It gives the work folder."""
    folder = options.work_dir or _default_folder(own["client_id"], options.policy, own["policy"])
    logging.getLogger("fedcontract").info("The work folder is %s", folder.absolute())
    try:
        with shared.quick_thread_switches():
            yield folder
    except KeyboardInterrupt:
        stopping.exit_soon(128 + signal.SIGINT)
        raise


def _default_folder(client_id: str, file: pathlib.Path | None, policy: Policy) -> pathlib.Path:
    """The work folder that exists, or a new one here.

    Under `max_rounds` or a budget, a new one goes beside the policy's file, so that its ledger is
    found from anywhere.
    """
    from fedcontract.deploy.participation import work_folder

    here = pathlib.Path(work_folder.usual_name(client_id))
    beside = here if file is None else file.parent / here
    if here.exists() and beside.exists() and not here.samefile(beside):
        raise ValueError(
            f"This client has two work folders, {here.absolute()} and {beside.absolute()}, each "
            "with its own states and ledger. Choose one with --work-dir."
        )
    if policy.has_budget and not beside.exists():
        if here.exists():
            raise ValueError(
                f"A budget's ledger must be found from wherever the client starts. Move "
                f"{here.absolute()} to {beside.absolute()}, or always give it as --work-dir."
            )
        work_folder.refuse_a_second_budget(beside)
    is_limited = policy.max_rounds or policy.has_budget
    return beside if beside.exists() or (is_limited and not here.exists()) else here


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE but got {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return name, value
