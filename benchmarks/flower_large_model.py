"""One round on a model of one large array, with default settings. The result must be exact."""

import argparse
import sys
import threading
import time

import numpy as np
from workloads import peak_mib

import fedcontract.flower as fl

ADDRESS = "127.0.0.1:8080"


class Negating(fl.client.NumPyClient):
    def fit(self, parameters, config):
        return [np.negative(parameters[0], out=parameters[0])], 1, {}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("clients", choices=["virtual", "edge"])
parser.add_argument("megabytes", type=int)
options = parser.parse_args()


def first_array():
    return np.random.default_rng(0).random(options.megabytes * 10**6 // 8)


strategy = fl.server.strategy.FedAvg(
    initial_parameters=fl.common.ndarrays_to_parameters([first_array()]),
    min_available_clients=1,
    min_fit_clients=1,
    fraction_evaluate=0,
)
server = fl.server.Server(client_manager=fl.server.SimpleClientManager(), strategy=strategy)
started = time.perf_counter()
if options.clients == "virtual":
    fl.simulation.start_simulation(client_fn=lambda _: Negating(), num_clients=1, server=server)
else:
    joining = {"server_address": ADDRESS, "client": Negating()}
    threading.Thread(target=fl.client.start_client, kwargs=joining, daemon=True).start()
    fl.server.start_server(server_address=ADDRESS, server=server)
seconds, peak = time.perf_counter() - started, peak_mib()
if not np.array_equal(*fl.common.parameters_to_ndarrays(server.parameters), -first_array()):
    sys.exit("The array did not come back intact.")
print(f"intact after {seconds:.1f} s; this process had at most {peak:,} MiB")
