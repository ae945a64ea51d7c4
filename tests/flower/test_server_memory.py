"""A large model's replies and sums stay in files, so the server holds little but the model."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from flower.support import client_fn_of, virtual

import fedcontract.flower as fl
from fedcontract.flower.aggregation.models import Store
from fedcontract.flower.app import ArrayRecord, Message, MetricRecord, RecordDict
from fedcontract.flower.blobs import Spool
from fedcontract.flower.clientapp import ClientApp
from fedcontract.flower.common import Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from fedcontract.flower.serverapp import ServerApp
from fedcontract.flower.serverapp.strategy import FedAvg, FedMedian

# More nodes than a mean lets wait. Node n adds 3n with the weight n + 1, so the mean moves by 16.
NODES, ENTRIES = 9, 1_500_000


@pytest.fixture
def peak():
    """A function that gives the peak since its last call, in models."""

    def in_models():
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.reset_peak()
        return most / (4 * ENTRIES)

    tracemalloc.start()
    yield in_models
    tracemalloc.stop()


def first_array():
    return np.arange(ENTRIES, dtype=np.float32)


def test_message_api_holds_under_three_models_with_the_first_and_an_evaluation(peak):
    class Listing(FedAvg):
        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, list(replies))

    client, server, peaks = ClientApp(), ServerApp(), []

    @client.train()
    def train(message, context):
        arrays = ArrayRecord([message.content["arrays"]["0"].numpy() + 3 * context.node_id])
        metrics = MetricRecord({"num-examples": context.node_id + 1})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    def evaluate(server_round, arrays):
        return MetricRecord({"least": arrays.to_numpy_ndarrays()[0].min()})

    @server.main()
    def main(grid, context):
        first = ArrayRecord([first_array()])
        for kind, rounds, moved in ((FedAvg, 2, 32), (Listing, 1, 16), (FedMedian, 1, 12)):
            peak()
            result = kind(fraction_evaluate=0).start(grid, first, rounds, evaluate_fn=evaluate)
            peaks.append(peak())
            assert (result.arrays["0"].numpy() == first_array() + moved).all()

    fl.simulation.run_simulation(
        server, client, NODES, backend_config={"init_args": {"num_cpus": 1}}
    )
    assert min(peaks) > 2 and max(peaks) < 3


class Listing(fl.server.strategy.FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        return super().aggregate_fit(server_round, results, failures)


@pytest.mark.parametrize("kind", [fl.server.strategy.FedAvg, Listing])
def test_classic_api_holds_under_three_models_with_the_first_and_an_evaluation(peak, kind):
    first, _ = ndarrays_to_parameters([first_array()]), peak()
    strategy = kind(initial_parameters=first, fraction_evaluate=0, evaluate_fn=lambda *_: None)
    server = fl.server.Server(client_manager=fl.server.SimpleClientManager(), strategy=strategy)
    client_fn = client_fn_of(lambda n, arrays, *_: ([arrays[0] + 3 * n], n + 1, {}))
    virtual(client_fn, NODES, fl.server.ServerConfig(2), None, server=server)
    assert 2 < peak() < 3
    assert (parameters_to_ndarrays(server.parameters)[0] == first_array() + 32).all()
    assert strategy.initial_parameters == first


def test_program_that_keeps_many_large_models_does_not_run_out_of_files():
    kept = [Store(2**30).keep(b"model") for _ in range(300)]
    assert 0 < sum(not isinstance(blob, bytes) for blob in kept) < 100
    assert {bytes(blob) for blob in kept} == {b"model"}


@pytest.mark.parametrize(
    "passed", [lambda x: x, copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_parameters_in_a_file_behave_like_any_others(passed):
    spool = Spool()
    stored = passed(Parameters.of_blobs([spool.add([b"one"]), spool.add([b"two"])], "text"))
    assert stored == Parameters([b"one", b"two"], "text")
    stored.tensors[1] = b"other"
    assert stored.blobs == [b"one", b"other"] and not hasattr(stored, "tensor")
