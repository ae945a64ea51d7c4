"""Simulations on Ray end with the local executor's weights, whatever happens on the way."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from learning_support import assert_identical

import fedcontract as fc
from ray_cluster.support import Watched, is_first, on, this_node, wait_until

pytestmark = pytest.mark.usefixtures("cluster")

X = np.random.default_rng(0).normal(size=(480, 4)).astype(np.float32)
DATA = fc.simulation.datasets.partition((X, X.sum(1, keepdims=True)), 40, "iid", seed=0)


@pytest.fixture(scope="module")
def process():
    """FedAvg with dropout, and with a layer that each client keeps as its state."""

    def model_fn():
        layers = keras.layers
        model = keras.Sequential(
            [keras.Input([4]), layers.Dense(8), layers.Dropout(0.5), layers.Dense(1, name="head")]
        )
        model.compile(loss="mse")
        return model

    return fc.learning.algorithms.build_personalized_fed_avg(
        model_fn, fc.learning.optimizers.build_sgdm(0.01), local_layers="head"
    )


def train(process, data, **options):
    options = {"rounds": 3, "clients_per_round": 30, "batch_size": 5, **options}
    return fc.simulation.train(process, data, seed=7, progress=False, **options)


@pytest.fixture(scope="module")
def local(process):
    with on(fc.framework.LocalExecutor(workers=1)):
        return train(process, DATA)


def assert_same_run(got, wanted):
    assert [record.clients for record in got] == [record.clients for record in wanted]
    assert_identical(got.state, wanted.state)
    assert_identical(*(run.client_states.of(DATA.client_ids) for run in (got, wanted)))


def test_data_is_opened_on_workers_and_any_order_of_finishing_gives_the_same_bits(
    shared, process, local, tmp_path
):
    def dawdle(client):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(random.SystemRandom().uniform(0, 0.02))

    with on(shared):
        assert_same_run(train(process, Watched(DATA, dawdle)), local)
    openers = {int(path.name) for path in tmp_path.iterdir()}
    assert openers and os.getpid() not in openers


def test_workers_of_tensorflow_leave_idle_cores_to_each_other(shared, process):
    def check(client):
        settings = tf.__internal__.eager_context.get_config().experimental
        assert settings.disable_thread_spinning

    with on(shared):
        assert not train(process, Watched(DATA, check), rounds=1).failures


def test_failed_client_is_recorded_and_left_out_as_it_is_locally(shared, process):
    def refuse(client):
        if client == DATA.client_ids[3]:
            raise PermissionError("the ward is closed")

    runs = []
    for executor in (shared, fc.framework.LocalExecutor()):
        with on(executor):
            runs.append(train(process, Watched(DATA, refuse), rounds=1, clients_per_round=None))
    assert_same_run(*runs)
    (failure,) = runs[0].failures
    assert (failure.client_id, failure.round) == (DATA.client_ids[3], 1)
    assert failure.error_type == "PermissionError"
    assert "the ward is closed" in failure.message
    assert "in refuse" in failure.traceback


def test_client_whose_data_has_another_type_is_left_out_too(shared, process):
    def own(width):
        return fc.simulation.batches((np.ones((5, width), np.float32), X[:5, :1]), 5)

    with on(shared):
        data = {"a": own(4), "wide": own(5)}
        history = train(process, data, rounds=1, clients_per_round=None, batch_size=None)
    (failure,) = history.failures
    assert (history[0].clients, failure.client_id) == (("a",), "wide")
    assert failure.error_type == "TypeError" and "float32[?,5]" in failure.message


def test_run_raises_if_every_client_fails(shared, process):
    with on(shared), pytest.raises(fc.framework.ClientError, match="ZeroDivisionError") as caught:
        train(process, Watched(DATA, lambda client: 1 / 0))
    assert len(caught.value.failures) == 30


def test_data_that_cannot_travel_is_read_by_the_driver(shared, process, local, tmp_path, caplog):
    with (tmp_path / "opened").open("w") as log, on(shared):
        assert_same_run(train(process, Watched(DATA, lambda client: log.write("x"))), local)
        assert log.tell() == 3 * 30
    assert "cannot go to Ray's workers" in caplog.text


def test_pytorch_and_its_loaders_give_the_local_executors_weights(shared):
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    module = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(4, 1))
    x = torch.tensor(X)
    model = fc.learning.models.from_torch_model(
        module, loss=torch.nn.MSELoss(), input_spec=(x, x[:, :1])
    )
    process = fc.learning.algorithms.build_weighted_fed_avg(
        model, torch.optim.Adam, client_epochs=2
    )
    loaders = {
        str(client): DataLoader(TensorDataset(own, own[:, :1]), 5, shuffle=True)
        for client, own in enumerate(x[:48].chunk(4))
    }
    runs = []
    for executor in (shared, fc.framework.LocalExecutor(workers=1)):
        with on(executor):
            runs.append(train(process, loaders, clients_per_round=3, batch_size=None))
    assert_identical(*(run.state for run in runs))


# It comes last, since a new node would have to import the frameworks again.
def test_killing_a_node_in_mid_round_changes_nothing(
    cluster, shared, process, local, tmp_path, caplog
):
    doomed, armed, reached = cluster.other.node_id, tmp_path / "armed", tmp_path / "reached"

    def stall(client):
        """In round 2, the doomed node stops at its fifth client, with finished pieces in hand."""
        if not armed.exists():
            return
        if this_node() != doomed:
            wait_until(reached.exists)
        elif not any(is_first(tmp_path / f"served {n}") for n in range(4)):
            reached.touch()
            time.sleep(120)

    def kill():
        wait_until(reached.exists)
        cluster.kill_other()

    with ThreadPoolExecutor(1) as thread, on(shared):
        killing = thread.submit(kill)
        try:
            survived = train(process, Watched(DATA, stall), callbacks=[lambda _: armed.touch()])
        finally:
            killing.result()
    assert_same_run(survived, local)
    assert not survived.failures
    assert "A Ray worker was lost" in caplog.text
