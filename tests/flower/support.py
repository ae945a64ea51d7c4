"""Small clients and strategies, and ways to run them: virtual, or over gRPC on loopback."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
from ports import free_address

import fedcontract.flower as fl
from fedcontract.flower.common import (
    Code,
    FitRes,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)

OK = Status(Code.OK, "")


def model(*arrays):
    return ndarrays_to_parameters([np.asarray(array) for array in arrays])


def fitted(*updates):
    """Results for `aggregate_fit` from `(arrays, num_examples)`, with ids from "0"."""
    return [
        (SimpleNamespace(cid=str(cid)), FitRes(OK, model(*arrays), count, {}))
        for cid, (arrays, count) in enumerate(updates)
    ]


class Scripted(fl.client.NumPyClient):
    """Does what `fit(number, arrays, config, state)` says. Its loss is its number."""

    def __init__(self, context, fit):
        self.number, self.state = int(context.node_config["partition-id"]), context.state
        self.script = fit

    def get_properties(self, config):
        return {"number": self.number}

    def get_parameters(self, config):
        return [np.zeros(2, np.float32)]

    def fit(self, parameters, config):
        return self.script(self.number, parameters, config, self.state)

    def evaluate(self, parameters, config):
        return np.float32(self.number), np.int64(1), {"state": list(self.state.get("seen", []))}


def add_own_number(number, arrays, config, state):
    state["seen"] = [*state.get("seen", []), number]
    return [array + number for array in arrays], number + 1, {"number": number}


def client_fn_of(fit):
    return lambda context: Scripted(context, fit).to_client()


def virtual(client_fn, count, config, strategy, **options):
    # Starting a worker is most of a small run's cost, so only the larger cohorts get two.
    options.setdefault("ray_init_args", {"num_cpus": 2 if count > 9 else 1})
    return fl.simulation.start_simulation(
        client_fn=client_fn, num_clients=count, config=config, strategy=strategy, **options
    )


def edge(client_fn, count, config, strategy, client_options=None, **options):
    address, manager = free_address(), options.pop("client_manager", None)

    def join(number):
        own = {"client_id": str(number), "node_config": {"partition-id": number}}
        own |= client_options(number) if client_options else {}
        fl.client.start_client(server_address=address, client_fn=client_fn, max_wait_time=20, **own)

    with ThreadPoolExecutor(count) as threads:
        ends = [threads.submit(join, number) for number in range(count)]
        history = fl.server.start_server(
            server_address=address,
            config=config,
            strategy=strategy,
            client_manager=manager,
            **options,
        )
    for end in ends:
        end.result()
    return history


def run(engine, fit, count=3, rounds=1, kind=fl.server.strategy.FedAvg, config=None, **options):
    """The history of a run of `Scripted` clients, and the model before and after each round."""
    models = []
    defaults = {
        "min_available_clients": count,
        "min_fit_clients": count,
        "min_evaluate_clients": count,
        "initial_parameters": model(np.zeros(2, np.float32)),
        "evaluate_fn": lambda number, arrays, config: models.append(arrays),
    }
    engine_options = options.pop("engine_options", {})
    config = fl.server.ServerConfig(rounds, **config or {})
    history = engine(client_fn_of(fit), count, config, kind(**defaults | options), **engine_options)
    return history, models


class Gathering(fl.server.strategy.FedAvg):
    """Overrides the aggregation, so it is given every client's model."""

    def aggregate_fit(self, server_round, results, failures):
        merged, _ = super().aggregate_fit(server_round, results, failures)
        firsts = [parameters_to_ndarrays(result.parameters)[0].flat[0] for _, result in results]
        return merged, {"ids": [proxy.cid for proxy, _ in results], "firsts": firsts}
