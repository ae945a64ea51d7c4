"""A JAX leaf gives each of many records what it gives that record alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_leaves.conftest import _compile_quickly  # noqa: F401
from record_leaves.support import (
    COUNT,
    LABELS,
    TYPES,
    W,
    X,
    assert_as_alone,
    gradient_and_weights,
    loaded,
    mapped,
    noisy_sum,
)

import fedcontract as fc
from fedcontract.ir.shares import Outer, dense

BATCH = fc.TensorType(np.float32, [None, 2, 3]), fc.TensorType(np.int32, [None])
NEGATE = fc.jax.computation(lambda x: -x, TYPES[1])


def mlp(params, batch):
    x, y = batch
    scores = jax.nn.log_softmax(jnp.tanh(x.reshape(-1, 6) @ params[0]) @ params[1])
    return -jnp.take_along_axis(scores, y[:, None], 1)


def weights_of(width):
    random = np.random.default_rng(width)
    return [random.normal(size=x).astype(np.float32) / 9 for x in [(6, width), (width, 3)]]


@pytest.mark.parametrize("width", [4, 2000], ids=["one call", "a call for each"])
def test_each_example_gets_its_gradient_from_a_traced_or_a_loaded_leaf(width, ways):
    weights = weights_of(width)

    @fc.jax.computation([fc.TensorType(np.float32, x.shape) for x in weights], *TYPES[1:])
    def gradient(params, x, y):
        return jax.grad(lambda params: mlp(params, (x, y[None])).sum())(params)

    found = assert_as_alone(gradient, weights, [X, LABELS])
    some = mapped(loaded(gradient), weights, [X, LABELS], [3, 1])
    for shares, expected in zip(some, found, strict=True):
        assert isinstance(shares, Outer) and isinstance(expected, Outer)
        np.testing.assert_allclose(dense(shares), dense(expected)[[3, 1]], atol=1e-5)
    assert ways() == ["in lanes", "in a loop"]


@pytest.mark.usual_compiler
def test_a_noisy_sum_draws_for_each_example_and_leaves_out_a_nan(ways):
    def dropping(params, batch, key):
        return mlp(params, (batch[0] * jax.random.bernoulli(key, 0.5, (2, 3)), batch[1]))

    model = fc.learning.models.JaxModel(dropping, weights_of(4), BATCH)
    gradient, weights = gradient_and_weights(model)
    good = list(zip(X, LABELS, strict=True))
    bad = [(X[0] * np.nan, np.int32(0))]
    found = noisy_sum(gradient, weights, good + bad, fc.framework.LocalExecutor())
    expected = noisy_sum(gradient, weights, good, fc.framework.ReferenceExecutor())
    assert ways() == ["in a loop"]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_only_an_outer_product_is_given_as_factors():
    def products(w, x, label):
        row, wide = x[:1], x.astype(np.float64)
        outer = row.T @ w[:1], (x[:, :1] @ row).T, jnp.einsum("i,j", wide[0], wide[1])
        return *outer, x.T @ x, x[:, :1] @ row + 1, x[:, None, :1] @ x[:, :1, None], x, label

    with jax.enable_x64(True):
        leaf = fc.jax.computation(products, *TYPES)
    for each in leaf, loaded(leaf):
        found = assert_as_alone(each, [W], [X, LABELS])
        assert [isinstance(x, Outer) for x in found] == [True] * 3 + [False] * 5


def indexing(w, x, label):
    options = {"mode": "promise_in_bounds"}
    return (
        x.at[label].get(**options),
        x.at[label].add(1, **options),
        jax.ops.segment_sum(x, jnp.stack([label, 0]), 2),
        jax.lax.dynamic_update_slice(x, w[:1], (label, 0)),
        jax.lax.cond(label > 0, lambda: jnp.log(x), lambda: x),
        jax.random.uniform(jax.random.key(label)),
    )


def convolving(w, x, label):
    return jax.grad(lambda w: jax.lax.conv(x[None, None], w[None, None], (1, 1), "SAME").sum())(w)


def doubling(w, x, label):
    return jax.lax.fori_loop(0, label, lambda _, x: 2 * x, x)


def drawing(w, x, label):
    return jax.random.uniform(jax.random.key(label, impl="rbg"))


def calling(w, x, label):
    return loaded(NEGATE)(x)


@pytest.mark.parametrize("function", [indexing, convolving, doubling, drawing, calling])
def test_a_bad_index_or_a_nan_stays_with_its_record(function, ways):
    x, labels = X.copy(), np.arange(COUNT, dtype=np.int32) - 3
    x[1] = np.nan
    assert_as_alone(fc.jax.computation(function, *TYPES), [W], [x, labels])
    assert ways() == ["in lanes" if function is indexing else "in a loop"]
