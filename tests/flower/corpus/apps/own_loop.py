"""A subclass with its own `start`, built from the helpers, and an app that cannot evaluate."""

import json
from logging import INFO

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import log
from flwr.common.config import flatten_dict, unflatten_dict
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAdam, FedAvg, Result, strategy_utils
from flwr.simulation import run_simulation

NODES = 4
client, server, seen = ClientApp(), ServerApp(), {}


@client.train()
def train(message, context):
    part, config = context.node_config["partition-id"], unflatten_dict(message.content["config"])
    layers = message.content["arrays"].to_numpy_ndarrays()
    moved = [x + config["sgd"]["rate"] * (part - x) for x in layers]
    metrics = MetricRecord({"num-examples": 1 + part, "both": [part, config["server-round"]]})
    return Message(RecordDict({"arrays": ArrayRecord(moved), "m": metrics}), reply_to=message)


class OwnLoop(FedAvg):
    def start(self, grid, initial_arrays, num_rounds=3, timeout=3600, train_config=None):
        strategy_utils.log_strategy_start_info(num_rounds, initial_arrays, train_config, None)
        self.summary()
        result, arrays = Result(), initial_arrays
        for number in range(1, num_rounds + 1):
            log(INFO, "Round %s", number)
            messages = self.configure_train(number, arrays, train_config, grid)
            replies = grid.send_and_receive(messages=messages, timeout=timeout)
            arrays, result.train_metrics_clientapp[number] = self.aggregate_train(number, replies)
            contents = [reply.content for reply in replies]
            again = strategy_utils.aggregate_arrayrecords(contents, "num-examples")
            metrics = strategy_utils.aggregate_metricrecords(contents, "num-examples")
            seen[f"helpers {number}"] = [again["1"].numpy().tolist(), dict(metrics)]
        result.arrays = arrays
        return result


def plain(result):
    return {
        "arrays": [x.tolist() for x in result.arrays.to_numpy_ndarrays()],
        "train": {n: dict(m) for n, m in result.train_metrics_clientapp.items()},
        "evaluations": len(result.evaluate_metrics_clientapp),
        "prints": bool(str(result)),
    }


@server.main()
def main(grid, context):
    sample, everyone = strategy_utils.sample_nodes(grid, NODES, 3)
    seen["sample"] = [len(set(sample)), len(everyone), set(sample) <= set(everyone)]
    start = ArrayRecord([np.ones((1, 2)), np.zeros(2)])
    config = ConfigRecord(flatten_dict({"sgd": {"rate": 0.25}}))
    seen["own loop"] = plain(OwnLoop().start(grid, start, 2, train_config=config))
    adam = FedAdam(eta=0.3, beta_1=0.5)
    first = adam.start(grid, start, 2, train_config=config)
    seen["no evaluate function"] = plain(first)
    seen["moments carry over"] = plain(adam.start(grid, first.arrays, 1, train_config=config))
    seen["config"] = dict(config)


if __name__ == "__main__":
    resources = {"client_resources": {"num_cpus": 1}, "init_args": {"num_cpus": 2}}
    run_simulation(server, client, NODES, backend_config=resources)
    print("RESULT", json.dumps(seen))
