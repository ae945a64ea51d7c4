"""`fedcontract flower`: run the folder of a Flower app, unchanged."""

from __future__ import annotations

import argparse

from fedcontract.cli import flower_run, flower_serve, flower_site

SUMMARY = "run the folder of a Flower app, unchanged"

# Each has a SUMMARY, `configure(parser)` and `run(options)`, as the commands in `main` have.
_COMMANDS = {"run": flower_run, "serve": flower_serve, "site": flower_site}


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommands."""
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY)
        subparser.set_defaults(command=command, prog=subparser.prog)
        command.configure(subparser)


def run(options: argparse.Namespace) -> int | None:
    """Run the subcommand that was named."""
    status: int | None = options.command.run(options)
    return status
