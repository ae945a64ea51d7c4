"""DP-SGD takes the steps of the paper in each framework, and refuses what would be wrong."""

import copy
import functools
import math
import pickle

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import torch
from jax_leaves.conftest import _compile_quickly  # noqa: F401
from keras.optimizers.schedules import CosineDecay
from torch import nn

import fedcontract as fc
from fedcontract.learning import algorithms, blocks, models, optimizers

RANDOM = np.random.default_rng(0)
X = (RANDOM.normal(size=(12, 4)) * RANDOM.uniform(0.05, 2, (12, 1))).astype(np.float32)
Y = RANDOM.integers(0, 3, 12)
KERNEL = RANDOM.normal(size=(4, 3)).astype(np.float32)
SPEC = fc.TensorType(np.float32, [None, 4]), fc.TensorType(np.int64, [None])
EXACT = {
    "clip": 1.0,
    "noise_multiplier": 0.0,
    "sampling_rate": 1.0,
    "steps_per_round": 2,
    "expected_batch_size": 5,
}


def build(model, optimizer=None, **settings):
    optimizer = optimizer or optimizers.build_sgdm(0.5)
    return algorithms.build_dp_sgd_fed_avg(model, optimizer, **EXACT | settings)


def trained(process, *sites):
    data = {str(at): own for at, own in enumerate(sites)}
    return fc.simulation.train(process, data, rounds=1, progress=False).weights


def from_torch(*layers, loss=None, spec=SPEC):
    module, loss = nn.Sequential(*layers), loss or nn.CrossEntropyLoss()
    return models.from_torch_model(module, loss=loss, input_spec=spec)


def from_keras(*layers, loss=None, spec=SPEC, batch_size=None):
    def model_fn():
        model = keras.Sequential([keras.Input([4], batch_size), *(make() for make in layers)])
        sparse = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return models.from_keras_model(model, loss or sparse, spec)

    return model_fn


def keras_layer(**options):
    first = keras.initializers.Constant(KERNEL)
    return lambda: keras.layers.Dense(3, use_bias=False, kernel_initializer=first, **options)


class TorchLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.tensor(KERNEL))

    def forward(self, x):
        return x @ self.kernel


def jax_loss(kernel, batch):
    return -jnp.take_along_axis(jax.nn.log_softmax(batch[0] @ kernel), batch[1][:, None], 1)


def by_hand(x, y):
    kernel = KERNEL.astype(np.float64)
    for _ in range(2):
        scores = np.exp(x @ kernel)
        errors = scores / scores.sum(1, keepdims=True) - np.eye(3)[y]
        gradients = x[:, :, None] * errors[:, None, :]
        norms = np.linalg.norm(gradients, axis=(1, 2), keepdims=True)
        assert norms.min() < 1 < norms.max()
        kernel = kernel - 0.5 * (gradients / np.maximum(norms, 1)).sum(0) / 5
    return kernel


LINEAR = {
    "keras": lambda: from_keras(keras_layer()),
    "torch": lambda: from_torch(TorchLayer()),
    "jax": lambda: models.JaxModel(jax_loss, KERNEL, SPEC),
}


@functools.cache
def linear(framework):
    return blocks.local_model(LINEAR[framework]())


