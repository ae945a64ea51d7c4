"""One app's folder under Flower's `flwr run` and under `fedcontract flower run`.

The launchers run in turn, because a machine's speed drifts. The app notes when each round ends, and
the first round is counted from the start of the command. All must give the same metrics. Each turn
also times the app's own work in a round, with no launcher. No round can be shorter.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import pathlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

from peers import ISOLATED
from workloads import DATA

from fedcontract.fusion.cores import usable_cores

APP = pathlib.Path(__file__).parents[1] / "examples" / "flower_quickstart"
OURS = "fedcontract"
# The launchers add in other orders and on other numbers of threads, and training magnifies that.
TOLERANCE = 5e-3
# Flower is to install nothing and to call no one.
OFFLINE = {
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def launch(command: list[str], variables: dict[str, str], config: str) -> dict:
    """Run a copy of the app in a new home, and return its times and its metrics."""
    with tempfile.TemporaryDirectory() as home:
        shutil.copytree(APP, pathlib.Path(home, "app"))
        pathlib.Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Ray probes no cloud.
        started = time.time()
        done = subprocess.run(
            [*command, "app", "--stream", "--run-config", config],
            cwd=home,
            env={**variables, "HOME": home},
            capture_output=True,
            text=True,
        )
        if not (file := pathlib.Path(home, "outputs", "history.json")).exists():
            sys.exit(f"{command} failed:\n{done.stdout}\n{done.stderr}")
        history = json.loads(file.read_text())
    ends = list(history.pop("ended-at").values())[1:]
    return {
        "first_round_s": ends[0] - started,
        "round_s": statistics.median(b - a for a, b in itertools.pairwise(ends)),
        "metrics": {
            f"{phase} {name} in round {number}": value
            for phase, by_round in history.items()
            for number, metrics in by_round.items()
            for name, value in metrics.items()
        },
    }


def largest_difference(ours: dict, theirs: dict) -> float:
    if ours.keys() != theirs.keys():
        sys.exit(f"Only one run reports {sorted(ours.keys() ^ theirs.keys())}.")
    for name, value in ours.items():
        if not abs(value - theirs[name]) <= TOLERANCE:
            sys.exit(f"The {name} is {value} in one run and {theirs[name]} in another.")
    return max(abs(value - theirs[name]) for name, value in ours.items())


def work_alone(images: int, nodes: int, share: tuple[int, int]) -> float:
    """The seconds that one core takes for its share of a round, with no model sent or averaged."""
    sys.path.insert(0, str(APP))
    import torch
    from fashion import task
    from torch.utils.data import DataLoader, TensorDataset

    torch.set_num_threads(1)
    core, cores = share
    central = TensorDataset(*(x[core::cores] for x in task.central_data(str(DATA)).tensors))
    data_of = functools.partial(task.node_data, str(DATA), images, partitions=nodes)
    seconds = []
    for _ in range(3):  # The first pass has imports in it.
        started = time.perf_counter()
        for node in range(core, nodes, cores):
            task.train(task.network(), DataLoader(data_of(node)[0], 32, shuffle=True), 1, 0.05)
            task.test(task.network(), data_of(node)[1])
        task.test(task.network(), central)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def least_round(images: int, nodes: int) -> float:
    cores = usable_cores()
    with multiprocessing.get_context("spawn").Pool(cores) as pool:
        shares = [(core, cores) for core in range(cores)]
        return statistics.mean(pool.map(functools.partial(work_alone, images, nodes), shares, 1))


def launchers_of(python: str, count: int) -> dict[str, tuple[list[str], dict[str, str]]]:
    """Each launcher's command, and its environment."""
    programs, nodes = pathlib.Path(python).absolute().parent, f"num-supernodes={count}"
    flower = os.environ | OFFLINE | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    flower.pop("PYTHONPATH", None)
    run = ["run", "--federation-config"]
    return {
        OURS: ([sys.executable, "-m", OURS, "flower", *run, nodes], dict(os.environ)),
        "flwr": ([*ISOLATED, "flwr", *run, nodes], flower),
        "flwr, 1 CPU a node": (
            [*ISOLATED, "flwr", *run, f"{nodes} client-resources-num-cpus=1"],
            flower,
        ),
    }


def report(name: str, theirs: list[dict], ours: list[dict], least: list[float]) -> None:
    """Set the turns of one of Flower's launchers beside ours, and beside the app's own work."""
    for key, label, times in (
        ("round_s", "a later round", [run["round_s"] for run in ours]),
        ("first_round_s", "the first round's end", [run["first_round_s"] for run in ours]),
        ("round_s", "a later round and the app's work alone", least),
    ):
        slower = [run[key] for run in theirs]
        ratios = [a / b for a, b in zip(slower, times, strict=True)]
        print(
            f"{name}: {label}, {statistics.median(slower):.2f} s against "
            f"{statistics.median(times):.2f} s, {statistics.median(ratios):.2f} times "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )
    for label, pairs in (
        ("ours", itertools.product(theirs, ours)),
        ("its own in another turn", itertools.combinations(theirs, 2)),
    ):
        if gaps := [largest_difference(a["metrics"], b["metrics"]) for a, b in pairs]:
            print(f"{name}: its metrics differ from {label} by at most {max(gaps):.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("python", help="the interpreter of an environment with flwr[simulation] and torch")
    add("--nodes", type=int, default=100, help="all train and evaluate (%(default)s)")
    add("--images", type=int, default=60_000, help="on all nodes (%(default)s)")
    add("--rounds", type=int, default=3, help="rounds in each run (%(default)s)")
    add("--turns", type=int, default=3, help="how often to run each (%(default)s)")
    options = parser.parse_args()
    if options.turns < 1 or options.rounds < 2:
        parser.error("it needs at least 1 turn and 2 rounds")

    # Without min-nodes, Flower may start its first round when only a few nodes are there.
    config = (
        f"num-server-rounds={options.rounds} min-nodes={options.nodes} "
        f"num-images={options.images} data-dir='{DATA.resolve()}'"
    )
    launchers = launchers_of(options.python, options.nodes)
    runs, least = {name: [] for name in launchers}, []
    for _ in range(options.turns):
        least.append(least_round(options.images, options.nodes))
        print(f"the app's work alone: {least[-1]:.2f} s")
        for name, launcher in launchers.items():
            runs[name].append(run := launch(*launcher, config))
            print(f"{name}: first round {run['first_round_s']:.1f} s, later {run['round_s']:.2f} s")

    print("\nMedians, with the range of the turns' ratios:")
    ours = runs.pop(OURS)
    for name, theirs in runs.items():
        report(name, theirs, ours, least)


if __name__ == "__main__":
    main()
