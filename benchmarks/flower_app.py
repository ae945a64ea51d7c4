"""One app's folder under Flower's `flwr run` and under `fedcontract flower run`.

The launchers run in turn, because a machine's speed drifts. The app notes when each round ends, and
the first round is counted from the start of the command. All must give the same metrics. With fewer
`--images`, less of a round is PyTorch's own work, which no launcher can shorten.
"""

import argparse
import itertools
import json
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
        sys.exit(f"Only one launcher reports {sorted(ours.keys() ^ theirs.keys())}.")
    for name, value in ours.items():
        if not abs(value - theirs[name]) <= TOLERANCE:
            sys.exit(f"The {name} is {value} here and {theirs[name]} in Flower.")
    return max(abs(value - theirs[name]) for name, value in ours.items())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("python", help="the interpreter of an environment with flwr[simulation], torch")
parser.add_argument("--nodes", type=int, default=100, help="all train and evaluate (%(default)s)")
parser.add_argument("--images", type=int, default=60_000, help="on all nodes (%(default)s)")
parser.add_argument("--rounds", type=int, default=3, help="rounds in each run (%(default)s)")
parser.add_argument("--turns", type=int, default=3, help="how often to run each (%(default)s)")
options = parser.parse_args()
if options.turns < 1 or options.rounds < 2:
    parser.error("it needs at least 1 turn and 2 rounds")

programs, nodes = pathlib.Path(options.python).absolute().parent, f"num-supernodes={options.nodes}"
flower = os.environ | OFFLINE | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
flower.pop("PYTHONPATH", None)
flwr_run = [*ISOLATED, "flwr", "run", "--federation-config"]
launchers = {
    OURS: ([sys.executable, "-m", OURS, "flower", "run", "--federation-config", nodes], os.environ),
    "flwr": ([*flwr_run, nodes], flower),
    "flwr, 1 CPU a node": ([*flwr_run, f"{nodes} client-resources-num-cpus=1"], flower),
}
# Without min-nodes, Flower may start its first round when only a few nodes are there.
config = (
    f"num-server-rounds={options.rounds} min-nodes={options.nodes} num-images={options.images} "
    f"data-dir='{DATA.resolve()}'"
)
runs = {name: [] for name in launchers}
for _, name in itertools.product(range(options.turns), launchers):
    runs[name].append(run := launch(*launchers[name], config))
    print(f"{name}: first round {run['first_round_s']:.1f} s, later {run['round_s']:.2f} s")

print("\nMedians, with the range of the turns' ratios:")
turns = {name: list(zip(runs[OURS], runs[name], strict=True)) for name in list(launchers)[1:]}
for name, pairs in turns.items():
    for key, label in (("round_s", "a later round"), ("first_round_s", "the first round's end")):
        ours, theirs = (statistics.median(run[key] for run in runs[x]) for x in (OURS, name))
        ratios = [b[key] / a[key] for a, b in pairs]
        print(
            f"{name}: {label} {theirs:.2f} s against {ours:.2f} s, "
            f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"
        )
for name, pairs in turns.items():
    gap = max(largest_difference(a["metrics"], b["metrics"]) for a, b in pairs)
    print(f"{name}: its {len(run['metrics'])} metrics differ from ours by at most {gap:.1e}")
