"""Time FedAvg in fedcontract and in the other simulators, on the same work.

The libraries take turns, because a machine's speed drifts. Each workload's results are saved, and
the report covers all that have been.
"""

import argparse
import json
import math
import pathlib
import sys

import comparison
import peers
from processes import measure
from workloads import WORKLOADS

# For each entrant: its environment, or None for this one, and its script with any flags.
ENTRANTS = {
    comparison.OURS: (None, "tff_api.py", "fedcontract", "--arrays"),
    "FedJAX": ("fedjax", "fedjax_api.py"),
    "pfl": ("pfl", "pfl_api.py"),
    "Flower": ("flwr", "flower_api.py"),
    "TFF": ("tff", "tff_api.py"),
    comparison.UNCHANGED: (None, "tff_api.py", "fedcontract"),
    comparison.BARE: (None, "tff_api.py", "fedcontract", "--arrays", "--no-metrics"),
    comparison.BY_HAND: (None, "hand_fused.py"),
}
# No drift changes the verdict on a peer that is so much slower, so it runs only once.
FAR_BEHIND = 10


def race(workload: str, entrants: list[str], turns: int, folder: pathlib.Path) -> dict:
    """Each entrant's result in each turn that it took."""
    results = {name: [] for name in entrants}
    for turn in range(turns):
        for name, own in results.items():
            ours = results[comparison.OURS]
            if turn and own[0]["round_s"] > FAR_BEHIND * ours[0]["round_s"]:
                continue
            peer, script, *flags = ENTRANTS[name]
            python = peers.interpreter(peer, folder) if peer else [sys.executable]
            own.append(measure(script, workload, *flags, python=python))
            # Losses are printed to four places, so two that agree can still be one unit apart.
            if not math.isclose(own[-1]["test_loss"], ours[0]["test_loss"], abs_tol=1.5e-4):
                sys.exit(f"{name} ends at another test loss, so it did not do the same work.")
    return results


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--workloads", nargs="*", default=list(WORKLOADS), choices=WORKLOADS)
parser.add_argument("--peers", nargs="*", default=[*peers.REQUIREMENTS], choices=peers.REQUIREMENTS)
options = peers.parse(parser, "for the peers' environments, the results and the chart")

folder = options.folder.resolve()
folder.mkdir(parents=True, exist_ok=True)
for peer in options.peers:
    peers.install(peer, folder)
entrants = [name for name, (peer, *_) in ENTRANTS.items() if peer in (None, *options.peers)]
for workload in options.workloads:
    results = race(workload, entrants, options.turns, folder)
    (folder / f"{workload}.json").write_text(json.dumps(results))

files = {workload: folder / f"{workload}.json" for workload in WORKLOADS}
if saved := {name: json.loads(path.read_text()) for name, path in files.items() if path.exists()}:
    print(comparison.tables(saved))
    comparison.draw(saved, folder / "speed.svg")
