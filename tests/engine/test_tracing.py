"""What is accepted beyond TensorFlow Federated's rules, and its older spellings."""

import copy
import logging

import numpy as np
import pytest
import tensorflow as tf
from engine.helpers import F32, I32, assert_same, clients, server

import fedcontract as fc

pytestmark = pytest.mark.usefixtures("executor")

FLOATS = fc.SequenceType(tf.float32)


def plus(a, b):
    return a + b


@pytest.mark.parametrize("dtype", [F32, np.float64, I32, np.int64])
@pytest.mark.parametrize("zero", [0, 0.0])
def test_a_total_divides_by_a_length(dtype, zero):
    @fc.federated_computation(fc.SequenceType(dtype))
    def mean(data):
        return fc.sequence_reduce(data, zero, plus) / fc.sequence_length(data)

    assert mean([1, 2, 6]) == mean(tf.data.Dataset.from_tensor_slices(dtype([2, 4]))) == 3
    assert np.isnan(mean([]))


def test_a_struct_of_numbers_starts_a_fold_in_the_dtypes_that_it_needs():
    @fc.federated_computation(fc.SequenceType(np.float64))
    def tally(data):
        return fc.sequence_reduce(data, (0, 0), lambda so_far, x: (so_far[0] + x, so_far[1] + 1))

    assert_same(tally([0.5, 2.0]), (np.float64(2.5), I32(2)))


def test_a_fold_starts_from_an_array_or_a_tensor():
    @fc.federated_computation(clients(fc.SequenceType((F32, [2]))))
    def totals(data):
        return fc.sequence_reduce(data, np.zeros(2), plus), fc.sequence_reduce(
            data, tf.ones(2), plus
        )

    assert_same(totals([[[1, 2], [3, 4]]]), ([F32([4, 6])], [F32([5, 7])]))


def test_a_structs_fields_can_be_listed():
    def names(x):
        assert dir(x) == [name for name, _ in fc.structure.to_elements(x.type_signature)]
        with pytest.raises(IndexError, match="has no field 2"):
            x[2]
        return dir(x)

    assert fc.federated_computation(names, {"a": F32, "b": F32})((1, 2)) == [b"a", b"b"]


def test_a_fold_may_grow_its_start():
    @fc.federated_computation(fc.SequenceType((I32, [None])))
    def joined(data):
        return fc.sequence_reduce(data, I32([]), lambda a, b: tf.concat([a, b], 0))

    assert_same(joined([[1], [2, 3]]), I32([1, 2, 3]))


def test_a_scalar_zero_starts_a_fold_of_tensorflow_ops():
    @fc.federated_computation(fc.SequenceType({"x": (np.float64, [None])}))
    def total(data):
        return fc.sequence_reduce(data, 0.0, lambda a, batch: a + tf.reduce_sum(batch["x"]))

    assert_same(total([{"x": [1.0, 2.0]}, {"x": [4.0]}]), np.float64(7))


@pytest.mark.parametrize(
    ("function", "member", "given", "expected"),
    [
        (lambda x: x * 2 + 1, F32, 1.5, 4.0),
        (lambda x: tf.reduce_sum(x), (F32, [None]), [1.0, 2.0], 3.0),
        (tf.reduce_mean, (F32, [None]), [1.0, 2.0], 1.5),
        (tf.nn.relu, F32, -1.0, 0.0),
        (lambda x: sum(x.values()), {"a": F32, "b": F32}, {"a": 1, "b": 2}, 3.0),
        (lambda x: x[1], (F32, [2]), [1.0, 2.0], 2.0),
        (lambda x: tf.cast(3, x.dtype), F32, 0.0, 3.0),
        (lambda x: x + tf.constant(1.0), F32, 1.0, 2.0),
        (lambda x: tf.constant(7.0), F32, 1.0, 7.0),
        (lambda data: data.reduce(0.0, plus), FLOATS, [1.0, 2.0], 3.0),
        (lambda data: fc.sequence_sum(data), FLOATS, [1.0, 2.0], 3.0),
        (lambda a, b: a - b, {"b": F32, "a": F32}, {"a": 5, "b": 1}, 4.0),
    ],
)
def test_a_bare_function_is_an_intrinsics_argument(function, member, given, expected):
    mapped = fc.federated_computation(lambda x: fc.federated_map(function, x), clients(member))
    assert_same(mapped([given]), [F32(expected)])


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: fc.federated_map(lambda y: y + tf.random.normal([]), x),
        lambda x: fc.federated_map(lambda y: tf.random.normal([]) + y, x),
        lambda x: fc.federated_map(lambda y: fc.tf_computation(plus)(y, tf.random.normal([])), x),
        lambda x: fc.federated_eval(lambda: tf.random.normal([]), fc.CLIENTS),
    ],
)
def test_a_random_op_in_a_bare_function_draws_for_each_client_and_call(draw, executor):
    noise = fc.federated_computation(draw, clients(F32))
    with fc.framework.use_context(fc.framework.ExecutionContext(executor, seed=0)):
        assert len({*noise([0.0] * 3), *noise([0.0] * 3)}) == 6


