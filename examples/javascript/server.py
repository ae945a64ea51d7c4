"""Fits a line to the points of clients in any language. Beside it, in this folder, run:

npm install
node client.js 127.0.0.1:8080 javascript points.json
"""

import argparse

import numpy as np

import fedcontract.flower as fl

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--address", default="127.0.0.1:8080")
parser.add_argument("--clients", type=int, default=1)
parser.add_argument("--rounds", type=int, default=20)
options = parser.parse_args()

strategy = fl.server.strategy.FedAvg(
    initial_parameters=fl.common.ndarrays_to_parameters([np.zeros(2)]),
    on_fit_config_fn=lambda server_round: {"learning_rate": 0.1},
    min_available_clients=options.clients,
    min_fit_clients=options.clients,
    min_evaluate_clients=options.clients,
)
server = fl.server.Server(client_manager=fl.server.SimpleClientManager(), strategy=strategy)
fl.server.start_server(
    server_address=options.address, server=server, config=fl.server.ServerConfig(options.rounds)
)
((slope, offset),) = fl.common.parameters_to_ndarrays(server.parameters)
print(f"y = {slope:.4f} x + {offset:.4f}")
