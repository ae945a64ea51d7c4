"""The server of three devices that train a ResNet-18. It needs no PyTorch and no data."""

import argparse

import numpy as np

import fedcontract.flower as fl

DEVICES = 3


def mean_accuracy(results):
    counts, metrics = zip(*results, strict=True)
    return {"accuracy": np.average([each["accuracy"] for each in metrics], weights=counts).item()}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--address", default="127.0.0.1:8080", help="where to listen (%(default)s)")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--save", metavar="FILE.npz", help="write the arrays of the last model")
options = parser.parse_args()

strategy = fl.server.strategy.FedAvg(
    min_available_clients=DEVICES,
    on_fit_config_fn=lambda server_round: {"learning_rate": 0.02},
    evaluate_metrics_aggregation_fn=mean_accuracy,
)
server = fl.server.Server(client_manager=fl.server.SimpleClientManager(), strategy=strategy)
history = fl.server.start_server(
    server_address=options.address, server=server, config=fl.server.ServerConfig(options.rounds)
)
accuracies = dict(history.metrics_distributed.get("accuracy", []))
for number, loss in history.losses_distributed:
    print(f"round {number}: loss {loss:.4f}, accuracy {accuracies[number]:.3f}")
if options.save:
    np.savez(options.save, *fl.common.parameters_to_ndarrays(server.parameters))
