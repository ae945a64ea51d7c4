"""A JAX function as a local computation."""

import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.helpers import F32, I32, mapped, reloaded
from jax_leaves.support import on

import fedcontract as fc
from fedcontract.testing import assert_values_close, assert_values_equal

VECTOR = fc.TensorType(F32, [None])


def test_structs_and_unknown_sizes_pass_through(executor):
    @fc.jax.computation({"x": VECTOR, "y": VECTOR})
    def compare(pair):
        return {"gaps": pair["x"] - pair["y"], "count": pair["x"].shape[0]}

    assert str(compare.type_signature.result) == "<gaps=float32[?],count=int32>"
    pairs = [{"x": [3.0, 4.0], "y": [1.0, 1.0]}, {"x": [0.0], "y": [2.0]}]
    expected = [{"gaps": [2.0, 3.0], "count": 2}, {"gaps": [-2.0], "count": 1}]
    assert_values_equal(mapped(compare)(pairs), expected)


def test_64_bit_types_keep_their_bits_and_leave_jax_as_it_was():
    assert fc.jax.computation(lambda n: n + 1, np.int64)(2**40) == 2**40 + 1
    assert fc.jax.computation(lambda: np.float64(0.1))().item() == 0.1
    assert jnp.ones(1).dtype == F32


def test_a_leaf_can_be_differentiated_inside_another():
    cube = fc.jax.computation(lambda x: x**3, F32)
    assert fc.jax.computation(lambda x: jax.grad(cube)(x), F32)(2.0) == 12


def test_a_loaded_leaf_can_be_called_inside_another():
    cube = reloaded(fc.jax.computation(lambda x: x**3, F32))
    assert fc.jax.computation(lambda x: cube(x) + 1, F32)(2.0) == 9


def test_array_functions_work_inside_a_leaf():
    leaf = fc.jax.computation(lambda x: fc.arrays.sum(fc.arrays.clip(x, 0.0, 1.0)), VECTOR)
    assert_values_close(leaf([-1.0, 0.25, 7.0]), 1.25)


def test_an_eager_run_shows_real_values():
    seen = []

    @fc.jax.computation(F32)
    def double(x):
        seen.append(x)
        return 2 * x

    with on(fc.framework.ReferenceExecutor(eager=True)):
        assert double(1.5) == 3
    assert float(seen[-1]) == 1.5


@pytest.mark.parametrize(
    ("function", "parameter", "message"),
    [
        (lambda x: x, fc.SequenceType(F32), "apply it with sequence_reduce"),
        (lambda x: x, np.str_, "JAX has no strings"),
        (lambda x: x, fc.TensorType(F32, None), "Give its rank"),
        (lambda x: x, fc.FederatedType(F32, fc.CLIENTS), "no placement"),
        (lambda x: None, F32, "returns None"),
        (lambda n: jax.random.key(n), I32, "key_data"),
        (lambda x: fc.arrays.require(x > 0, x, "no"), F32, "cannot use arrays.require"),
        (lambda x: fc.federated_computation(abs, F32)(x), F32, "not a JAX computation"),
        (lambda x: jax.debug.print("{}", x) or x, F32, "calls back into Python"),
        (lambda x: jax.jit(lambda: jax.pure_callback(abs, x, x))(), F32, "calls back into Python"),
    ],
)
def test_what_cannot_be_a_leaf_is_refused_at_definition(function, parameter, message):
    with pytest.raises(TypeError, match=message):
        fc.jax.computation(function, parameter)


@pytest.mark.parametrize(
    ("bad", "message"),
    [(([1.0], [1.0, 2.0]), "they are 1 and 2"), (([], []), "cannot give an unknown size")],
)
def test_sizes_that_jax_cannot_take_name_the_client(executor, bad, message):
    dot = mapped(fc.jax.computation(lambda pair: pair[0] @ pair[1], (VECTOR, VECTOR)))
    with pytest.raises(fc.framework.ClientError, match=message) as caught:
        dot({"good": ([1.0, 2.0], [3.0, 4.0]), "bad": bad})
    assert list(caught.value.failures) == ["bad"]


def test_the_executor_suite_knows_jax_as_a_feature():
    class NoJax(fc.framework.LocalExecutor):
        unsupported = ("jax",)

    class Suite(fc.testing.ExecutorSuite):
        executor_factory = NoJax

    case = Suite("test_what_is_unsupported_is_refused_by_name_before_anything_runs")
    result = unittest.TestSuite([case]).run(unittest.TestResult())
    assert (result.testsRun, result.failures, result.errors, result.skipped) == (1, [], [], [])


@pytest.mark.parametrize("size", [None, 2])
def test_a_body_that_was_traced_before_reads_the_present_value(size):
    def scale(x):
        return x * factor

    def turn(_, x):
        return scale(x)

    def ways(x):
        looped, branched = jax.lax.fori_loop(0, 1, turn, x), jax.lax.cond(True, scale, scale, x)
        return looped, branched, jax.checkpoint(scale)(x)

    for factor in (2.0, 3.0):
        scaled = fc.jax.computation(ways, fc.TensorType(F32, [size]))
        np.testing.assert_array_equal(scaled([1.0, 2.0]), [[factor, 2 * factor]] * 3)
