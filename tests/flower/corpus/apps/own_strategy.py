"""A strategy from scratch that votes on signs, loses a round, and is run one round at a time."""

import json
import time

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Result, Strategy
from flwr.simulation import run_simulation

NODES = 3
client, server, seen = ClientApp(), ServerApp(), {"calls": []}


@client.train("signs")
def signs(message, context):
    part, step = context.node_config["partition-id"], message.content["plan"]["step"]
    if step == 2 or (step, part) == (4, 0):
        return Message(Error(41, "busy"), reply_to=message)
    gap = np.array([part, 1.0 - part, 0.3]) - message.content["model"]["w"].numpy()
    votes = ArrayRecord({"w": Array(np.sign(gap).astype(np.int8))})
    return Message(RecordDict({"votes": votes}), reply_to=message)


class Voting(Strategy):
    def __init__(self, rate):
        self.rate, self.model = rate, None

    def summary(self):
        seen["calls"].append("summary")

    def configure_train(self, server_round, arrays, config, grid):
        while len(nodes := list(grid.get_node_ids())) < NODES:
            time.sleep(0.02)
        config["step"] = config.get("step", 0) + 1
        self.model = arrays["w"].numpy()
        for node in nodes:
            yield Message(RecordDict({"model": arrays, "plan": config}), node, "train.signs")

    def aggregate_train(self, server_round, replies):
        seen["calls"].append(f"train {server_round}: {len(replies)} replies")
        votes = [x.content["votes"]["w"].numpy() for x in replies if x.has_content()]
        if not votes:
            return None, None
        self.rate *= 0.5
        moved = self.model + self.rate * np.sign(np.sum(votes, axis=0))
        return ArrayRecord({"w": Array(moved)}), MetricRecord({"voters": len(votes)})

    def configure_evaluate(self, server_round, arrays, config, grid):
        seen["calls"].append(f"evaluate {server_round}: {dict(config)}")
        return []

    def aggregate_evaluate(self, server_round, replies):
        return MetricRecord({"replies": len(list(replies))}) if server_round == 3 else None


def central(server_round, arrays):
    return None if server_round == 1 else MetricRecord({"w": arrays["w"].numpy().tolist()})


def plain(result):
    names = "train_metrics_clientapp", "evaluate_metrics_clientapp", "evaluate_metrics_serverapp"
    series = {x: {n: dict(m) for n, m in getattr(result, x).items()} for x in names}
    return series | {"w": [array.numpy().tolist() for array in result.arrays.values()]}


@server.main()
def main(grid, context):
    strategy, plan = Voting(0.8), ConfigRecord()
    start = ArrayRecord({"w": Array(np.zeros(3))})
    result = strategy.start(grid, start, 3, 60, plan, ConfigRecord({"tag": b"x"}), central)
    seen["three rounds"], seen["single rounds"] = plain(result), []
    for _ in range(2):
        result = strategy.start(grid, result.arrays, num_rounds=1, train_config=plan)
        seen["single rounds"].append(plain(result))
    seen["plan"], seen["empty"] = dict(plan), plain(Result())
    seen["start is unchanged"] = start["w"].numpy().tolist()
    try:
        Strategy()
    except TypeError:
        seen["abstract"] = sorted(Strategy.__abstractmethods__)


if __name__ == "__main__":
    resources = {"client_resources": {"num_cpus": 1}, "init_args": {"num_cpus": 2}}
    run_simulation(server, client, NODES, backend_config=resources)
    print("RESULT", json.dumps(seen))
