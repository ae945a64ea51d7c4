"""The time of a FedAvg round on a JAX model, against hand-written `vmap` with resident data.

The scripts run in turn, several times, because a machine's speed drifts. Neither computes accuracy.
"""

import argparse
import math
import statistics
import sys

from processes import measure
from workloads import SMALL

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workload", nargs="?", default="mlp", choices=SMALL)
parser.add_argument("--turns", type=int, default=3, help="how often to run each (%(default)s)")
options = parser.parse_args()
if options.turns < 1:
    parser.error("--turns must be at least 1")

VARIANTS = {"default": [], "vectorized": ["--vectorize"]}
ratios = {name: [] for name in VARIANTS}
for _ in range(options.turns):
    by_hand = measure("hand_vmapped.py", options.workload, "--resident")
    for name, flags in VARIANTS.items():
        ours = measure("jax_api.py", options.workload, "--no-metrics", *flags)
        # Losses are printed to four places, so two that agree can still be one unit apart.
        if not math.isclose(ours["test_loss"], by_hand["test_loss"], abs_tol=1.5e-4):
            sys.exit("The test losses differ, so the two did not do the same work.")
        ratios[name].append(ours["round_s"] / by_hand["round_s"])

for name, own in ratios.items():
    print(f"{name}: ratio {statistics.median(own):.3f} (from {min(own):.3f} to {max(own):.3f})")
