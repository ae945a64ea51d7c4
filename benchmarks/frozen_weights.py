"""The time, memory and disk of fine-tuning a small layer on top of 336 MB of frozen weights.

Each round is evaluated and saved. Each cohort size runs in a process of its own.
"""

import argparse
import json
import pathlib
import statistics
import tempfile
import time

import numpy as np
import torch
from processes import measure
from workloads import peak_mib

import fedcontract as fc

WIDTH, DEPTH, OUTPUTS, ROUNDS = 1024, 80, 150, 8


def run(clients: int) -> dict[str, float]:
    body = [torch.nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False) for _ in range(DEPTH)]
    module = torch.nn.Sequential(*body, torch.nn.Linear(WIDTH, OUTPUTS))
    x = np.random.default_rng(0).standard_normal((32, WIDTH), np.float32)
    y = x[:, :OUTPUTS]
    model = fc.learning.models.from_torch_model(module, loss=torch.nn.MSELoss(), input_spec=(x, y))
    algorithms, times, peaks = fc.learning.algorithms, [], []

    def note(_: object) -> None:
        times.append(time.process_time())
        peaks.append(peak_mib())

    with tempfile.TemporaryDirectory() as folder:
        fc.simulation.train(
            algorithms.build_weighted_fed_avg(model, fc.learning.optimizers.build_sgdm(0.001)),
            fc.simulation.datasets.partition((x, y), 16),
            rounds=ROUNDS,
            clients_per_round=clients,
            batch_size=2,
            evaluation=algorithms.build_fed_eval(model),
            evaluation_data={"held out": [(x[:2], y[:2])]},
            checkpoint_dir=folder,
            callbacks=[note],
            progress=False,
        )
        stored = sum(path.stat().st_size for path in pathlib.Path(folder).rglob("*.*"))
    return {
        "clients": clients,
        "cpu_seconds_a_round": round(statistics.median(np.diff(times)), 2),
        "peak_mib_after_round_2": peaks[1],
        "peak_mib": peaks[-1],
        "folder_mb": round(stored / 1e6),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, help="run only this cohort size, in this process")
    if (size := parser.parse_args().clients) is not None:
        print(json.dumps(run(size)))
    else:
        for size in (4, 16):
            measure("frozen_weights.py", "--clients", str(size))
