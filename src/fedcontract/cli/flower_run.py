"""`fedcontract flower run`: simulate a Flower app on this machine or on Ray."""

from __future__ import annotations

import argparse

from fedcontract.cli import flower_app

SUMMARY = "simulate an app on virtual nodes, on this machine or on Ray"


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's flags."""
    flower_app.add_folder(parser)
    flower_app.add_run_flags(parser)


def run(options: argparse.Namespace) -> None:
    """Check the folder and its run config."""
    from fedcontract.flower.launch.folder import AppFolder

    AppFolder.read(options.folder).run_config(options.run_config)
    raise NotImplementedError("The simulation of an app's folder is not there yet.")
