"""Control flow, datasets, strings, gradients and side effects inside a leaf."""

import collections

import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc

Point = collections.namedtuple("Point", ["y", "x"])
INTEGERS = fc.SequenceType(np.int32)


def steps_with_ops(n):
    def step(n, steps):
        return tf.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

    return tf.while_loop(lambda n, _: n > 1, step, (n, 0))[1]


def steps_with_statements(n):
    steps = 0
    while n > 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def steps_in_a_helper(n):
    return steps_with_statements(n)


def steps_in_an_inner_function(n):
    return tf.function(steps_with_statements)(n)


def steps_over_a_dataset(n):
    steps = 0
    for _ in tf.data.Dataset.range(20):
        if n > 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
    return steps


@pytest.mark.parametrize(
    "collatz_steps",
    [
        steps_with_ops,
        steps_with_statements,
        steps_in_a_helper,
        steps_in_an_inner_function,
        steps_over_a_dataset,
    ],
)
def test_control_flow_depends_on_the_argument(collatz_steps, fused, at_clients):
    leaf = fc.tf_computation(collatz_steps, np.int32)
    assert leaf(6) == 8
    assert fused(at_clients(leaf), [1, 6, 7]) == [0, 8, 16]


def test_a_python_loop_reads_a_sequence_and_calls_a_computation(executor):
    double = fc.tf_computation(lambda x: 2 * x, np.int32)

    @fc.tf_computation(INTEGERS, np.int32)
    def total(numbers, start):
        for number in numbers:
            start += double(number)
        return start

    assert (total([1, 2, 3], 10), total([], 10)) == (22, 10)


def test_dataset_fields_bind_by_name_whatever_their_order(executor):
    element = {"z": np.float32, "a": Point(np.int64, np.str_)}
    same = fc.tf_computation(lambda data: data, fc.SequenceType(element))
    picked = fc.tf_computation(
        lambda data: data.map(lambda row: {"y": row["a"].y, "b": row["z"]}),
        fc.SequenceType(element),
    )
    data = tf.data.Dataset.from_tensor_slices(
        {"a": Point([1, 2], ["p", "q"]), "z": np.array([0.5, 1.5])}
    )
    assert same(data) == [{"z": 0.5, "a": Point(1, b"p")}, {"z": 1.5, "a": Point(2, b"q")}]
    assert picked(data) == [{"y": 1, "b": 0.5}, {"y": 2, "b": 1.5}]
    assert picked(data.take(0)) == picked([]) == []


def test_a_number_that_does_not_fit_the_declared_dtype_is_an_error(executor):
    total = fc.tf_computation(lambda data: data.reduce(0, tf.add), INTEGERS)
    assert total(tf.data.Dataset.range(4)) == 6
    with pytest.raises(fc.framework.ComputationError, match="outside the range of int32"):
        total(tf.data.Dataset.range(2**31, 2**31 + 1))


def test_datasets_can_be_repeated_shuffled_and_batched(executor):
    @fc.tf_computation(INTEGERS)
    def arranged(data):
        return data.repeat().take(5).batch(2), data.shuffle(10, seed=1)

    batches, shuffled = arranged([1, 2, 3])
    assert [list(batch) for batch in batches] == [[1, 2], [3, 1], [2]]
    assert sorted(shuffled) == [1, 2, 3]


def test_a_returned_dataset_keeps_the_table_that_it_reads(executor):
    @fc.tf_computation(fc.SequenceType(np.str_))
    def numbered(words):
        entries = tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2])
        return words.map(tf.lookup.StaticHashTable(entries, 0).lookup)

    assert numbered(["b", "?", "a"]) == [2, 0, 1]


def test_strings_keep_every_byte(executor, at_clients):
    doubled = fc.tf_computation(lambda text: (text + text, "é\0"), np.str_)
    texts = ["żółw 🐢", "end\0", ""]
    assert [tuple(pair) for pair in at_clients(doubled)(texts)] == [
        (2 * text.encode(), "é\0".encode()) for text in texts
    ]


def test_a_tensor_of_unknown_rank_takes_any_shape(executor, at_clients):
    negated = at_clients(fc.tf_computation(lambda x: -x, fc.TensorType(np.float32, None)))
    arrays = [np.ones(shape, np.float32) for shape in [(), (2,), (0, 3), (2, 1, 2)] * 4]
    for result, array in zip(negated(arrays), arrays, strict=True):
        np.testing.assert_array_equal(result, -array, strict=True)


