"""The command line. Reading it imports no TensorFlow, so help and errors come at once."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from absl import app
from absl.flags import argparse_flags

from fedcontract.cli import audit, certs, client, demo, serve, status
from fedcontract.version import VERSION


def main() -> None:
    """Run the subcommand that `sys.argv` names, and exit."""
    app.run(lambda options: options.run(options), flags_parser=_parse)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse_flags.ArgumentParser(
        prog="fedcontract",
        description="Typed federated computation. Add --verbosity=1 for debug logs.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (demo, audit, certs, serve, client, status):
        name, summary = command.__name__.rpartition(".")[2], command.SUMMARY
        command.configure(commands.add_parser(name, help=summary, description=summary))
    options: argparse.Namespace = parser.parse_args(argv[1:])
    return options