def test_closures_reach_through_maps_and_folds():
    add = fc.tf_computation(tf.add, F32, F32)

    @fc.federated_computation(clients(FLOATS), F32, {"bias": F32, "at": server(F32)})
    def scaled(data, factor, extra):
        def local(own):
            shifted = fc.sequence_map(lambda x: add(x, extra.bias), own)
            return fc.sequence_reduce(shifted, factor, lambda a, x: a + x * factor)

        return fc.federated_map(local, data)

    assert scaled([[1.0, 2.0], []], 10.0, {"at": 0.0, "bias": 0.5}) == [50.0, 10.0]


def test_arithmetic_reaches_every_field_of_a_struct_by_name():
    step = fc.federated_computation(
        lambda w, g: w - 0.5 * g, {"a": F32, "b": (F32, [2])}, {"b": (F32, [2]), "a": F32}
    )
    result = step({"a": 1, "b": [1, 2]}, {"a": 2, "b": [4, 0]})
    assert_same(result, {"a": F32(0), "b": F32([-1, 2])})


def test_dicts_bind_by_key():
    subtract = fc.tf_computation(lambda x: x["a"] - x["b"], {"a": I32, "b": I32})

    @fc.federated_computation(clients(I32), clients(I32))
    def mapped(a, b):
        return fc.federated_map(subtract, {"b": b, "a": a}), subtract({"b": 1, "a": 3})

    assert subtract({"b": 1, "a": 3}) == 2
    assert mapped(b=[1], a=[5]) == ([4], 2)


def test_the_bounds_of_a_secure_sum_bind_by_key():
    total = fc.federated_computation(
        lambda x: fc.federated_secure_sum(x, {"large": 100, "small": 1}),
        clients({"small": I32, "large": I32}),
    )
    assert total([(1, 100), (0, 5)]) == {"small": 1, "large": 105}
    with pytest.raises(fc.framework.ClientError, match="above the sum's bound"):
        total([(2, 0)])


@pytest.mark.parametrize(
    ("dtype", "given"), [(F32, 3), (F32, np.float64(3)), (I32, np.int64(3)), (np.uint8, 3)]
)
def test_a_number_converts_if_only_rounding_is_lost(dtype, given):
    assert_same(fc.federated_computation(lambda x: x, dtype)(given), dtype(3))


@pytest.mark.parametrize(
    ("dtype", "given"),
    [(I32, 1.5), (I32, 2**31), (I32, 10**30), (np.uint8, -1), (F32, 1e39), (F32, "1"), (bool, 1)],
)
def test_a_number_that_would_change_is_refused(dtype, given):
    with pytest.raises(TypeError, match=r"^Expected type"):
        fc.federated_computation(lambda x: x, dtype)(given)


def test_text_comes_back_as_bytes():
    echo = fc.federated_computation(fc.federated_collect, clients(tf.string))
    assert echo(["é", b"\xff\x00"]) == ["é".encode(), b"\xff\x00"]
    assert fc.federated_computation(lambda: "Hello, World!")() == b"Hello, World!"


def test_older_intrinsics_work():
    append = fc.tf_computation(lambda a, b: a * 10 + b, tf.int32, tf.int32)

    @fc.federated_computation(clients(tf.int32))
    def digits(x):
        return fc.federated_apply(lambda n: -n, fc.federated_reduce(x, 0, append))

    assert digits([1, 2, 3]) == -123


def test_a_computation_takes_a_computation():
    twice = fc.federated_computation(lambda f, x: f(f(x)), fc.FunctionType(I32, I32), I32)
    assert twice(fc.tf_computation(lambda x: x * 3, I32), 2) == 18


def test_a_copy_keeps_containers_that_cannot_be_pickled():
    class Pair(tuple):
        pass

    pair = fc.federated_computation(lambda x: Pair((x, x)), I32)
    assert type(copy.deepcopy(pair)(1)) is Pair


def test_each_stage_can_be_seen(caplog):
    def variance(x):
        mean = fc.federated_broadcast(fc.federated_mean(x))
        return fc.federated_mean(fc.federated_map(lambda x, m: (x - m) ** 2, (x, mean)))

    with caplog.at_level(logging.DEBUG, "fedcontract"):
        parsed = fc.framework.parse(variance, clients(F32))
        compiled = fc.framework.compile(parsed)
    assert str(parsed).splitlines()[:3] == [
        "federated variance: ({float32}@CLIENTS -> float32@SERVER)",
        "  v0: {float32}@CLIENTS = parameter",
        "  v1: float32@SERVER = federated_mean(v0)",
    ]
    assert str(compiled).count("client stage") == 2 and "sum over clients" in str(compiled)
    passes = {message.partition(":")[0] for message in caplog.messages}
    assert passes == {"parse", "inline and lower", "drop dead code", "cut into stages"}
    assert compiled([1, 3]) == fc.framework.deserialize_computation(compiled.proto)([1, 3]) == 1


def test_a_traced_number_times_an_update_is_an_update():
    def scaled(factor, x):
        return (factor * fc.learning.blocks.Update(gradient=[x])).change[0]

    assert fc.federated_computation(scaled, np.int32, np.float32)(2, 1.5) == -3
