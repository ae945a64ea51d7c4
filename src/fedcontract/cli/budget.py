"""`fedcontract budget`: what a site has spent of its privacy budget, and what is left."""

from __future__ import annotations

import argparse
import json
import pathlib

import attrs

from fedcontract.audit.policy import Policy

SUMMARY = "show what this site has spent of its privacy budget, and what is left"


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's flags."""
    add, path = parser.add_argument, pathlib.Path
    add("folder", type=path, metavar="FOLDER", help="the client's work folder")
    add("--policy", type=path, required=True, metavar="FILE", help="with max_epsilon and delta")
    add("--json", action="store_true", help="print it as JSON")


def run(options: argparse.Namespace) -> None:
    """Read the ledger, and print what it adds up to."""
    from fedcontract.deploy import budget_status, ledger

    status = budget_status(options.folder, Policy.from_toml(options.policy))
    fields = attrs.asdict(status, recurse=False)
    fields["noisy_sums"] = ledger.as_json(status.noisy_sums)
    print(json.dumps(fields, indent=2) if options.json else status)