@pytest.mark.usefixtures("executor")
@pytest.mark.parametrize("framework", LINEAR)
def test_a_round_is_the_plain_mean_of_the_sites_clipped_steps(framework):
    sites = (X[:7], Y[:7]), (X[7:], Y[7:]), (X[:0], Y[:0])
    (kernel,) = trained(build(linear(framework)), *sites).trainable
    expected = (by_hand(*sites[0]) + by_hand(*sites[1]) + KERNEL) / 3
    np.testing.assert_allclose(kernel, expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("kind", ["mlp", "cnn"])
def test_steps_equal_those_of_opacus_without_noise(kind):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    torch.manual_seed(0)
    first = {
        "mlp": [nn.Flatten(), nn.Linear(36, 16), nn.LayerNorm(16)],
        "cnn": [nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.MaxPool2d(2), nn.Flatten()],
    }[kind]
    module = nn.Sequential(*first, nn.ReLU(), nn.Linear(16, 3))
    x, y, theirs = torch.randn(12, 1, 6, 6), torch.tensor(Y), copy.deepcopy(module)
    wrapped, inner = GradSampleModule(theirs), torch.optim.SGD(theirs.parameters(), 0.1, 0.9)
    optimizer = DPOptimizer(inner, noise_multiplier=0, max_grad_norm=4, expected_batch_size=5)
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(wrapped(x), y).backward()
        norms = torch.cat([p.grad_sample.flatten(1) for p in theirs.parameters()], 1).norm(dim=1)
        assert norms.min() < 4 < norms.max()
        optimizer.step()

    model = models.from_torch_model(module, loss=nn.CrossEntropyLoss(), input_spec=(x, y))
    process = build(model, lambda weights: torch.optim.SGD(weights, 0.1, 0.9), clip=4)
    ours = model.state_dict_of(trained(process, (x, y)))
    torch.testing.assert_close(dict(ours), dict(theirs.state_dict()), atol=1e-6, rtol=1e-5)


def test_the_noise_is_the_multiplier_times_the_clip_in_each_step():
    model = models.JaxModel(lambda w, batch: 0 * w.sum(), np.zeros(20_000, np.float32), SPEC)
    process = build(model, clip=3.0, noise_multiplier=2.0, steps_per_round=4)
    (weights,) = trained(process, (X, Y)).trainable
    assert weights.std() == pytest.approx(0.5 * 2.0 * 3.0 * math.sqrt(4) / 5, rel=0.04)


def test_a_label_outside_the_classes_adds_nothing_in_jax_too(caplog):
    def loss(kernel, batch):
        scores = batch[0] @ kernel
        return jax.nn.logsumexp(scores, 1) - jnp.take_along_axis(scores, batch[1][:, None], 1)[:, 0]

    process = build(models.JaxModel(loss, KERNEL, SPEC), noise_multiplier=1e-9)
    (kernel,) = trained(process, (np.vstack([X, X[:1]]), np.append(Y, 3))).trainable
    np.testing.assert_allclose(kernel, by_hand(X, Y), atol=1e-5)
    assert "1 of the records added nothing" in caplog.text


def dropped_in_jax(w, batch, key):
    return (2 * jax.random.bernoulli(key, 0.5, batch[0].shape) * batch[0] @ w).sum(1)


DROPOUT = {
    "keras": lambda: from_keras(
        lambda: keras.layers.Dropout(0.5),
        keras_layer(),
        loss=lambda y, scores: keras.ops.sum(scores, axis=1),
    ),
    "torch": lambda: from_torch(nn.Dropout(), TorchLayer(), loss=lambda scores, y: scores.sum(1)),
    "jax": lambda: models.JaxModel(dropped_in_jax, KERNEL, SPEC),
}


@pytest.mark.parametrize("framework", DROPOUT)
def test_each_example_has_its_own_dropout(framework):
    process = build(DROPOUT[framework](), clip=100.0, steps_per_round=1, expected_batch_size=100)
    (kernel,) = trained(process, (np.ones((200, 4), np.float32), np.zeros(200, int))).trainable
    kept = (KERNEL - kernel) / 2  # With one mask for all, this would be 0 or 1.
    assert 0.3 < kept.min() < kept.max() < 0.7


@pytest.mark.parametrize(
    ("framework", "is_secure"), [("keras", False), ("torch", True), ("jax", False)]
)
def test_the_audit_proves_the_epsilon_of_the_steps(framework, is_secure):
    process = build(
        linear(framework),
        # A warm-up counts an ordinary client's batches, which would be a leak here.
        keras.optimizers.Adam(CosineDecay(0.0, 9, warmup_target=0.1, warmup_steps=5)),
        noise_multiplier=1.5,
        sampling_rate=0.1,
        model_aggregator=fc.learning.secure_aggregator() if is_secure else None,
    )
    report = fc.audit.report(process.next)
    assert report.epsilon(1e-5, rounds=7) == fc.audit.epsilon_of({(0.1, 1.5): 14}, 1e-5)
    assert ({upload.how for upload in report.uploads} == {"secure_sum"}) == is_secure
    assert not any("metrics" in upload.name for upload in report.uploads)


def test_a_constraint_follows_the_noise_in_each_step():
    options = {"kernel_initializer": "zeros", "kernel_constraint": "non_neg", "use_bias": False}
    bounded = from_keras(lambda: keras.layers.Dense(5000, **options))
    (kernel,) = trained(build(bounded, noise_multiplier=1.0), (0 * X, Y), (0 * X, Y)).trainable
    # Only noise moves these weights. Two steps that each stop at zero end there with a chance of
    # 3/8 at a site, and one stop at the end would give 1/2. The margin is eight deviations.
    assert kernel.min() == 0
    assert np.mean(kernel == 0) == pytest.approx((3 / 8) ** 2, abs=0.02)


def test_unused_weights_get_no_noise():
    layer = TorchLayer()
    layer.unused = nn.Parameter(torch.ones(3))
    weights = trained(build(from_torch(layer), noise_multiplier=1.0), (X, Y))
    assert weights.trainable[1].tolist() == [1, 1, 1]


@pytest.mark.parametrize("dtype", ["mixed_float16", "bfloat16", "float64"])
def test_other_precisions_take_the_same_steps(dtype):
    (kernel,) = trained(build(from_keras(keras_layer(dtype=dtype))), (X, Y)).trainable
    np.testing.assert_allclose(kernel.astype(float), by_hand(X, Y), atol=0.03)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0) if self.training else x


