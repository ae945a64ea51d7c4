"""Time FedAvg on four everyday PyTorch models: in fedcontract, in pfl and in a plain loop.

They take turns, because a machine's speed drifts.
"""

import argparse
import math
import pathlib
import sys

import comparison
import peers
from everyday_models import WORKLOADS
from processes import measure


def race(workload: str, text: pathlib.Path, turns: int, folder: pathlib.Path) -> dict:
    """Each entrant's result in each turn."""
    results = {comparison.OURS: [], "pfl": [], comparison.LOOP: []}
    for _ in range(turns):
        for own, way in zip(results.values(), ("fedcontract", "pfl", "loop"), strict=True):
            python = peers.interpreter(way, folder) if way == "pfl" else [sys.executable]
            own.append(measure("everyday_round.py", workload, way, str(text), python=python))
    return results


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=pathlib.Path, help="a plain text, for the two language models")
parser.add_argument("--workloads", nargs="*", default=list(WORKLOADS), choices=WORKLOADS)
options = peers.parse(parser, "for pfl's environment")
if not options.text.is_file():
    parser.error(f"{options.text} is not a file")

folder = options.folder.resolve()
peers.install("pfl", folder)
results = {name: race(name, options.text, options.turns, folder) for name in options.workloads}
print(comparison.everyday_tables(results))
for name, own in results.items():
    losses = [turn["test_loss"] for turns in own.values() for turn in turns]
    # Rounding adds up: on resnet, even pfl and the plain loop differ in the fourth place.
    if name != "dropout" and not math.isclose(min(losses), max(losses), abs_tol=1e-3):
        sys.exit(f"On {name}, they end at different test losses, so they did not do the same work.")
