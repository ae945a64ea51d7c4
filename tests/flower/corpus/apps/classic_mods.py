"""Mods and a lifespan around a classic client, which keeps records in its state."""

import json

import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import message_size_mod
from flwr.common import ArrayRecord, ConfigRecord, ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.simulation import run_simulation

NODES = 3
seen = {"models": [], "fit": [], "evaluate": []}


class Client(NumPyClient):
    def __init__(self, context):
        self.part, self.state = context.node_config["partition-id"], context.state

    def fit(self, parameters, config):
        head = self.state.array_records.get("head", ArrayRecord([np.zeros(2)]))
        own = head.to_numpy_ndarrays()[0] + self.part
        self.state["head"] = ArrayRecord([own])
        trail = " ".join(self.state["log"]["trail"])
        return [parameters[0] + config["rate"] * own], 1 + self.part, {"trail": trail}

    def evaluate(self, parameters, config):
        return float(parameters[0].sum()), 1, {"records": self.state["log"]["records"]}


def recording(message, context, call_next):
    log = context.state.setdefault("log", ConfigRecord({"trail": []}))
    log["trail"].append(message.metadata.message_type + message.metadata.group_id)
    log["records"] = " ".join(sorted(message.content))
    reply = call_next(message, context)
    log["trail"].append("(" + " ".join(sorted(reply.content)) + ")")
    return reply


def doubling(message, context, call_next):
    if message.metadata.message_type != "train":
        return call_next(message, context)
    message.content["fitins.config"]["rate"] *= 2
    reply = call_next(message, context)
    reply.content["fitres.num_examples"]["num_examples"] += 10
    return reply


def gathering(name):
    def gather(results):
        seen[name].append(sorted([count, *metrics.values()] for count, metrics in results))
        return {}

    return gather


def server_fn(context):
    strategy = FedAvg(
        min_fit_clients=NODES,
        min_evaluate_clients=NODES,
        min_available_clients=NODES,
        initial_parameters=ndarrays_to_parameters([np.array([1.0, -1.0])]),
        on_fit_config_fn=lambda server_round: {"rate": 0.1 * server_round},
        evaluate_fn=lambda server_round, arrays, config: seen["models"].append(arrays[0].tolist()),
        fit_metrics_aggregation_fn=gathering("fit"),
        evaluate_metrics_aggregation_fn=gathering("evaluate"),
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=2))


mods = [recording, doubling, message_size_mod]
client = ClientApp(client_fn=lambda context: Client(context).to_client(), mods=mods)
server = ServerApp(server_fn=server_fn)


if __name__ == "__main__":
    resources = {"client_resources": {"num_cpus": 1}, "init_args": {"num_cpus": 2}}
    run_simulation(server, client, NODES, backend_config=resources)
    print("RESULT", json.dumps(seen))
