"""A FedAvg round on a GPU: fedcontract against pfl, and against JAX that is written by hand.

It needs pfl, PyTorch and JAX in one environment. The scripts take turns in this process, so that
none pays for starting CUDA.
"""

import argparse
import contextlib
import io
import json
import os
import pathlib
import runpy
import statistics
import sys

import torch
import workloads

# By default, JAX would take most of the GPU's memory from PyTorch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

PEER = "pfl"
EVERY_WORKLOAD = {PEER: "pfl_api.py {}", "PyTorch": "fedcontract_api.py torch {}"}
SMALL_ONLY = {"JAX": "jax_api.py {} --no-metrics", "by hand": "hand_vmapped.py {} --resident"}
# A GPU rounds the products of convolutions to TensorFloat-32, and JAX rounds all products so.
LOSS_LIMIT = 0.02


def measure(command: list[str]) -> dict:
    sys.argv = command
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(pathlib.Path(__file__).with_name(command[0])))
    return json.loads(printed.getvalue().splitlines()[-1])


def rows(name: str, text: str | None, turns: int) -> list[str]:
    scripts = EVERY_WORKLOAD | (SMALL_ONLY if name in workloads.SMALL else {})
    extra = [text] if name in workloads.LANGUAGE_MODELS else []
    results = {label: [] for label in scripts}
    for _ in range(turns):
        for label, script in scripts.items():
            results[label].append(measure([*script.format(name).split(), *extra]))
    found = []
    for label, own in results.items():
        pairs = list(zip(results[PEER], own, strict=True))
        if any(abs(a["test_loss"] - b["test_loss"]) > LOSS_LIMIT for a, b in pairs):
            sys.exit(f"On {name}, {label} ends at another loss than {PEER}, so it did other work.")
        ratios = [a["round_s"] / b["round_s"] for a, b in pairs]
        cells = [
            f"{1000 * statistics.median(x['round_s'] for x in own):.1f}",
            f"{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})",
            f"{own[0]['test_loss']:.4f}",
        ]
        found.append(f"| `{name}` | {label} | {' | '.join(cells)} |")
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", help="a plain text, without which two workloads are left out")
    parser.add_argument("--workloads", nargs="*", choices=workloads.WORKLOADS)
    parser.add_argument("--turns", type=int, default=3, help="how often to run each (%(default)s)")
    parser.add_argument("--rounds", type=int, default=workloads.TIMED_ROUNDS, help="rounds to time")
    options = parser.parse_args()
    if min(options.turns, options.rounds) < 1:
        parser.error("--turns and --rounds must be at least 1")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    workloads.TIMED_ROUNDS = options.rounds
    print(f"On {torch.cuda.get_device_name()}, with PyTorch {torch.__version__}:\n")
    print(f"| Workload | Library | Milliseconds a round | Times {PEER}'s speed | Test loss |")
    print("| --- " * 5 + "|")
    for name in options.workloads or workloads.WORKLOADS:
        if options.text or name not in workloads.LANGUAGE_MODELS:
            print(*rows(name, options.text, options.turns), sep="\n", flush=True)
