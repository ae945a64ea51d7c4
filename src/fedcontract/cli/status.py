"""`fedcontract status`: a running server's studies, clients, failures and warnings."""

from __future__ import annotations

import argparse

from fedcontract.cli import shared

SUMMARY = "show a running server's studies, clients, failures and warnings"


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's flags."""
    parser.add_argument("address", metavar="HOST:PORT", help="the server")
    shared.add_trust(parser, "an operator's or the server's")
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def run(options: argparse.Namespace) -> None:
    """Ask the server, and print its answer."""
    from fedcontract import deploy
    from fedcontract.deploy.status import as_json

    status = deploy.server_status(
        options.address, credentials=options.credentials, insecure=options.insecure
    )
    print(as_json(status) if options.json else status)
