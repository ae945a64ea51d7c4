"""The command line. Reading it imports no TensorFlow, so help and errors come at once."""

from __future__ import annotations

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence

from absl import app
from absl.flags import argparse_flags

from fedcontract.audit.policy import PolicyError
from fedcontract.cli import (
    approvals,
    audit,
    budget,
    certs,
    client,
    demo,
    flower,
    report,
    serve,
    site,
    status,
    studies,
)
from fedcontract.executors.interface import UnsupportedError
from fedcontract.ir.failures import ComputationError
from fedcontract.simulation.storage import CheckpointError
from fedcontract.version import VERSION

_EXPLAINED = (
    CheckpointError,
    ComputationError,
    ImportError,
    OSError,
    PolicyError,
    TypeError,
    UnsupportedError,
    ValueError,
)
_INTERRUPTED = 130


def main() -> None:
    """Run the subcommand that `sys.argv` names, and exit."""
    # A service manager's request to stop is then as orderly as Ctrl-C.
    on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app.run(_run, flags_parser=_parse)
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)


def _run(options: argparse.Namespace) -> int:
    """Run a subcommand and return its exit status. An expected error is printed, and gives 1."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        return options.run(options) or 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except _EXPLAINED as error:
        logging.getLogger("fedcontract").debug("The traceback:", exc_info=True)
        print(f"{options.prog}: {error}", file=sys.stderr)
        return 1


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse_flags.ArgumentParser(
        prog="fedcontract",
        description="Typed federated computation. Add --verbosity=1 for debug logs.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (
        demo,
        audit,
        certs,
        serve,
        client,
        site,
        approvals,
        report,
        status,
        budget,
        flower,
        *studies.COMMANDS,
    ):
        name, summary = command.__name__.rpartition(".")[2], command.SUMMARY
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=command.run, prog=subparser.prog)
        command.configure(subparser)
    options: argparse.Namespace = parser.parse_args(argv[1:])
    return options
