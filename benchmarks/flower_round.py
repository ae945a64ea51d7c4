"""The time of a round of one Flower program, under `flwr` and under `fedcontract.flower`.

The two run in turn, several times, because a machine's speed drifts.
"""

import argparse
import math
import statistics
import sys

from peers import ISOLATED
from processes import measure
from workloads import SMALL

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("python", help="the interpreter of an environment with flwr[simulation], torch")
parser.add_argument("workload", nargs="?", default="mlp", choices=SMALL)
parser.add_argument("--pairs", type=int, default=3, help="how often to run each (%(default)s)")
options = parser.parse_args()
if options.pairs < 1:
    parser.error("--pairs must be at least 1")

pairs = []
for _ in range(options.pairs):
    theirs = measure("flower_api.py", options.workload, "flwr", python=[*ISOLATED, options.python])
    ours = measure("flower_api.py", options.workload, "fedcontract.flower")
    # Losses are printed to four places, so two that agree can still be one unit apart.
    if not math.isclose(ours["test_loss"], theirs["test_loss"], abs_tol=1.5e-4):
        sys.exit("The test losses differ, so the two did not do the same work.")
    pairs.append((ours["round_s"], theirs["round_s"]))

ratios = [flwr / library for library, flwr in pairs]
library, flwr = map(statistics.median, zip(*pairs, strict=True))
print(f"median round: fedcontract.flower {library:.3f} s, flwr {flwr:.3f} s")
print(f"{statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})")
