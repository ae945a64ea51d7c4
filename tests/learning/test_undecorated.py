"""Which framework traces a function with no decorator, where both have been imported."""

import types

import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc
from fedcontract.learning.optimizers import base

PAIRS = fc.FederatedType({"rate": [np.int32, np.int32]}, fc.CLIENTS)


def script(text):
    """The globals of a module of its own, since what a module imports has a say."""
    exec(text, names := {})
    return names


def kinds_in(computation):
    return {getattr(body, "kind", None) for body in fc.ir.nodes.bodies_in(computation.body)} - {
        None
    }


@pytest.mark.parametrize(
    ("imports", "ratio", "kinds", "dtype"),
    [
        ("", "x[0] / x[1]", set(), np.float64),
        ("import jax", "x[0] / x[1]", set(), np.float64),
        ("import tensorflow", "x[0] / x[1]", {"tensorflow"}, np.float64),
        ("import tensorflow, jax", "jax.numpy.divide(*x)", {"jax"}, np.float32),
        ("import tensorflow, jax", "tensorflow.divide(*x)", {"tensorflow"}, np.float64),
        ("import jax", "helper(*x)", {"tensorflow"}, np.float64),
    ],
)
def test_a_finalizer_is_traced_by_its_own_framework(imports, ratio, kinds, dtype):
    names = script(f"{imports}\nratio = lambda x: {ratio}")
    names["helper"] = lambda a, b: tf.divide(a, b)
    aggregate = fc.learning.metrics.sum_then_finalize({"rate": names["ratio"]}, PAIRS.member)
    rate = aggregate([{"rate": [1, 3]}, {"rate": [1, 5]}])["rate"]
    assert (rate, rate.dtype, kinds_in(aggregate)) == (0.25, dtype, kinds)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.int64, np.float32])
@pytest.mark.parametrize("body", ["x[0] / x[1]", "x[0] / 3", "7 / x[1]", "x[:1] / x.shape[0]"])
def test_a_function_that_indexes_divides_as_in_tensorflow(body, dtype):
    function, pair = script(f"import jax\nf = lambda x: {body}")["f"], np.array([1, 3], dtype)
    mapped = fc.federated_computation(
        lambda x: fc.federated_map(function, x), fc.FederatedType((dtype, [2]), fc.SERVER)
    )
    np.testing.assert_array_equal(mapped(pair), function(tf.constant(pair)).numpy(), strict=True)


@pytest.mark.parametrize(
    ("zeros", "size", "kinds"),
    [
        ("np.zeros(spec.shape, spec.dtype)", "abs(g)", set()),
        ("np.zeros(spec.shape.as_list(), spec.dtype.as_numpy_dtype)", "abs(g)", {"tensorflow"}),
        ("helper.zeros(spec)", "helper.size(g)", {"tensorflow"}),
        ("np.zeros(2, np.float32)", "import tensorflow as tf; size = tf.abs(g)", {"tensorflow"}),
        ("np.zeros(2, np.float32)", "helper.jax_size(g)", {"jax"}),
    ],
)
def test_an_optimizer_need_not_import_its_framework_at_the_top(zeros, size, kinds):
    names = script(f"""
import numpy as np, fedcontract as fc
class Own(fc.learning.optimizers.Optimizer):
    def initialize(self, spec):
        return 1, {zeros}
    def next(self, state, w, g):
        {size if ";" in size else f"size = {size}"}
        return (state[0] + 1, state[1] + size), w - size
""")
    names["helper"] = types.SimpleNamespace(
        zeros=lambda spec: tf.zeros(spec.shape.as_list(), spec.dtype.base_dtype),
        size=lambda g: tf.abs(g),
        jax_size=script("import jax\nsize = lambda g: jax.numpy.abs(g)")["size"],
    )
    own = names["Own"]()
    stepped = fc.federated_computation(
        lambda w: base.step(own, base.first_state(own, w), w, w, 0), fc.TensorType(np.float32, [2])
    )
    (count, sizes), weights = stepped([1.0, -2.0])
    assert (count, list(sizes), list(weights), kinds_in(stepped)) == (2, [1, 2], [0, -4], kinds)


def test_an_optimizer_in_plain_python_may_not_freeze_a_draw():
    names = script("""
import numpy as np, fedcontract as fc
class Noisy(fc.learning.optimizers.Optimizer):
    def initialize(self, specs):
        return ()
    def next(self, state, weights, gradients):
        return state, weights - gradients + np.random.normal()
""")
    with pytest.raises(TypeError, match=r"next draws from np\.random"):
        fc.federated_computation(lambda w: base.step(names["Noisy"](), (), w, w, 0), np.float32)


def test_jax_on_a_traced_value_is_refused_with_the_way_out():
    root = script("import jax\nroot = lambda x: jax.numpy.sqrt(x)")["root"]
    with pytest.raises(TypeError, match=r"(?s)JAX cannot take a traced value.*jax\.computation"):
        fc.federated_computation(root, np.float32)


@pytest.mark.parametrize(("imports", "kinds"), [("", set()), ("import tensorflow", {"tensorflow"})])
def test_indexing_gives_the_same_rows_with_or_without_a_framework(imports, kinds, executor):
    pick = script(f"{imports}\npick = lambda x, at: x[at][-1] + x[0][0]")["pick"]
    mapped = fc.federated_computation(
        lambda x, at: fc.federated_map(pick, (fc.federated_broadcast(x), at)),
        fc.FederatedType(fc.TensorType(np.int32, [None, 2]), fc.SERVER),
        fc.FederatedType(np.int32, fc.CLIENTS),
    )
    assert kinds_in(mapped) == kinds
    assert mapped([[100, 1], [0, 2], [0, 3]], [1, -1, -3]) == [102, 103, 101]
    for outside in (3, -4):
        with pytest.raises(fc.framework.ClientError):
            mapped([[100, 1], [0, 2], [0, 3]], [outside])
