"""Virtual clients: where they run, what they keep, and how a run resumes."""

import os
import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from flower.support import add_own_number, client_fn_of, model, run, virtual

import fedcontract as fc
import fedcontract.flower as fl
from fedcontract.flower.common import ArrayRecord, ConfigRecord
from fedcontract.flower.server.strategy import FedAdam, FedAvg


@pytest.mark.usefixtures("warm_workers")
def test_apps_run_with_records_as_state_and_a_run_config():
    class Counting(fl.client.NumPyClient):
        def __init__(self, context):
            self.context = context

        def fit(self, parameters, config):
            state, number = self.context.state, self.context.node_config["partition-id"]
            state.config_records.setdefault("count", ConfigRecord(fits=0))["fits"] += 1
            state["head"] = ArrayRecord([np.full(2, number * self.context.run_config["scale"])])
            return parameters, 1, {}

        def evaluate(self, parameters, config):
            state = self.context.state
            assert (list(state.config_records), list(state.array_records)) == (["count"], ["head"])
            return state["head"].to_numpy_ndarrays()[0][0] + state["count"]["fits"], 1, {}

    def server_fn(context):
        config = fl.server.ServerConfig(context.run_config["rounds"])
        strategy = FedAvg(initial_parameters=model([0.0]))
        return fl.server.ServerAppComponents(config=config, strategy=strategy)

    history = fl.simulation.run_simulation(
        fl.server.ServerApp(server_fn=server_fn),
        fl.client.ClientApp(client_fn=lambda context: Counting(context).to_client()),
        num_supernodes=2,
        backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0.0}},
        run_config={"rounds": 2, "scale": 10},
    )
    assert history.losses_distributed == [(1, 6), (2, 7)]


@pytest.mark.usefixtures("warm_workers")
def test_older_client_fn_is_given_its_id_as_text():
    class Named(fl.client.NumPyClient):
        def __init__(self, cid):
            self.cid = cid

        def fit(self, parameters, config):
            return [np.array([len(self.cid * 3)])], 1, {}

    server = fl.server.Server(client_manager=fl.server.SimpleClientManager())
    virtual(lambda cid: Named(cid), 2, None, None, server=server)
    assert fl.common.parameters_to_ndarrays(server.parameters) == [3]


@pytest.mark.parametrize(("num_cpus", "processes", "threads"), [(1, 2, "1"), (2, 1, "2")])
def test_resources_decide_how_many_run_at_once(num_cpus, processes, threads, monkeypatch):
    def fit(number, arrays, config, state):
        return arrays, 1, {"pid": os.getpid(), "threads": os.environ["OMP_NUM_THREADS"]}

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    options = {"client_resources": {"num_cpus": num_cpus}, "ray_init_args": {"num_cpus": 2}}
    seen = []
    run(
        virtual,
        fit,
        count=6,
        fit_metrics_aggregation_fn=lambda pairs: seen.extend(x for _, x in pairs) or {},
        engine_options=options,
    )
    assert len({x["pid"] for x in seen} - {os.getpid()}) == processes
    assert {x["threads"] for x in seen} == {threads} and "OMP_NUM_THREADS" not in os.environ


@pytest.mark.usefixtures("warm_workers")
def test_mean_has_the_same_bits_with_any_number_of_workers():
    def fit(number, arrays, config, state):
        return [np.random.default_rng(number).lognormal(0, 3, 64)], number + 1, {}

    def mean(workers):
        random.seed(0)
        options = {"engine_options": {"ray_init_args": {"num_cpus": workers}}}
        first = model(np.zeros(64))
        return run(virtual, fit, 35, initial_parameters=first, fraction_evaluate=0, **options)[1][1]

    assert mean(1)[0].tobytes() == mean(2)[0].tobytes()


