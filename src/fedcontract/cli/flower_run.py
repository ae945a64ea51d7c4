"""`fedcontract flower run`: simulate a Flower app on this machine or on Ray."""

from __future__ import annotations

import argparse
import contextlib

from fedcontract.cli import flower_app

SUMMARY = "simulate an app on virtual nodes, on this machine or on Ray"


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's flags."""
    add = parser.add_argument
    flower_app.add_folder(parser)
    add("federation", nargs="?", metavar="FEDERATION", help="one in [tool.flwr.federations]")
    add("--num-supernodes", "--nodes", type=int, metavar="N", help="the number of nodes (2)")
    flower_app.add_run_flags(parser)
    add(
        "--federation-config",
        action="append",
        default=[],
        metavar="PAIRS",
        help="""the nodes' settings, as Flower has them: "num-supernodes=10 verbose=true\"""",
    )
    add("--client-cpus", type=float, metavar="N", help="the CPUs of a running node (1)")
    add("--client-gpus", type=float, metavar="N", help="its GPUs, or its share of one (0)")
    add("--backend", choices=["local", "ray"], help="local, unless GPUs or an address need Ray")
    add("--ray-address", metavar="ADDRESS", help="run the nodes on this Ray cluster")
    add("--seed", type=int, help="seed Python, NumPy and PyTorch on the server and the nodes")
    add("--stream", action="store_true", help="has no effect, because the log is always shown")


def run(options: argparse.Namespace) -> None:
    """Run the app to its end."""
    from fedcontract.flower.common.logger import logger
    from fedcontract.flower.launch import federation
    from fedcontract.flower.launch.folder import AppFolder
    from fedcontract.flower.launch.simulation import simulate_folder
    from fedcontract.python import generators

    folder = AppFolder.read(options.folder)
    run_config = folder.run_config(options.run_config)
    flags = {
        federation.NODES: options.num_supernodes,
        federation.CPUS: options.client_cpus,
        federation.GPUS: options.client_gpus,
        federation.BACKEND: options.backend,
    }
    nodes = federation.Federation.of(
        folder.federations,
        options.federation,
        options.federation_config,
        {key: value for key, value in flags.items() if value is not None},
        options.ray_address,
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(flower_app.plain_log(nodes.is_verbose))
        stack.enter_context(flower_app.showing_errors(folder.path))
        if options.seed is not None:
            stack.enter_context(generators.seeded(options.seed % 2**63))
        logger.info("Running %s %s on %d nodes.", folder.name, folder.version, nodes.num_nodes)
        if gpus := nodes.client_resources["num_gpus"]:
            logger.info("Each needs %g GPUs, through Ray. --client-gpus 0 does without.", gpus)
        simulate_folder(folder, run_config, nodes, options.checkpoint_dir, options.allow_changes)
