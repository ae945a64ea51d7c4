"""Each array function agrees on NumPy arrays, tensors and traced values, and with its type."""

import operator

import numpy as np
import pytest
import tensorflow as tf
from engine.helpers import F32, I32, assert_same, mapped, reloaded
from ml_dtypes import bfloat16

import fedcontract as fc
from fedcontract import arrays

X = F32([[0.5, -1.5, 2.5], [4.0, 0.0, -0.25]])
Y = F32([1.0, -2.0, 2.5])
N = I32([[7, -7, 0], [2, 5, -3]])
SEED = np.int64(-12345)
WORDS = np.array([b"a", b"", b"\xff\x00"], object)

# The function, its operands, and what plain NumPy makes of them.
CASES = {
    "abs": (arrays.abs, [N], np.abs(N)),
    "all": (lambda x: arrays.all(x, 1), [X > -1], np.array([False, True])),
    "arange": (arrays.arange, [I32(3)], I32([0, 1, 2])),
    "arange of a negative": (arrays.arange, [I32(-1)], I32([])),
    "argmin": (arrays.argmin, [X], I32([1, 2])),
    "cast": (lambda x: arrays.cast(x, I32), [X], I32([[0, -1, 2], [4, 0, 0]])),
    "cast to bool": (lambda x: arrays.cast(x, bool), [N], N != 0),
    "clip": (lambda x: arrays.clip(x, -1, 1), [X], np.clip(X, -1, 1)),
    "concatenate": (arrays.concatenate, [X, X[:1]], X[[0, 1, 0]]),
    "cumsum": (arrays.cumsum, [X], X.cumsum(0)),
    "equal": (arrays.equal, [X, Y], X == Y),
    "equal strings": (lambda x: arrays.equal(x, "a"), [WORDS], WORDS == b"a"),
    "exp": (arrays.exp, [X], np.exp(X)),
    "floor": (arrays.floor, [X], np.floor(X)),
    "full_like": (lambda x: arrays.maximum(x, arrays.full_like(x, 9)), [X], np.full_like(X, 9)),
    "isfinite": (arrays.isfinite, [F32([1, np.inf, np.nan])], np.array([True, False, False])),
    "length": (arrays.length, [X], I32(2)),
    "log": (arrays.log, [F32([1, 0, -1])], F32([0, -np.inf, np.nan])),
    "max": (lambda x: arrays.max(x, -1), [X], X.max(-1)),
    "max of nothing": (arrays.max, [F32([])], F32(-np.inf)),
    "maximum": (arrays.maximum, [X, N], np.maximum(X, F32(N))),
    "min": (arrays.min, [N], I32(-7)),
    "minimum": (arrays.minimum, [X, Y], np.minimum(X, Y)),
    "minimum of NaN": (arrays.minimum, [F32([np.nan, 1]), F32([1, np.nan])], F32([np.nan] * 2)),
    # The first output of SplitMix64 from the seed 0.
    "mix_seed": (arrays.mix_seed, [np.int64(0), I32(0)], np.int64(0xE220A8397B1DCDAF - 2**64)),
    "random_uniform": (lambda s: arrays.random_uniform(s, [2, 3]), [SEED], None),
    "require": (lambda ok, x: arrays.require(ok, x, "no"), [np.True_, X], X),
    "reshape": (lambda x: arrays.reshape(x, [-1, 2]), [X], X.reshape(3, 2)),
    "round": (arrays.round, [X], F32([[0, -2, 2], [4, 0, 0]])),
    "searchsorted": (
        arrays.searchsorted,
        [F32([1, 2, 2, np.inf, np.nan]), F32([2, 0, 3, np.inf, np.nan])],
        I32([1, 0, 3, 3, 4]),
    ),
    "searchsorted in nothing": (arrays.searchsorted, [I32([]), I32([4])], I32([0])),
    "sign": (arrays.sign, [X], np.sign(X)),
    "sort": (arrays.sort, [N], np.sort(N, 0)),
    "sqrt": (arrays.sqrt, [F32([4, -1])], F32([2, np.nan])),
    "sum": (lambda x: arrays.sum(x, 0), [N], I32([9, -2, -3])),
    "take": (arrays.take, [X, I32([1, 1, 0])], X[[1, 1, 0]]),
    "take strings": (arrays.take, [WORDS, I32([2])], WORDS[2:]),
    "transpose": (arrays.transpose, [X], X.T),
    "where": (lambda ok, x: arrays.where(ok, x, 0), [X > 0, Y], np.where(X > 0, Y, 0)),
}
OPERATORS = "add sub mul truediv floordiv mod lt le gt ge eq ne".split()  # noqa: SIM905


