"""The subcommands for trainings that are left with a standing server: `submit`, `list` and more."""

from __future__ import annotations

import argparse
import inspect
import json
import pathlib
import sys
import types
from collections.abc import Callable
from typing import Any

from fedcontract.cli import shared
from fedcontract.escaping import printable

# A slip in the address should show soon. Following and fetching dial for as long as it takes.
_FIRST_PATIENCE_SECONDS, _PATIENCE_SECONDS = 2.0, 60.0

Add = Callable[..., object]


def _command(
    name: str,
    summary: str,
    act: Callable[[Any, argparse.Namespace], None],
    *flags: Callable[[Add], None],
) -> types.SimpleNamespace:
    """A subcommand as `main` takes it, whose `act` is given the server's `Studies`."""

    def configure(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("address", metavar="HOST:PORT", help="the server")
        shared.add_trust(parser, "an analyst's or an operator's")
        for declare in flags:
            declare(parser.add_argument)

    def run(options: argparse.Namespace) -> int:
        from fedcontract import deploy

        studies = deploy.Studies(
            options.address,
            credentials=options.credentials,
            insecure=options.insecure,
            patience=_FIRST_PATIENCE_SECONDS,
        )
        studies.list()
        studies.patience = _PATIENCE_SECONDS
        try:
            act(studies, options)
        except (deploy.LimitReached, deploy.StudyFailed) as error:
            print(f"{options.prog}: {error}", file=sys.stderr)
            return 1
        return 0

    return types.SimpleNamespace(__name__=name, SUMMARY=summary, configure=configure, run=run)


def _training_flags(add: Add) -> None:
    add("process", metavar="MODULE:NAME", help="a LearningProcess, or a function that builds one")
    add("--rounds", type=int, required=True, metavar="N")
    add("--name", help="what the sites and the lists call the study (MODULE:NAME)")
    add("--schema", type=pathlib.Path, metavar="FILE", help="the study's columns, in TOML")
    add("--data-set", metavar="NAME", help="which each site trains on (its default)")
    add("--batch-size", type=int, metavar="N", help="default: each site's own")
    add("--no-shuffle", dest="shuffle", action="store_false", help="keep the order of the rows")
    add("--evaluation", metavar="MODULE:NAME", help="a process that measures the model")
    add("--evaluation-data-set", metavar="NAME", help="such as held_out (that of the training)")
    add("--evaluate-every", type=int, metavar="N", help="rounds (1)")
    add("--keep-every", type=int, metavar="N", help="rounds between the models that are kept (1)")
    add("--sites", nargs="+", metavar="ID", help="default: all")
    add("--quorum", type=float, metavar="SHARE", help="of a round's sites that must be left (half)")
    add("--min-clients", type=int, metavar="N", help="sites for any round (the quorum of all)")
    add("--clients-per-round", type=int, metavar="N", help="default: all that are connected")
    add("--sampling-rate", type=float, metavar="CHANCE", help="with which each site is drawn")
    add("--seed", type=int, help="default: 0")
    add("--max-epsilon", type=float, metavar="EPSILON", help="at which a private training ends")
    add("--delta", type=float, help="default: 1e-5")
    add("--follow", action="store_true", help="then print each round, as `follow` does")


def _submit(studies: Any, options: argparse.Namespace) -> None:
    from fedcontract.data.schema import Schema

    names = inspect.signature(studies.submit).parameters
    given = {name: x for name, x in vars(options).items() if name in names and x is not None}
    if options.schema is not None:
        given["schema"] = Schema.from_toml(options.schema)
    for name in given.keys() & ("process", "evaluation"):
        given[name] = shared.process_named(given[name])
    study = studies.submit(**{"name": options.process} | given)
    print(printable(study.id), flush=True)
    if options.follow:
        _print_rounds(study, 0)


def _list_flags(add: Add) -> None:
    add("--json", action="store_true", help="print it as JSON")


def _list(studies: Any, options: argparse.Namespace) -> None:
    from fedcontract.deploy.status import as_json, studies_table

    listed = studies.list()
    if options.json:
        print(json.dumps([json.loads(as_json(study)) for study in listed], indent=2))
    else:
        print(studies_table(listed) or "There is no study.")


def _study_flag(add: Add) -> None:
    add("study", metavar="STUDY", help="its id, or its name")


def _follow_flags(add: Add) -> None:
    add("--after", type=int, default=0, metavar="N", help="leave out the rounds up to this one")


def _follow(studies: Any, options: argparse.Namespace) -> None:
    _print_rounds(studies.get(options.study), options.after)


def _print_rounds(study: Any, after: int) -> None:
    from fedcontract.cli.absences import line_for

    told = None

    def on_status(status: Any) -> None:
        nonlocal told
        now = status.state, status.reason, status.undecided
        if now != told and status.state not in ("running", "failed"):
            _print_state(status)
        told = now

    for record in study.follow(after, on_status=on_status):
        print(line_for(record), flush=True)


def _print_state(status: Any) -> None:
    line = f"The study is {status.state}"
    if status.target:
        line += f", with {status.round:,} of {status.target:,} rounds done"
    if status.undecided:
        line += f". Still to decide: {', '.join(status.undecided)}."
    elif status.state == "waiting":
        line += f". It waits for {status.reason}"
    else:
        line += f": {status.reason}" if status.reason else "."
    print(printable(line), flush=True)


def _fetch_flags(add: Add) -> None:
    add("--round", type=int, metavar="N", help="default: the last that is done")
    add("--output", default="model", metavar="FILE", help="the suffix is added (%(default)s)")


def _fetch(studies: Any, options: argparse.Namespace) -> None:
    path, number = studies.get(options.study)._fetch(pathlib.Path(options.output), options.round)
    print(f"The model of round {number:,} is in {path}")


def _stop(studies: Any, options: argparse.Namespace) -> None:
    _print_state(studies.get(options.study).stop())


def _resume(studies: Any, options: argparse.Namespace) -> None:
    _print_state(studies.get(options.study).resume())


def _delete(studies: Any, options: argparse.Namespace) -> None:
    (study := studies.get(options.study)).delete()
    print(f"The study {printable(study.id)} is deleted.")


COMMANDS = (
    _command("submit", "leave a training with a server", _submit, _training_flags),
    _command("list", "show the studies on a server", _list, _list_flags),
    _command("follow", "print a study's rounds until it ends", _follow, _study_flag, _follow_flags),
    _command("fetch", "save a study's model", _fetch, _study_flag, _fetch_flags),
    _command("stop", "end a study, and keep its models", _stop, _study_flag),
    _command("resume", "go on with a stopped or failed study", _resume, _study_flag),
    _command("delete", "remove a study that has ended, with its models", _delete, _study_flag),
)
