"""A PyTorch model in every algorithm and with every aggregator, beside the same model in JAX."""

import functools
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax_leaves.conftest import _compile_quickly  # noqa: F401
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import fedcontract as fc
from fedcontract import aggregators, learning
from fedcontract.learning import algorithms, optimizers

RNG = np.random.default_rng(0)
WEIGHTS = [RNG.normal(size=shape).astype(np.float32) for shape in [(1, 3), (1,)]]
SPEC = fc.TensorType(np.float32, [None, 3]), fc.TensorType(np.float32, [None, 1])
EXAMPLES = {
    str(size): tuple(RNG.normal(size=(size, width)).astype(np.float32) for width in (3, 1))
    for size in (8, 2, 5, 6, 3)
}
BATCHES = {client: fc.simulation.batches(own, 3) for client, own in EXAMPLES.items()}
LOADERS = {
    client: DataLoader(TensorDataset(*map(torch.tensor, own)), 3)
    for client, own in EXAMPLES.items()
}
SGD = functools.partial(torch.optim.SGD, lr=0.1)
MOMENTUM = functools.partial(SGD, momentum=0.5)
ADAM = functools.partial(torch.optim.AdamW, lr=0.1, amsgrad=True)


def local(module):
    model = learning.models.from_torch_model(module, loss=nn.MSELoss(), input_spec=SPEC)
    return learning.blocks.local_model(model)


@pytest.fixture(scope="module")
def in_torch():
    module = nn.Linear(3, 1)
    learning.ModelWeights(WEIGHTS, []).assign_weights_to(module)
    return local(module)


@pytest.fixture(scope="module")
def in_jax():
    def loss(weights, batch):
        return jnp.mean((batch[0] @ weights[0].T + weights[1] - batch[1]) ** 2)

    return learning.blocks.local_model(learning.models.JaxModel(loss, WEIGHTS, SPEC))


def normalized_module():
    module = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    learning.ModelWeights(WEIGHTS, []).assign_weights_to(module[1])
    return module


@pytest.fixture(scope="module")
def normalized():
    return local(normalized_module())


def train(process, data, executor=None, **options):
    context = fc.framework.ExecutionContext(executor or fc.framework.ReferenceExecutor())
    with fc.framework.use_context(context):
        return fc.simulation.train(process, data, **{"rounds": 2, "progress": False} | options)


