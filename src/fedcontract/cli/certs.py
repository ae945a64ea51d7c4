"""`fedcontract certs`: a federation's certificate authority."""

from __future__ import annotations

import argparse
import pathlib

SUMMARY = "make a certificate authority, and issue, renew or revoke certificates"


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
    add_list("--revoke", "NAME", "revoke the certificates that these parties have so far")
    parser.add_argument(
        "--renew",
        nargs="*",
        action="extend",
        metavar="NAME",
        help="issue new certificates to these parties, or to all that are not revoked",
    )
    parser.add_argument(
        "--role",
        choices=["server", "site", "analyst", "operator"],
        help="revoke or renew only in this role, as a name in two roles needs",
    )
    parser.add_argument(
        "--days", type=int, help="how long they hold (365, and if renewed as long as before)"
    )


def run(options: argparse.Namespace) -> None:
    """Revoke and then issue, so that one command can replace a party's certificate."""
    from fedcontract import deploy
    from fedcontract.deploy.credentials import REVOKED_FILE

    is_change = bool(options.revoke) or options.renew is not None
    if not (is_change or options.server or options.client or options.analyst or options.operator):
        raise ValueError("Give --server, --client, --analyst, --operator, --renew or --revoke.")
    if options.role and not is_change:
        raise ValueError("--role is for --revoke and --renew. To issue, use a flag like --analyst.")
    authority = deploy.Authority(options.folder, create=bool(options.server) and not is_change)
    if authority.is_new:
        print(f"Made a new authority in {options.folder}. No earlier certificate works with it.")
    ends, days = authority.ends, {} if options.days is None else {"days": options.days}
    listing = options.folder / "server" / REVOKED_FILE
    for name in options.revoke:
        authority.revoke(name, role=options.role)
        print(f"Revoked {name}.")
        if name == "server" and options.role in (None, "server"):
            print("Sites still trust a revoked server. If its key is stolen, make a new authority.")
    if options.renew is not None:
        renewed = authority.renew(*options.renew, role=options.role, days=options.days)
        for holder, folder in renewed.items():
            print(f"For {holder}: {folder}")
        print(f"Renewed {len(renewed):,}. Copy each folder over the old one, with no restart.")
    if options.server:
        print(f"For the server: {authority.issue_server(options.server, **days)}")
    for client in options.client:
        print(f"For {client}: {authority.issue_client(client, **days)}")
    for name in options.analyst:
        print(f"For the analyst {name}: {authority.issue_analyst(name, **days)}")
    for name in options.operator:
        print(f"For the operator {name}: {authority.issue_operator(name, **days)}")
    if authority.ends.date() != ends.date():
        print(f"The authority now holds until {authority.ends:%Y-%m-%d}, with the same key.")
    if (options.revoke or options.client) and not options.server:
        print(f"Copy {listing} to the server's credentials. It tells the server who takes part.")