def test_every_function_has_a_case():
    assert set(arrays.__all__) - set(CASES) == {"flatten", "map_structure", "type_of"}


@pytest.mark.parametrize("name", CASES)
def test_bfloat16_gives_the_rounded_result_of_float32(name):
    function, operands, _ = CASES[name]

    def narrowed(x):
        return x.astype(bfloat16) if x.dtype == F32 and name != "random_uniform" else x

    expected, operands = narrowed(np.asarray(function(*operands))), list(map(narrowed, operands))
    assert_same(function(*operands), expected)
    assert_same(function(*map(tf.constant, operands)).numpy(), expected)


@pytest.mark.parametrize("name", CASES)
def test_arrays_tensors_and_values_agree(name):
    function, operands, expected = CASES[name]
    result = function(*operands)
    if expected is not None:
        assert_same(result, expected, 1e-6)
    assert_same(function(*map(tf.constant, operands)).numpy(), result, 1e-6)
    traced = fc.federated_computation(function, *map(arrays.type_of, operands))
    assert traced.type_signature.result.is_assignable_from(arrays.type_of(result))
    assert_same(reloaded(traced)(*operands), result)


@pytest.mark.parametrize("name", ["cumsum", "searchsorted", "searchsorted in nothing"])
def test_running_totals_and_searches_agree_in_the_leaves_of_every_framework(executor, name):
    function, operands, expected = CASES[name]
    types = [arrays.type_of(x) for x in operands]
    for framework in fc.tensorflow, fc.jax, fc.torch:
        leaf = framework.computation(function, *types)
        assert_same(mapped(reloaded(leaf))([operands if operands[1:] else operands[0]]), [expected])


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("operands", [(X, Y), (N, I32([2, -2, 3]))], ids=["floats", "integers"])
def test_operators_agree_with_numpy_alone_and_in_a_fused_stage(executor, name, operands):
    function, types = getattr(operator, name), [arrays.type_of(x) for x in operands]
    expected = function(*operands)
    expected = expected.astype(F32) if expected.dtype == np.float64 else expected
    identity = fc.tf_computation(tf.identity, types[0])

    @fc.federated_computation(fc.FederatedType(types, fc.CLIENTS))
    def applied(pairs):
        return fc.federated_map(lambda x, y: function(identity(x), y), pairs)

    assert_same(applied([operands]), [expected], 1e-6)
    reflected = fc.federated_computation(lambda y: function(operands[0], y), types[1])
    assert_same(reflected(operands[1]), expected, 1e-6)


@pytest.mark.parametrize(
    ("decorator", "function", "x", "expected"),
    [
        (fc.tf_computation, lambda x: x @ x, [[17]], [[288]]),
        (fc.tf_computation, lambda x: x // 63.75, [191], [2]),
        (fc.jax.computation, lambda x: arrays.sum(x, 0), [[256, 0], *[[1, 0]] * 8], [264, 0]),
    ],
    ids=["product", "quotient", "sum"],
)
def test_bfloat16_is_rounded_only_at_the_end(executor, decorator, function, x, expected):
    x = np.array(x, bfloat16)
    identity = decorator(lambda x: x, arrays.type_of(x))
    step = fc.federated_computation(lambda x: function(identity(x)), arrays.type_of(x))
    assert_same(mapped(step)([x]), [np.array(expected, bfloat16)])


def test_uniform_numbers_fill_their_range():
    numbers = arrays.random_uniform(SEED, [10_000])
    counts, _ = np.histogram(numbers, 10, (0, 1))
    assert counts.sum() == 10_000 and counts.min() > 900


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: arrays.maximum(X, X.T),
        lambda: arrays.maximum(tf.constant(X), tf.constant(X, tf.float64)),
        lambda: arrays.sqrt(N),
        lambda: arrays.sqrt(tf.constant(N)),
        lambda: arrays.sum(X, 2),
        lambda: arrays.reshape(X, [4, -1]),
        lambda: arrays.take(X, Y),
    ],
)
def test_ill_typed_operands_are_refused(misuse):
    with pytest.raises(TypeError, match=r"^Expected type"):
        misuse()
