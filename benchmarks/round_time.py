"""The time of a FedAvg round, against a hand-written graph that does the same work.

The two run in turn, several times, because a machine's speed drifts.
"""

import argparse
import math
import statistics
import sys

from processes import measure
from workloads import WORKLOADS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workload", nargs="?", default="mlp", choices=WORKLOADS)
parser.add_argument("--pairs", type=int, default=5, help="how often to run each (%(default)s)")
options = parser.parse_args()
if options.pairs < 1:
    parser.error("--pairs must be at least 1")

pairs = []
for _ in range(options.pairs):
    by_hand = measure("hand_fused.py", options.workload)
    ours = measure("tff_api.py", options.workload, "fedcontract", "--arrays")
    # Losses are printed to four places, so two that agree can still be one unit apart.
    if not math.isclose(ours["test_loss"], by_hand["test_loss"], abs_tol=1.5e-4):
        sys.exit("The test losses differ, so the two did not do the same work.")
    pairs.append((ours["round_s"], by_hand["round_s"]))

ratios = [library / baseline for library, baseline in pairs]
library, baseline = map(statistics.median, zip(*pairs, strict=True))
print(f"median round: fedcontract {library:.4f} s, by hand {baseline:.4f} s")
print(f"ratio {statistics.median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})")
