"""`fedcontract certs`: a federation's certificate authority."""

from __future__ import annotations

import argparse
import pathlib

from fedcontract.cli import shared

SUMMARY = "make a certificate authority, and issue or revoke certificates"


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's flags, and what it runs."""

    def add_list(flag: str, metavar: str, purpose: str) -> None:
        parser.add_argument(
            flag, nargs="+", action="extend", default=[], metavar=metavar, help=purpose
        )

    parser.add_argument(
        "folder", type=pathlib.Path, metavar="FOLDER", help="the authority is made here if need be"
    )
    add_list("--server", "HOST", "issue a certificate to the server that has these names")
    add_list("--client", "ID", "issue a certificate to each of these clients")
    add_list("--revoke", "ID", "revoke the certificates that these clients have so far")
    parser.add_argument("--days", type=int, default=365, help="how long they hold (365)")
    shared.set_command(parser, run)


def run(options: argparse.Namespace) -> None:
    """Revoke first, so that one command can replace a client's certificate."""
    from fedcontract import deploy

    if not (options.server or options.client or options.revoke):
        raise ValueError("Give --server, --client or --revoke.")
    authority = deploy.Authority(options.folder)
    for client in options.revoke:
        print(f"Revoked {client}. Copy {authority.revoke(client)} to the server's credentials.")
    if options.server:
        print(f"For the server: {authority.issue_server(options.server, days=options.days)}")
    for client in options.client:
        print(f"For {client}: {authority.issue_client(client, days=options.days)}")
