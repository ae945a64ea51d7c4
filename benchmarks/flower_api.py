"""FedAvg through Flower's API: `python flower_api.py WORKLOAD [flwr|fedcontract.flower]`."""

import importlib
import itertools
import os
import pathlib
import sys
import time

import torch_models
from workloads import SMALL, TIMED_ROUNDS, report

workload = SMALL[sys.argv[1]]
library = sys.argv[2] if len(sys.argv) > 2 else "flwr"
# Flower and Ray would otherwise report their use to their makers.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", RAY_USAGE_STATS_ENABLED="0")
fl = importlib.import_module(library)
os.environ["PYTHONPATH"] = str(pathlib.Path(__file__).resolve().parent)  # For worker processes.


class Client(fl.client.NumPyClient):
    def fit(self, parameters, config):
        import flower_worker  # Keeps the data and the model warm in each worker.

        return flower_worker.fit(workload.name, parameters, config["client"])


class FixedCohorts(fl.server.strategy.FedAvg):
    def configure_fit(self, server_round, parameters, client_manager):
        proxies = client_manager.sample(workload.clients_per_round)
        cohort = workload.cohort(server_round - 1)
        return [
            (proxy, fl.common.FitIns(parameters, {"client": c}))
            for proxy, c in zip(proxies, cohort, strict=True)
        ]

    def evaluate(self, server_round, parameters):
        global latest
        latest = parameters
        round_ends.append(time.perf_counter())


round_ends: list[float] = []
model = torch_models.build(workload)
initial = [parameter.detach().numpy() for parameter in model.parameters()]
fl.simulation.start_simulation(
    client_fn=lambda context: Client().to_client(),
    num_clients=workload.clients_per_round,
    config=fl.server.ServerConfig(num_rounds=1 + TIMED_ROUNDS),
    strategy=FixedCohorts(
        fraction_evaluate=0.0, initial_parameters=fl.common.ndarrays_to_parameters(initial)
    ),
    client_resources={"num_cpus": 1},
    ray_init_args={
        "include_dashboard": False,
        "_node_ip_address": "127.0.0.1",
        "resources": {"TPU": 0},
    },
)
seconds = [end - start for start, end in itertools.pairwise(round_ends)]
model.assign(fl.common.parameters_to_ndarrays(latest))
report(library, workload, seconds, torch_models.test_loss(workload, model))
