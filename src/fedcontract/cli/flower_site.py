"""`fedcontract flower site`: run a Flower app's client beside a site's data."""

from __future__ import annotations

import argparse

from fedcontract.cli import client, flower_app

SUMMARY = "run an app's client at a site, if the site's policy names the app"


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's flags."""
    flower_app.add_folder(parser)
    parser.add_argument("--server", required=True, metavar="HOST:PORT", help="the server's address")
    parser.add_argument(
        "--node-config",
        action="append",
        default=[],
        metavar="PAIRS",
        help="""this site's own settings, as in "partition-id=0 data='visits.csv'\"""",
    )
    client.add_client_flags(parser)


def run(options: argparse.Namespace) -> None:
    """Serve until the server dismisses the site."""
    from fedcontract.flower.client.site import Site, check_policy
    from fedcontract.flower.contracts import AppName
    from fedcontract.flower.launch import overrides
    from fedcontract.flower.launch.folder import AppFolder

    folder, node_config = AppFolder.read(options.folder), overrides.read(options.node_config)
    name, own = AppName(folder.name, folder.version), client.client_options(options)
    check_policy(own["policy"], name)  # Before any of the app's code runs.
    with flower_app.plain_log(), folder.imported():
        with flower_app.showing_errors(folder.path):
            site = Site(name, folder.load_client_app(), node_config, folder.run_config)
        with client.serving(options, own) as work_dir:
            site.serve(options.server, work_dir=work_dir, **own)
