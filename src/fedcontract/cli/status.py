"""`fedcontract status`: a running server's clients, rounds, bytes and failures."""

from __future__ import annotations

import argparse
import json

import attrs

from fedcontract.cli import shared

SUMMARY = "show a running server's clients, rounds, bytes and failures"


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's flags."""
    parser.add_argument("address", metavar="HOST:PORT", help="the server")
    shared.add_trust(parser, "the server's")
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def run(options: argparse.Namespace) -> None:
    """Ask the server, and print its answer."""
    from fedcontract import deploy

    status = deploy.server_status(
        options.address, credentials=options.credentials, insecure=options.insecure
    )
    print(json.dumps(attrs.asdict(status), indent=2) if options.json else status)