@pytest.mark.usefixtures("warm_workers")
def test_mean_is_folded_so_the_server_never_holds_the_cohort():
    def peak(**options):
        first = model(np.zeros(2**16, np.float32))
        options |= {"engine_options": {"ray_init_args": {"num_cpus": 1}}, "fraction_evaluate": 0}
        tracemalloc.start()
        try:
            run(virtual, add_own_number, 200, initial_parameters=first, **options)
            return tracemalloc.get_traced_memory()[1] / (200 * 2**18)
        finally:
            tracemalloc.stop()

    class Reading(FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            assert all(type(result.parameters.tensors[0]) is bytes for _, result in results)
            return super().aggregate_fit(server_round, results, failures)

    assert peak() < 0.25 and peak(kind=Reading) > 1


def noisy(number, arrays, config, state):
    if number == 3:
        raise OSError("offline")
    state["seen"] = [*state.get("seen", []), random.random()]
    return [arrays[0] + np.random.normal(size=2).astype(np.float32) + sum(state["seen"])], 1, {}


def test_resumed_run_ends_as_the_unbroken_one_did(tmp_path):
    def train(rounds, folder, seed, kind=FedAdam, **options):
        random.seed(seed)
        options |= {"fraction_fit": 0.8, "min_fit_clients": 2}
        options["evaluate_metrics_aggregation_fn"] = lambda pairs: pairs[0][1]
        return run(virtual, noisy, 5, rounds, kind, {"checkpoint_dir": folder}, **options)

    whole, models = train(6, None, seed=1)
    train(3, tmp_path, seed=1)
    resumed, later_models = train(6, tmp_path, seed=2)
    np.testing.assert_array_equal(later_models, models[4:])
    assert vars(resumed) == vars(whole) and whole.failures[0].round <= 3

    with pytest.raises(fc.simulation.CheckpointError, match="FedAdam, and this is FedAvg"):
        train(7, tmp_path, seed=1, kind=FedAvg)
    with pytest.raises(fc.simulation.CheckpointError, match="other shapes"):
        train(7, tmp_path, seed=1, initial_parameters=model([0.0]))
    newest = tmp_path / "round-000006.ckpt"
    newest.write_bytes(newest.read_bytes()[:-100])
    np.testing.assert_array_equal(train(6, tmp_path, seed=2)[1], models[6:])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_clients": 0}, "at least 1 client"),
        ({"strategy": FedAvg(initial_parameters=model(0), min_available_clients=9)}, "has 2"),
        ({"client_resources": {"num_cpus": 10_000}}, "No node can meet"),
        ({"client_resources": {"num_cpus": -1}}, "client_resources has"),
        ({"backend_name": "spark"}, "backend_name must be"),
        ({"clients_ids": ["a"]}, "not offered"),
        ({"client_fn": lambda: None}, "must take one argument"),
        ({"config": {"num_rounds": 2}}, "Expected a ServerConfig"),
    ],
)
def test_bad_argument_is_named(options, cause):
    defaults = {"client_fn": client_fn_of(add_own_number), "num_clients": 2}
    with pytest.raises((TypeError, ValueError), match=cause):
        fl.simulation.start_simulation(**defaults | options)


WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["ray", "grpc", "flwr", "tensorflow", "keras"]))
import numpy as np
import fedcontract.flower as fl

class Client(fl.client.NumPyClient):
    def fit(self, parameters, config):
        return [np.ones(1)], 1, {}
    def evaluate(self, parameters, config):
        return parameters[0][0], 1, {}

options = {"client_fn": lambda context: Client().to_client(), "num_clients": 2}
history = fl.simulation.start_simulation(**options, ray_init_args={"include_dashboard": False})
print(history.losses_distributed)
fl.simulation.start_simulation(**options, backend_name="ray")
"""


def test_script_needs_no_extra_and_asking_for_ray_names_it():
    ended = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True)
    assert ended.stdout == "[(1, 1.0)]\n"
    assert "Round 1 of 1 is over. Loss at the clients: 1.0." in ended.stderr
    assert 'pip install "fedcontract[ray]"' in ended.stderr and "need no Ray" in ended.stderr