@pytest.mark.parametrize(
    "cube",
    [
        lambda x: x**3,
        lambda x: tf.cond(x > 0, lambda: x**3, lambda: x),
        lambda x: tf.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, y * x), (0, 1.0))[1],
        lambda x: tf.function(lambda y: y**3)(x),
        lambda x: x**3 + 0 * tf.random.normal([]),
        lambda x: tf.function(lambda y: y**3 + 0 * tf.random.normal([]))(x),
    ],
    ids=["plain", "branch", "loop", "function", "random", "random function"],
)
def test_gradients_pass_through_a_nested_computation(cube):
    nested = fc.tf_computation(cube, np.float32)

    @fc.tf_computation(np.float32)
    def slopes(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            direct, called = cube(x), nested(x)
            both = direct + 100 * called
        return tape.gradient(both, x)

    assert slopes(2.0) == 1212.0


def test_a_custom_gradient_passes_through_a_nested_computation():
    @tf.custom_gradient
    def rounded(x):
        return tf.round(x), lambda upstream: upstream

    nested = fc.tf_computation(lambda x: 3 * rounded(x), np.float32)
    assert fc.tf_computation(lambda x: tf.gradients(nested(x), x)[0], np.float32)(0.2) == 3


def test_a_loaded_computation_can_be_nested_and_differentiated():
    @fc.tf_computation(np.float32)
    def noisy_cube(x):
        return tf.cond(x > 0, lambda: x**3, lambda: x), tf.random.normal([])

    loaded = fc.framework.deserialize_computation(fc.framework.serialize_computation(noisy_cube))

    @fc.tf_computation(np.float32)
    def slope_and_noise(x):
        (cube, noise), (_, other_noise) = loaded(x), loaded(x)
        return tf.gradients(cube, x)[0], noise - other_noise

    slope, difference = slope_and_noise(2.0)
    assert slope == 12 and difference != 0


def test_a_nested_assertion_runs_though_it_returns_nothing(executor):
    @fc.tf_computation(np.int32)
    def check(x):
        tf.debugging.assert_positive(x, "not positive")
        return ()

    loaded = fc.framework.deserialize_computation(fc.framework.serialize_computation(check))
    for nested in (check, loaded):
        checked = fc.tf_computation(lambda x, nested=nested: (nested(x), x)[1], np.int32)
        assert checked(1) == 1
        with pytest.raises(fc.framework.ComputationError, match="not positive"):
            checked(0)


def test_a_print_runs_once_for_each_call(executor, at_clients, capfd):
    @fc.tf_computation(np.int32)
    def noisy(x):
        tf.print("got", x)
        return 1

    nesting = fc.tf_computation(lambda x: (noisy(x), x)[1], np.int32)
    noisy(100)
    at_clients(nesting)(list(range(16)))
    printed = [line for line in capfd.readouterr().err.splitlines() if line.startswith("got")]
    assert sorted(printed) == sorted(f"got {n}" for n in [100, *range(16)])


def generated():
    return tf.data.Dataset.from_generator(list, output_signature=tf.TensorSpec([], tf.int32))


def in_a_branch(x):
    return tf.cond(x > 0, lambda: tf.numpy_function(abs, [x], tf.int32), lambda: x)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: tf.py_function(abs, [x], tf.int32), "tf.py_function"),
        (lambda x: tf.numpy_function(abs, [x], tf.int32, stateful=False), "tf.numpy_function"),
        (lambda x: generated(), "from_generator"),
        (lambda x: tf.data.Dataset.from_tensors(x).map(tf.function(in_a_branch)), "numpy_function"),
    ],
)
def test_a_call_back_into_python_is_refused_by_name(function, name):
    with pytest.raises(TypeError, match=f"{name}.*cannot be saved"):
        fc.tf_computation(function, np.int32)


def test_a_captured_generator_is_refused_by_name():
    captured = generated()
    with pytest.raises(TypeError, match=r"from_generator.*cannot be saved"):
        fc.tf_computation(lambda: captured.reduce(0, tf.add))
