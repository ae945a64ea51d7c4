"""Clients of unequal sizes give, under `vmap`, what each gives alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.helpers import F32, I32, clients, mapped
from jax_leaves.support import FusionLog, on, vectorized
from ml_dtypes import bfloat16

import fedcontract as fc
from fedcontract.testing import assert_values_close, assert_values_equal

ROWS = fc.TensorType(F32, [None, 4])
# All below zero, so that a zero in the padding would be their greatest.
RAGGED = [np.random.default_rng(rows).uniform(-3, -1, (rows, 4)).astype(F32) for rows in (2, 5)]


def reference(computation, *args):
    with on(fc.framework.ReferenceExecutor()):
        return computation(*args)


def convolution_loss(kernel, x):
    images = jax.lax.conv(jnp.tile(x.reshape(-1, 1, 2, 2), (2, 2)), kernel, (1, 1), "SAME")
    pooled = jax.lax.reduce_window(images, -np.inf, jax.lax.max, *[(1, 1, 2, 2)] * 2, "VALID")
    return (pooled + 1).mean()


def embedding_loss(table, x):
    return jnp.sin(table[(-x).astype(I32)] + 1).mean()


MASKED = {
    "reductions": lambda x: {
        "mean": (x + 1).mean(0),
        "extremes": (x.max(), (-x).min(), x.argmax(0), (-x).argmin(0)),
        "product": x.prod(0),
        "flags": ((x < 0).all(), (x == 0).any()),
        "softmax": jax.nn.logsumexp(x),
        "infinite padding": (1 / x).T @ jnp.log(-x),
        "flattened": x.reshape(-1).var(),
    },
    "indices": lambda x: {
        "last": x[-1],
        "past the end": (
            x.at[jnp.array([3])].get(mode="clip"),
            jax.lax.dynamic_slice_in_dim(x, 3, 1),
        ),
        "counts": jnp.zeros(4).at[(-x[:, 0]).astype(I32)].add(1),
        "embedding": jax.grad(embedding_loss)(jnp.arange(4.0), x),
        "along rows": (jnp.sort(x, 1) * jnp.cumsum(x, 1)).sum(0),
    },
    "control": lambda x: {
        "cond": jax.lax.cond(x.sum() < -25, lambda: x.mean(), lambda: x.max()),
        "scan": jax.lax.scan(lambda total, column: (total + column.mean(), None), 0.0, x.T)[0],
        # From the zeros of a lane with no client, this would never end.
        "while": jax.lax.while_loop(lambda y: y > -100, lambda y: 2 * y, x.max()),
    },
    "convolution": lambda x: jax.grad(convolution_loss)(jnp.arange(8.0).reshape(2, 1, 2, 2), x),
}


@pytest.mark.parametrize("name", MASKED)
def test_padding_never_reaches_a_result(name):
    computation = mapped(fc.jax.computation(MASKED[name], ROWS))
    with vectorized() as log:
        assert_values_close(computation(RAGGED), reference(computation, RAGGED))
    assert log.widths


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[1:].sum(), "no multiple of the padded one"),
        (lambda x: jnp.sort(x, 0)[-1], "sort along the padded axis"),
        (lambda x: jax.lax.scan(lambda a, b: (a / 2 + b, None), x[0], x)[0], "a scan over"),
        (lambda x: 2 * x, "a ragged tensor that is kept"),
    ],
)
def test_what_cannot_be_masked_runs_client_by_client_and_says_why(function, reason):
    computation = mapped(fc.jax.computation(function, ROWS))
    with FusionLog() as log, on(fc.framework.LocalExecutor(vectorize=True)):
        assert_values_close(computation(RAGGED), reference(computation, RAGGED))
    assert reason in log.refusals[0]


def test_columns_of_any_width_are_read_in_their_shuffled_order():
    def own(count):
        rng = np.random.default_rng(count)
        columns = (
            rng.integers(0, 256, (count, 3), np.uint8),
            rng.random(count) < 0.5,
            rng.integers(0, 2**40, count),
            rng.integers(0, 9, (2, count)).astype(np.float16).T,
            rng.integers(0, 9, (count, 3)).astype(bfloat16),
        )
        return fc.simulation.batches(columns, 2, epochs=2, shuffle_seed=count)

    data = [own(3), own(0), own(4)]

    @fc.jax.computation(np.int64, data[0].element_spec)
    def digest(total, batch):
        return 3 * total + sum(column.astype(np.int64).sum() for column in batch)

    @fc.federated_computation(clients(fc.SequenceType(data[0].element_spec)))
    def digests(data):
        return fc.federated_map(lambda x: fc.sequence_reduce(x, np.int64(0), digest), data)

    with vectorized():
        assert_values_equal(digests(data), reference(digests, data))


def test_empty_lanes_join_no_aggregate():
    shifted = fc.jax.computation(lambda n: n + 1, I32)

    @fc.federated_computation(clients(I32))
    def summary(numbers):
        n = fc.federated_map(shifted, numbers)
        product = fc.federated_aggregate(n, 1, lambda a, b: a * b, lambda a, b: a * b, lambda a: a)
        negated = fc.federated_map(lambda n: -n, n)
        return fc.federated_sum(n), fc.federated_min(n), fc.federated_max(negated), product

    with vectorized():
        assert_values_equal(summary([4, 2, 6]), (15, 3, -3, 105))


def test_a_client_that_fails_among_others_is_named():
    halved = fc.jax.computation(lambda n: n // 2, I32)
    shares = mapped(fc.federated_computation(lambda n: 12 // halved(n), I32))
    with vectorized():  # The empty lanes divide by zero, which is nobody's failure.
        assert shares([2, 6]) == [12, 4]
    executor = fc.framework.LocalExecutor(vectorize=True)
    with on(executor), pytest.raises(fc.framework.ClientError) as caught:
        shares({"a": 2, "b": 1, "c": 6})
    assert list(caught.value.failures) == ["b"]
