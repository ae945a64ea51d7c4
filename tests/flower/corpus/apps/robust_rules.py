"""Four more rules against one wild node, under other key names and with functions for metrics."""

import json

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Bulyan, FedTrimmedAvg, MultiKrum, QFedAvg
from flwr.simulation import run_simulation

NODES = 7
client, server, seen = ClientApp(), ServerApp(), {}


def target(part, shape):
    wave = np.sin(np.arange(np.prod(shape)).reshape(shape) + 0.37 * part**1.5)
    return wave * (9.0 if part == 4 else 1.0)


def loss_of(model, part):
    return sum(float(np.mean((x.numpy() - target(part, x.shape)) ** 2)) for x in model.values())


@client.train()
def train(message, context):
    part, model = context.node_config["partition-id"], message.content["model"]
    share = 0.6 / message.content["orders"]["server-round"]
    moved = {
        k: Array(x.numpy() + share * (target(part, x.shape) - x.numpy())) for k, x in model.items()
    }
    metrics = MetricRecord({"rows": 2 + part, "loss": loss_of(model, part), "part": part})
    return Message(RecordDict({"new": ArrayRecord(moved), "told": metrics}), reply_to=message)


@client.evaluate()
def evaluate(message, context):
    part = context.node_config["partition-id"]
    metrics = MetricRecord({"rows": 1 + part % 2, "loss": loss_of(message.content["model"], part)})
    return Message(RecordDict({"told": metrics}), reply_to=message)


def who(contents, weight_key):
    parts = sorted(content["told"]["part"] for content in contents)
    return MetricRecord({"parts": parts, "rows": sum(x["told"][weight_key] for x in contents)})


def worst(contents, weight_key):
    return MetricRecord({"worst": max(content["told"]["loss"] for content in contents)})


@server.main()
def main(grid, context):
    shared = {"min_train_nodes": NODES, "min_evaluate_nodes": NODES, "weighted_by_key": "rows"}
    shared |= {"arrayrecord_key": "model", "configrecord_key": "orders"}
    for strategy in (
        MultiKrum(
            num_malicious_nodes=1, num_nodes_to_select=3, train_metrics_aggr_fn=who, **shared
        ),
        FedTrimmedAvg(beta=0.3, evaluate_metrics_aggr_fn=worst, **shared),
        Bulyan(num_malicious_nodes=1, train_metrics_aggr_fn=who, **shared),
        QFedAvg(0.5, q=0.7, train_loss_key="loss", **shared),
    ):
        start = ArrayRecord({"kernel": Array(np.full((2, 2), 0.1)), "bias": Array(np.zeros(2))})
        result = strategy.start(grid, start, num_rounds=2)
        seen[type(strategy).__name__] = {
            "arrays": [[name, array.numpy().tolist()] for name, array in result.arrays.items()],
            "train": {n: dict(m) for n, m in result.train_metrics_clientapp.items()},
            "evaluate": {n: dict(m) for n, m in result.evaluate_metrics_clientapp.items()},
        }


if __name__ == "__main__":
    resources = {"client_resources": {"num_cpus": 1}, "init_args": {"num_cpus": 2}}
    run_simulation(server, client, NODES, backend_config=resources)
    print("RESULT", json.dumps(seen))