def assert_close(found, expected):
    for ours, theirs in zip(*map(fc.structure.flatten, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def fed_avg_with(aggregator):
    return lambda model: algorithms.build_unweighted_fed_avg(
        model, SGD, model_aggregator=aggregator
    )


BUILDERS = {
    "weighted_fed_avg": lambda build, model: build(model, ADAM, MOMENTUM, client_epochs=2),
    "unweighted_fed_avg": lambda build, model: build(model, optimizers.build_adam(0.1), ADAM),
    "weighted_fed_prox": lambda build, model: build(model, 0.5, SGD),
    "unweighted_fed_prox": lambda build, model: build(model, 0.5, MOMENTUM),
    "weighted_mime_lite": lambda build, model: build(model, MOMENTUM),
    "unweighted_mime_lite": lambda build, model: build(model, ADAM),
    "fed_sgd": lambda build, model: build(model, ADAM),
    "scaffold": lambda build, model: build(model, SGD, num_clients=5),
    "fed_nova": lambda build, model: build(model, MOMENTUM),
    "fed_dyn": lambda build, model: build(model, SGD, alpha=0.5, num_clients=5),
    "ditto": lambda build, model: build(model, SGD, proximal_strength=0.5),
    "fed_eval": lambda build, model: build(model),
}
AGGREGATORS = {
    "robust": learning.robust_aggregator(weighted=False),
    "secure": learning.secure_aggregator(weighted=False),
    "private": learning.dp_aggregator(0.05, 5),
    "private and secure": learning.dp_aggregator(0.05, 5, secure=True),
    "quantized": aggregators.UnweightedMeanFactory(
        aggregators.EncodedSumFactory.quantize_above_threshold(16, 0)
    ),
    "median": aggregators.MedianFactory(),
    "trimmed mean": aggregators.TrimmedMeanFactory(0.2),
    "Krum": aggregators.KrumFactory(1),
}


def built(name, model):
    return BUILDERS[name](getattr(algorithms, f"build_{name}"), model)


def losses(history):
    return [x for record in history for name, x in record.metrics.items() if "loss" in name]


def test_no_builder_is_left_out():
    # The first takes no model, and the others have tests of their own below.
    others = {"fed_kmeans", "personalized_fed_avg", "dp_sgd_fed_avg"}
    assert {f"build_{name}" for name in BUILDERS.keys() | others} == set(algorithms.__all__)


@pytest.mark.parametrize("name", BUILDERS)
def test_each_algorithm_gives_what_it_gives_in_jax(name, in_torch, in_jax):
    expected = train(built(name, in_jax), BATCHES)
    found = train(built(name, in_torch), LOADERS, fc.framework.LocalExecutor())
    assert_close((found.weights, losses(found)), (expected.weights, losses(expected)))
    assert losses(found) and found.device == "CPU"
    if expected.client_states is not None:
        assert_close(found.client_states.of(LOADERS), expected.client_states.of(LOADERS))


@pytest.mark.parametrize("name", AGGREGATORS)
def test_each_aggregator_gives_what_it_gives_in_jax(name, in_torch, in_jax):
    build = fed_avg_with(AGGREGATORS[name])
    expected = train(build(in_jax), BATCHES, noise_key=1)
    found = train(build(in_torch), LOADERS, fc.framework.LocalExecutor(), noise_key=1)
    assert_close(found.weights, expected.weights)


def test_dp_sgd_gives_what_it_gives_in_jax(in_torch, in_jax):
    def weights(model, executor=None):
        privacy = {"clip": 0.5, "noise_multiplier": 1.0, "sampling_rate": 0.5}
        process = algorithms.build_dp_sgd_fed_avg(
            model, MOMENTUM, **privacy, steps_per_round=2, expected_batch_size=2
        )
        return train(process, EXAMPLES, executor, noise_key=1).weights

    assert_close(weights(in_torch, fc.framework.LocalExecutor()), weights(in_jax))


def test_every_epoch_is_shuffled_anew_and_alike_on_each_executor(in_torch):
    def weights(executor):
        seen = []

        def collate(rows):
            seen.extend(y.item() for _, y in rows)
            return default_collate(rows)

        loader = DataLoader(LOADERS["8"].dataset, 3, shuffle=True, collate_fn=collate)
        history = train(process, {"a": loader}, executor)
        epochs = np.reshape(seen, (4, 8))
        assert len(set(map(tuple, epochs))) == 4 and len(set(map(tuple, np.sort(epochs)))) == 1
        return history.weights

    process = algorithms.build_weighted_fed_avg(in_torch, SGD, client_epochs=2)
    assert_close(weights(fc.framework.LocalExecutor()), weights(fc.framework.ReferenceExecutor()))


def statistics_after_a_round(client):
    """They do not depend on the weights, since BatchNorm is the first layer."""
    layer = nn.BatchNorm1d(3)
    for x, _ in LOADERS[client]:
        layer(x)
    return [buffer.numpy() for buffer in layer.buffers()]


@pytest.mark.parametrize(
    ("name", "combine"),
    [("unweighted_mime_lite", np.mean), ("secure", np.mean), ("median", np.median)],
)
def test_batch_norm_and_its_counter_are_combined(name, combine, normalized):
    build = functools.partial(built, name) if name in BUILDERS else fed_avg_with(AGGREGATORS[name])
    found = train(build(normalized), LOADERS, fc.framework.LocalExecutor(), rounds=1)
    columns = zip(*map(statistics_after_a_round, LOADERS), strict=True)
    mean, variance, count = (combine(column, axis=0) for column in columns)
    assert_close(found.weights.non_trainable, (mean, variance, np.round(count)))
    assert found.weights.non_trainable[2].dtype == np.int64


def test_under_privacy_the_statistics_move_and_the_counter_stays(normalized):
    process = fed_avg_with(AGGREGATORS["private"])(normalized)
    history = train(process, LOADERS, rounds=1, noise_key=1)
    mean, variance, count = history.weights.non_trainable
    assert mean.all() and (variance > 0).all() and (variance != 1).all() and count == 0
    assert np.isfinite(history[-1].metrics["epsilon"])


def test_a_local_batch_norm_stays_with_its_client(normalized):
    options = {"local_layers": "BatchNorm1d"}
    process = algorithms.build_personalized_fed_avg(normalized, SGD, **options)
    evaluation = algorithms.build_fed_eval(normalized, **options)
    history = train(process, LOADERS, rounds=1, evaluation=evaluation)
    assert_close(history.weights.non_trainable, normalized.initial_weights.non_trainable)
    total, module = 0.0, normalized_module().eval()
    for client, (trainable, statistics) in history.client_states.of(LOADERS).items():
        assert_close(statistics, statistics_after_a_round(client))
        own = learning.ModelWeights([*trainable, *history.weights.trainable[2:]], statistics)
        own.assign_weights_to(module)
        x, y = LOADERS[client].dataset.tensors
        total += (module(x) - y).square().sum().item()
    assert history[-1].metrics["eval/loss"] == pytest.approx(total / 24, rel=1e-5)


def test_a_whole_study_imports_no_other_framework(tmp_path):
    script = Path(__file__).with_name("study.py")
    ran = subprocess.run(
        [sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.splitlines()[-1] == "Other frameworks: []"
