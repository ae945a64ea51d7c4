"""A PyTorch user's whole study, in a process of its own: from simulation to `fedcontract serve`."""

import contextlib
import functools
import io
import os
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedcontract as fc
from fedcontract.cli import main
from fedcontract.learning import algorithms

torch.manual_seed(0)
x = torch.randn(24, 3)
examples = TensorDataset(x, (x[:, 0] > 0).long())
loader = DataLoader(examples, 6)


def model_of(module):
    return fc.learning.models.from_torch_model(
        module, loss=nn.CrossEntropyLoss(), input_spec=examples[:2], metrics=["accuracy"]
    )


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.1)


def assert_same(found, expected):
    for ours, theirs in zip(*map(fc.structure.flatten, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def command(line):
    assert main._run(main._parse(["fedcontract", *line.split()])) == 0


def simulate():
    module = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.2), nn.Linear(3, 2))
    model = fc.learning.blocks.local_model(model_of(module))
    aggregator = fc.learning.secure_aggregator(weighted=False)
    process = algorithms.build_fed_dyn(
        model, adam, alpha=0.1, num_clients=3, model_aggregator=aggregator
    )
    clients = fc.simulation.datasets.partition(examples, 3)
    train = functools.partial(
        fc.simulation.train,
        process,
        clients,
        batch_size=4,
        evaluation=algorithms.build_fed_eval(model),
        evaluation_data={"all": examples},
        progress=False,
    )
    train(rounds=1, checkpoint_dir="run", log_dir="logs")
    history = train(rounds=2, checkpoint_dir="run", log_dir="logs")
    assert_same(history.state, train(rounds=2).state)
    assert history.device == "CPU" and "accuracy" in history._repr_html_()
    assert "<svg" in process._repr_html_() and "3 clients" in clients._repr_html_()


def use_plain_functions():
    readings = fc.FederatedType(np.int64, fc.CLIENTS)

    def mapped(function):
        return fc.federated_computation(lambda x: fc.federated_map(function, x), readings)

    assert mapped(lambda x: torch.square(x))([3]) == [9]
    with pytest.raises(TypeError):
        mapped(lambda x: x if torch.square(x) > 1 else -x)


def deploy():
    expected = fc.simulation.train(process, {"a": loader}, rounds=2, progress=False).weights
    file = fc.framework.serialize_computation(process.next).SerializeToString()
    loaded, state = fc.framework.deserialize_computation(file), process.initialize()
    assert_same(loaded(state, [loader]).state, process.next(state, [loader]).state)

    serve = "serve __main__:process --insecure --address 127.0.0.1:0 --wait-for 1 --rounds 2"
    server = threading.Thread(target=command, args=[f"{serve} --grace 0"], daemon=True)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        server.start()
        while "\n" not in printed.getvalue() and server.is_alive():
            server.join(0.01)
    address = printed.getvalue().split()[2]
    # A site finds out before it joins that its data does not fit.
    for data, advice in (
        (examples, "wrap it in a DataLoader"),
        (DataLoader(x), "Make the data fit"),
    ):
        with pytest.raises(TypeError, match=advice):
            fc.deploy.run_client(address, data, client_id="a", insecure=True)
    command(f"client {address} --insecure --id a --loader __main__:loader")
    server.join()
    assert_same(list(np.load("weights.npz").values()), expected)


def try_keras_on_torch():
    os.environ["KERAS_BACKEND"] = "torch"
    sys.modules["tensorflow"] = None  # Keras itself would import it, and the advice must not.
    import keras

    def model_fn():
        return keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])

    for attempt in (
        lambda: algorithms.build_fed_eval(model_fn),
        lambda: fc.learning.models.from_keras_model(model_fn(), "mse"),
        lambda: model_of(nn.Sequential(model_fn())),
    ):
        with pytest.raises(TypeError, match=r"runs on torch(.|\n)*KERAS_BACKEND=tensorflow"):
            attempt()
    with pytest.raises(TypeError, match="on Keras' torch backend"):
        fc.learning.optimizers.to_optimizer(keras.optimizers.SGD())


process = algorithms.build_weighted_fed_avg(model_of(nn.Linear(3, 2)), adam)
simulate()
use_plain_functions()
deploy()
imported = sorted({"tensorflow", "keras", "jax"} & sys.modules.keys())
try_keras_on_torch()
print("Other frameworks:", imported)
