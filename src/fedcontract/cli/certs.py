"""`fedcontract certs`: a federation's certificate authority."""

from __future__ import annotations

import argparse
import pathlib

SUMMARY = "make a certificate authority, and issue or revoke certificates"


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's flags."""

    def add_list(flag: str, metavar: str, purpose: str) -> None:
        parser.add_argument(
            flag, nargs="+", action="extend", default=[], metavar=metavar, help=purpose
        )

    parser.add_argument(
        "folder", type=pathlib.Path, metavar="FOLDER", help="the authority's; --server can make it"
    )
    add_list("--server", "HOST", "issue a certificate to the server that has these names")
    add_list("--client", "ID", "issue a certificate to each of these clients")
    add_list("--analyst", "NAME", "issue a certificate to each of these, to run studies")
    add_list("--operator", "NAME", "issue a certificate to each of these, to see and stop studies")
    add_list("--revoke", "ID", "revoke the certificates that these clients have so far")
    parser.add_argument("--days", type=int, default=365, help="how long they hold (365)")


def run(options: argparse.Namespace) -> None:
    """Revoke and then issue, so that one command can replace a client's certificate."""
    from fedcontract import deploy
    from fedcontract.deploy.credentials import REVOKED_FILE

    if not (
        options.server or options.client or options.analyst or options.operator or options.revoke
    ):
        raise ValueError("Give --server, --client, --analyst, --operator or --revoke.")
    authority = deploy.Authority(options.folder, create=bool(options.server and not options.revoke))
    if authority.is_new:
        print(f"Made a new authority in {options.folder}. No earlier certificate works with it.")
    for client in options.revoke:
        authority.revoke(client)
        print(f"Revoked {client}.")
    if options.server:
        print(f"For the server: {authority.issue_server(options.server, days=options.days)}")
    for client in options.client:
        print(f"For {client}: {authority.issue_client(client, days=options.days)}")
    for name in options.analyst:
        print(f"For the analyst {name}: {authority.issue_analyst(name, days=options.days)}")
    for name in options.operator:
        print(f"For the operator {name}: {authority.issue_operator(name, days=options.days)}")
    if not options.server:
        listing = options.folder / "server" / REVOKED_FILE
        print(f"Copy {listing} to the server's credentials. It tells the server who takes part.")
