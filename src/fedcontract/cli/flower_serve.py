"""`fedcontract flower serve`: run a Flower app's server for the sites that connect."""

from __future__ import annotations

import argparse
import math

from fedcontract.cli import flower_app, serve

SUMMARY = "run an app's server, for sites that have installed the app"


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's flags."""
    flower_app.add_folder(parser)
    flower_app.add_run_flags(parser)
    serve.add_server_flags(parser, deadline=math.inf)
    parser.add_argument(
        "--min-clients",
        "--wait-for",
        type=int,
        metavar="N",
        help="start once so many sites are here, and the others have had --grace (all enrolled)",
    )


def run(options: argparse.Namespace) -> None:
    """Wait for the sites, and run the app to its end."""
    from fedcontract import deploy
    from fedcontract.flower.contracts import AppName
    from fedcontract.flower.launch.folder import AppFolder
    from fedcontract.flower.server.server_app import run_app
    from fedcontract.flower.server.sites import SiteFleet

    folder = AppFolder.read(options.folder)
    name, run_config = AppName(folder.name, folder.version), folder.run_config(options.run_config)
    with flower_app.plain_log(), folder.imported(), flower_app.showing_errors(folder.path):
        server_app = folder.load_server_app()
        with deploy.Server(
            **serve.server_options(options),
            contracts=[name.contract],
            min_clients=options.min_clients,
        ) as server:
            if not (server.enrolled or options.min_clients):
                raise ValueError(
                    "The server has no list of enrolled sites, so it cannot tell when all have "
                    "connected. Say how many with --min-clients N."
                )
            print(f"Listening on {server.address}", flush=True)
            server.clients.ready()
            run_app(
                server_app,
                SiteFleet(server, name, run_config),
                run_config,
                checkpoint_dir=options.checkpoint_dir,
                allow_changes=options.allow_changes,
            )
