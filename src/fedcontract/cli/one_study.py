"""`fedcontract serve MODULE:NAME`: train one learning process on the clients that connect."""

from __future__ import annotations

import argparse
import contextlib
import pathlib
from collections.abc import Mapping
from typing import Any

from fedcontract import simulation
from fedcontract.cli import shared
from fedcontract.executors.remote import PrivateRoundError, QuorumError
from fedcontract.executors.terms import Terms
from fedcontract.learning.templates import LearningProcess
from fedcontract.safe_files import replacing
from fedcontract.simulation.history import History
from fedcontract.types import containers, npy

_OPENED_BY_NAME = (".safetensors", ".h5")


def configure(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    """Declare the flags that only a server of one study has, and return them."""
    group, path, flags = parser.add_argument_group("with MODULE:NAME"), pathlib.Path, []

    def add(*names: str, **options: Any) -> None:
        flags.append(group.add_argument(*names, **options))

    add("--rounds", type=int, metavar="N", help="required")
    add("--schema", type=path, metavar="FILE", help="by which the sites read their tables, in TOML")
    add("--clients-per-round", type=int, metavar="N", help="default: all that are connected")
    add("--sampling-rate", type=float, metavar="CHANCE", help="with which each client is drawn")
    add("--wait-for", type=int, metavar="N", help="clients before the first round (all enrolled)")
    add("--min-clients", type=int, metavar="N", help="clients for any round (the quorum of all)")
    add(
        "--quorum",
        type=float,
        metavar="SHARE",
        help="of a round's clients that must be left (half)",
    )
    add("--seed", type=int, default=0)
    add("--checkpoint-dir", type=path, metavar="FOLDER", help="the same command resumes from it")
    add(
        "--allow-changes",
        nargs="+",
        default=(),
        choices=("process", "client_data", "clients_per_round", "sampling_rate", "seed"),
        help="resume although these differ from the checkpoint's",
    )
    add("--log-dir", type=path, metavar="FOLDER", help="for CSV and TensorBoard files")
    add(
        "--output",
        type=path,
        default=path("weights.npz"),
        metavar="FILE",
        help="for the weights: by name in .weights.h5 or .safetensors, else in order (%(default)s)",
    )
    return flags


def run(options: argparse.Namespace, server_options: Mapping[str, Any]) -> None:
    """Serve until the last round, and write the weights."""
    from fedcontract import deploy
    from fedcontract.cli.absences import summary_of
    from fedcontract.deploy.credentials import enrolled

    if options.rounds is None:
        raise ValueError(f"Say how long to train {options.process} with --rounds N.")
    if not options.output.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {options.output.parent} for the weights.")
    sites = enrolled(options.credentials and deploy.Credentials.load(options.credentials))
    fewest = _fewest(options, sites)
    process = shared.process_named(options.process)
    if options.output.suffix in _OPENED_BY_NAME:
        process.weight_names.path_for(options.output)  # It refuses another framework's suffix.
    with deploy.Server(
        **server_options,
        schema=options.schema,
        contracts=[process.next],
        min_clients=fewest,
        quorum=options.quorum,
    ) as server:
        history, done = _train(process, server, options)
        _write(process, history.weights, options.output)
        print(summary_of(history))
        print(f"The weights are in {options.output}", flush=True)
        if done >= options.rounds:  # Sites that missed their dismissal may still be dialling.
            with contextlib.suppress(TimeoutError):
                server.wait_for(sites or options.wait_for or fewest or 1, timeout=options.grace)


def _train(
    process: LearningProcess, server: Any, options: argparse.Namespace
) -> tuple[History, int]:
    """Run the rounds. Returns their history, and how many of them came from the checkpoint.

    If they break off, the weights of the last whole round are written under a name of their own.
    """
    done, last = 0, (0, None)

    def on_round(history: History) -> None:
        nonlocal last
        last = len(history), history.state

    # This runs after the checkpoint is checked, so no site waits for a run that is refused.
    def on_start(history: History) -> None:
        nonlocal done
        on_round(history)
        print(f"Listening on {server.address}", flush=True)
        if done := len(history):
            print(f"{options.checkpoint_dir} holds rounds 1 to {done}.", flush=True)
        if options.wait_for and done < options.rounds:
            server.wait_for(options.wait_for)

    history = None
    try:
        history = simulation.train(
            process,
            server.clients,
            rounds=options.rounds,
            clients_per_round=options.clients_per_round,
            sampling_rate=options.sampling_rate,
            seed=options.seed,
            checkpoint_dir=options.checkpoint_dir,
            allow_changes=options.allow_changes,
            log_dir=options.log_dir,
            on_start=on_start,
            callbacks=[on_round, _print_round],
            progress=False,
        )
    except simulation.CheckpointError as error:
        hint = " Here that is the flag --allow-changes." * bool(error.changes)
        raise simulation.CheckpointError(f"{error}{hint}") from error
    except QuorumError as error:
        if isinstance(error, PrivateRoundError) or options.checkpoint_dir is None:
            raise
        hint = f"The same command resumes from {options.checkpoint_dir}."
        raise ConnectionError(f"{error}\n  {hint}") from error
    finally:
        if history is None and last[0]:
            stem, dot, suffixes = options.output.name.partition(".")
            path = options.output.with_name(f"{stem}-round-{last[0]}{dot}{suffixes}")
            _write(process, process.get_model_weights(last[1]), path)
            print(f"The weights of round {last[0]} are in {path}", flush=True)
    return history, done


def _write(process: LearningProcess, weights: Any, path: pathlib.Path) -> None:
    if path.suffix in _OPENED_BY_NAME:
        process.weight_names.write(path, weights)
    else:
        with replacing(path) as file:
            npy.write_archive(file, containers.flatten(weights))


def _fewest(options: argparse.Namespace, sites: list[str] | None) -> int | None:
    """The clients that each round needs, or None if the server's list of sites decides."""
    if options.min_clients is not None:
        return int(options.min_clients)
    if options.wait_for is not None:
        return Terms(quorum=options.quorum).of_a_round().needed(options.wait_for)
    if not sites:
        way_out = "Say how many with --wait-for N."
        if options.credentials:
            way_out += (
                " Or write the list with `fedcontract certs FOLDER --server HOST --client ID ...`, "
                "and copy FOLDER/server here again."
            )
        raise ValueError(
            "The server has no list of enrolled sites, so it cannot tell when all have connected."
            f"\n  {way_out}"
        )
    return None


def _print_round(history: History) -> None:
    from fedcontract.cli.absences import line_for

    print(line_for(history[-1]), flush=True)
