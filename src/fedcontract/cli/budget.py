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
    add("folder", type=path, metavar="SITE", help="the site's TOML file, or a client's work folder")
    add("--policy", type=path, metavar="FILE", help="with a work folder: the client's policy")
    add("--json", action="store_true", help="print it as JSON")


def run(options: argparse.Namespace) -> None:
    """Read the ledger, and print what it adds up to."""
    from fedcontract.deploy import budget_status
    from fedcontract.deploy.participation import ledger
    from fedcontract.deploy.site.settings import Settings

    if options.folder.is_file() == bool(options.policy):
        raise ValueError("Give a site's file alone, or a client's work folder and its --policy.")
    if options.policy:
        status = budget_status(options.folder, Policy.from_toml(options.policy))
    else:
        settings = Settings.read(options.folder)
        status = budget_status(settings.work_dir, settings.policy)
    fields = attrs.asdict(status, recurse=False)
    fields["noisy_sums"] = ledger.as_json(status.noisy_sums)
    print(json.dumps(fields, indent=2) if options.json else status)