def with_statistics(kernel, batch, state):
    return jax_loss(kernel, batch), {}, {"norm": {"mean": batch[0].mean(0)}}


WRONG = {
    r"'1' \(BatchNorm1d\) mixes examples": lambda: from_torch(TorchLayer(), nn.BatchNorm1d(3)),
    r"'0' \(BatchNorm1d\) mixes examples": lambda: from_torch(
        nn.BatchNorm1d(4, track_running_stats=False).eval(), TorchLayer()
    ),
    r"'norm' \(BatchNormalization\) mixes examples": lambda: from_keras(
        lambda: keras.layers.BatchNormalization(name="norm"), keras_layer()
    ),
    r"'memory' \(SimpleRNN\) mixes examples": lambda: from_keras(
        lambda: keras.layers.Reshape((1, 4)),
        lambda: keras.layers.SimpleRNN(3, stateful=True, name="memory"),
        batch_size=2,
    ),
    r"'1.self_attn' \(MultiheadAttention\) mixes(?s:.*)batch_first": lambda: from_torch(
        nn.Unflatten(1, (2, 2)), nn.TransformerEncoderLayer(2, 1, 2), nn.Flatten(), TorchLayer()
    ),
    r"state \['norm'\]\['mean'\]": lambda: models.JaxModel(
        with_statistics, KERNEL, SPEC, state={"norm": {"mean": np.zeros(4, np.float32)}}
    ),
    "The model mixes examples": lambda: from_torch(Centred(), nn.Dropout(), TorchLayer()),
    "no sum of a term for each": lambda: models.JaxModel(
        lambda w, batch: jnp.sqrt(jnp.mean((batch[0] @ w) ** 2)), KERNEL, SPEC
    ),
    "cross_entropy divides by the sum of its weights": lambda: from_torch(
        TorchLayer(), loss=nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))
    ),
    "hinge divides by the sum of its weights": lambda: from_keras(
        keras_layer(),
        loss=keras.losses.Hinge(reduction="mean_with_sample_weight"),
        spec=(SPEC[0], fc.TensorType(np.float32, [None, 3]), fc.TensorType(np.float32, [None])),
    ),
    r"batch of one.*squeeze\(-1\)": lambda: from_torch(
        nn.Linear(4, 1),
        loss=lambda scores, y: nn.BCEWithLogitsLoss()(scores.squeeze(), y.float()),
    ),
    "Pad the examples": lambda: models.JaxModel(
        lambda w, batch: (batch @ w).sum(), KERNEL, fc.TensorType(np.float32, [None, None, 4])
    ),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_model_that_would_mean_something_else_on_one_example_is_refused(message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(WRONG[message]())


def test_a_traced_model_pickles_with_its_gradient_or_its_refusal():
    fit, unfit = (
        pickle.loads(pickle.dumps(blocks.local_model(from_keras(*first, keras_layer()))))
        for first in ([], [keras.layers.BatchNormalization])
    )
    np.testing.assert_allclose(trained(build(fit), (X, Y)).trainable[0], by_hand(X, Y), atol=1e-6)
    with pytest.raises(ValueError, match="BatchNormalization"):
        build(unfit)


def test_frozen_batch_normalisation_is_allowed():
    in_torch = from_torch(nn.BatchNorm1d(4, eps=1e-9, affine=False).eval(), TorchLayer())
    in_keras = from_keras(
        lambda: keras.layers.BatchNormalization(epsilon=1e-9, trainable=False), keras_layer()
    )
    for model in (in_torch, in_keras):
        (kernel,) = trained(build(model), (X, Y)).trainable
        np.testing.assert_allclose(kernel, by_hand(X, Y), atol=1e-5)


@pytest.mark.parametrize(
    "setting",
    [
        {"clip": 0},
        {"clip": None},
        {"noise_multiplier": -1},
        {"sampling_rate": 1.5},
        {"steps_per_round": 0},
        {"steps_per_round": 2.5},
        {"expected_batch_size": 0},
        {"expected_batch_size": math.nan},
        {"release_statistics": True},
        {"report_client_metrics": True},
        {"client_epochs": 2},
        {"client_weighting": blocks.ClientWeighting.NUM_EXAMPLES},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(setting):
    (name,) = setting
    with pytest.raises((TypeError, ValueError), match=name.partition("_per_")[0]):
        build(linear("torch"), **setting)
