"""Variables, tables and captured values start afresh on each call."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc


def made_inside():
    def leaf(x):
        total = tf.Variable(1.0)
        total.assign_add(x)
        return total

    return leaf


def made_from_the_argument():
    def leaf(x):
        total = tf.Variable(x)
        for _ in tf.range(2):
            total.assign_add(0.5)
        return total

    return leaf


def made_by_an_inner_function():
    def leaf(x):
        totals = []

        @tf.function
        def add(y):
            if not totals:
                totals.append(tf.Variable(1.0))
            return totals[0].assign_add(y / 2)

        add(x)
        return add(x)

    return leaf


def used_by_an_inner_function():
    def leaf(x):
        total = tf.Variable(lambda: tf.ones([]))
        tf.function(lambda y: total.assign_add(y))(x)
        return total.read_value()

    return leaf


def used_by_a_dataset():
    def leaf(x):
        total = tf.Variable(x)

        def count(turns, _):
            total.assign_add(0.5)
            return turns + 1

        tf.data.Dataset.range(2).reduce(0, count)
        return total

    return leaf


def captured_variable():
    total = tf.Variable(1.0)
    return lambda x: total.assign_add(x)


def variable_captured_by_an_inner_function():
    total = tf.Variable(1.0)
    add = tf.function(lambda x: total.assign_add(x))
    return lambda x: add(x)


def variable_captured_by_a_dataset():
    one = tf.Variable(1.0)
    ones = tf.data.Dataset.range(1).map(lambda _: one + 0)
    return lambda x: ones.reduce(x, tf.add)


def captured_tensors():
    small, large = tf.constant(0.5), tf.fill([512], 1 / 1024)
    return lambda x: x + small + tf.reduce_sum(large)


def captured_dataset():
    halves = tf.data.Dataset.from_tensor_slices([0.25, 0.25]).map(lambda x: 2 * x)
    return lambda x: halves.reduce(x, tf.add)


def captured_dataset_with_a_cache_and_a_table():
    words = tf.data.Dataset.from_tensor_slices(["zero", "one"]).cache().shuffle(2)
    numbers = words.map(static_table().lookup)
    return lambda x: numbers.reduce(x, tf.add)


def dense():
    layer = keras.layers.Dense(1, kernel_initializer="ones", bias_initializer="ones")
    return keras.Sequential([keras.Input([1]), layer])


def keras_model_made_inside():
    return lambda x: dense()(tf.reshape(x, [1, 1]))[0, 0]


def keras_layer_made_inside():
    return lambda x: keras.layers.Dense(1, kernel_initializer="ones")(x[None, None])[0, 0] + 1


def keras_model_trained_inside():
    def leaf(x):
        model = dense()
        with tf.GradientTape() as tape:
            loss = -model(tf.reshape(x, [1, 1]))
        gradients = tape.gradient(loss, model.trainable_variables)
        keras.optimizers.SGD(1.0).apply(gradients, model.trainable_variables)
        return model.trainable_variables[0][0, 0]

    return leaf


def keras_metric_made_inside():
    def leaf(x):
        metric = keras.metrics.Sum()
        metric.update_state(x)
        metric.update_state(1.0)
        return metric.result()

    return leaf


def captured_keras_model():
    model = dense()
    return lambda x: model(tf.reshape(x, [1, 1]))[0, 0]


def static_table():
    entries = tf.lookup.KeyValueTensorInitializer(["zero", "one"], [0.0, 1.0])
    return tf.lookup.StaticHashTable(entries, -5.0)


def table_made_inside():
    return lambda x: x + static_table().lookup(tf.constant("one"))


def table_made_from_the_argument():
    def leaf(x):
        entries = tf.lookup.KeyValueTensorInitializer(["x"], x[None])
        return tf.lookup.StaticHashTable(entries, -5.0).lookup(tf.constant("x")) + 1

    return leaf


def table_used_by_a_dataset():
    def leaf(x):
        return tf.data.Dataset.from_tensors("one").map(static_table().lookup).reduce(x, tf.add)

    return leaf


def captured_table():
    table = static_table()
    return lambda x: x + table.lookup(tf.constant("one"))


def add_to(table, x):
    key = tf.constant("total")
    table.insert(key, table.lookup(key) + x)
    return table.lookup(key)


def mutable_table_made_inside():
    return lambda x: add_to(tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 1.0), x)


def captured_mutable_table():
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 1.0)
    return lambda x: add_to(table, x)


def captured_table_of_strings():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["one"], ["1"]), "0")
    return lambda x: x + tf.strings.to_number(table.lookup(tf.constant("one")))


def captured_table_of_vectors():
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, [0.0, 0.0])
    table.insert(["halves"], [[0.5, 0.5]])
    return lambda x: x + tf.reduce_sum(table.lookup(tf.constant("halves")))


def vocabulary():
    entries = tf.lookup.KeyValueTensorInitializer(["zero"], tf.constant([0], tf.int64))
    return tf.lookup.StaticVocabularyTable(entries, num_oov_buckets=1)


def vocabulary_made_inside():
    return lambda x: x + tf.cast(vocabulary().lookup(tf.constant("unknown")), tf.float32)


def captured_vocabulary():
    table = vocabulary()
    return lambda x: x + tf.cast(table.lookup(tf.constant("unknown")), tf.float32)


def adapted_string_lookup():
    lookup = keras.layers.StringLookup()
    lookup.adapt(["often", "often", "seldom"])
    return lambda x: x + tf.cast(lookup(tf.constant(["often"]))[0], tf.float32)


def string_lookup_made_inside():
    def leaf(x):
        lookup = keras.layers.StringLookup(vocabulary=["often", "seldom"])
        return x + tf.cast(lookup(tf.constant(["often"]))[0], tf.float32)

    return leaf


def adapted_text_vectorization():
    vectorize = keras.layers.TextVectorization()
    vectorize.adapt(["some known words"])
    return lambda x: x + tf.cast(vectorize(tf.constant(["Strange!"]))[0, 0], tf.float32)


WAYS_TO_ADD_ONE = [
    made_inside,
    made_from_the_argument,
    made_by_an_inner_function,
    used_by_an_inner_function,
    used_by_a_dataset,
    captured_variable,
    variable_captured_by_an_inner_function,
    variable_captured_by_a_dataset,
    captured_tensors,
    captured_dataset,
    captured_dataset_with_a_cache_and_a_table,
    keras_model_made_inside,
    keras_layer_made_inside,
    keras_model_trained_inside,
    keras_metric_made_inside,
    captured_keras_model,
    table_made_inside,
    table_made_from_the_argument,
    table_used_by_a_dataset,
    captured_table,
    mutable_table_made_inside,
    captured_mutable_table,
    captured_table_of_strings,
    captured_table_of_vectors,
    vocabulary_made_inside,
    captured_vocabulary,
    adapted_string_lookup,
    string_lookup_made_inside,
    adapted_text_vectorization,
]


@pytest.mark.parametrize("make", WAYS_TO_ADD_ONE)
def test_no_state_passes_between_calls_threads_or_fused_clients(make, fused, at_clients):
    add_one, numbers = fc.tf_computation(make(), np.float32), [float(n) for n in range(32)]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(add_one, numbers)) == [n + 1 for n in numbers]
    assert fused(at_clients(add_one), numbers) == [n + 1 for n in numbers]


def test_a_captured_variable_is_copied_at_definition(executor):
    total = tf.Variable(1.0)
    add = fc.tf_computation(lambda x: total.assign_add(x), np.float32)
    total.assign(100.0)
    assert (add(2.0), total.numpy()) == (3.0, 100.0)


def test_each_call_of_a_nested_computation_has_its_own_variable(executor):
    add_one = fc.tf_computation(made_inside(), np.float32)
    assert fc.tf_computation(lambda x: add_one(add_one(x)), np.float32)(5.0) == 7.0


def test_a_computation_may_be_defined_inside_another(executor):
    def outer(x):
        add_one = fc.tf_computation(made_inside(), np.float32)
        return add_one(add_one(x))

    assert fc.tf_computation(outer, np.float32)(5.0) == 7.0
    with pytest.raises(TypeError, match="Pass that tensor as an argument"):
        fc.tf_computation(lambda x: fc.tf_computation(lambda: x + 1)(), np.float32)


def test_a_captured_iterator_is_refused():
    iterator = iter(tf.data.Dataset.range(3))
    with pytest.raises(TypeError, match="Create the resource inside the function"):
        fc.tf_computation(lambda: next(iterator))


def test_a_captured_dense_table_is_refused():
    table = tf.lookup.experimental.DenseHashTable(tf.string, tf.float32, 0.0, "", "gone")
    with pytest.raises(TypeError, match="DenseHashTable"):
        fc.tf_computation(lambda key: table.lookup(key), np.str_)
