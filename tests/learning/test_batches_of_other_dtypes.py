"""Batches are cast to the dtypes of a model, as in `fit`, and lose nothing but rounding."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from learning_support import assert_close, linear_keras_model
from ml_dtypes import bfloat16

import fedcontract as fc

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 3), np.uint8)
FLAGS = PIXELS[:, :1] > 100
FORMS = {
    "batches": lambda arrays: fc.simulation.batches(arrays, 4),
    "list": lambda arrays: list(fc.simulation.batches(arrays, 4)),
    "dataset": lambda arrays: tf.data.Dataset.from_tensor_slices(arrays).batch(4),
    # One that is not the same at each pass is read inside the graph.
    "stream": lambda arrays: FORMS["dataset"](arrays).shuffle(1),
}


def build():
    model = linear_keras_model()
    model.compile(keras.optimizers.SGD(1e-5), "mse")
    return model


def last_number(dtype):
    def on_client(batches):
        return fc.sequence_reduce(batches, dtype(0), lambda _, batch: tf_last(batch))

    tf_last = fc.tf_computation(lambda batch: batch[-1], fc.TensorType(dtype, [None]))
    data = fc.FederatedType(fc.SequenceType(fc.TensorType(dtype, [None])), fc.CLIENTS)
    return fc.federated_computation(lambda clients: fc.federated_map(on_client, clients), data)


def test_integer_features_and_boolean_labels_give_the_weights_of_fit(executor):
    process = fc.learning.algorithms.build_weighted_fed_avg(build, keras.optimizers.SGD(1e-5))
    plain = build()
    plain.fit(PIXELS, FLAGS, 4, shuffle=False, verbose=0)
    for form in FORMS.values():
        clients = [form((PIXELS.astype(dtype), FLAGS)) for dtype in (np.uint8, np.int64, float)]
        state = process.next(process.initialize(), clients).state
        assert_close(process.get_model_weights(state).trainable, plain.get_weights())


def test_train_casts_the_data_of_training_and_of_evaluation():
    process = fc.learning.algorithms.build_weighted_fed_avg(build, keras.optimizers.SGD(1e-5))
    evaluation = fc.learning.algorithms.build_fed_eval(build)

    def metrics(*arrays):
        data = fc.simulation.datasets.partition(arrays, 2)
        options = {"evaluation": evaluation, "evaluation_data": data, "progress": False}
        return fc.simulation.train(process, data, rounds=1, batch_size=4, **options)[0].metrics

    cast, wanted = metrics(PIXELS, FLAGS), metrics(np.float32(PIXELS), np.float32(FLAGS))
    assert cast["eval/loss"] == wanted["eval/loss"]


@pytest.mark.parametrize(
    ("declared", "given", "kept", "lost"),
    [
        (np.float32, np.int64, -(2**40), []),
        (np.float64, np.uint64, 2**63, []),
        (np.float16, np.int32, 2048, [70_000, -(2**31)]),
        (np.int32, np.float32, -3, [0.5, np.nan, np.inf, 2.0**31]),
        (np.uint8, np.float16, 255, [-1, 256]),
        (bfloat16, np.int32, 2**20, []),
        (np.uint8, bfloat16, 255, [-1, 256, 0.5, np.nan]),
        (np.bool_, np.int8, 1, [2, -1]),
        (np.int32, np.bool_, 1, []),
    ],
)
def test_a_number_is_kept_exactly_or_refused(declared, given, kept, lost):
    last = last_number(declared)
    for form in FORMS.values():
        assert last([form(np.array([0, kept], given))]) == [kept]
        for number in lost:
            with pytest.raises((TypeError, RuntimeError), match=f"{declared.__name__} cannot hold"):
                last([form(np.array([0, number], given))])


def test_a_large_integer_is_rounded_to_a_float_as_in_fit():
    last = last_number(np.float32)
    for form in FORMS.values():
        assert last([form(np.array([0, 2**24 + 1]))]) == [2**24]


def test_what_is_no_batch_keeps_its_kind():
    vector = fc.tf_computation(lambda x: x, fc.TensorType(np.float32, [None]))
    scalars = fc.federated_computation(lambda x: fc.sequence_sum(x), fc.SequenceType(np.float32))
    for call, value in (vector, np.arange(3)), (scalars, tf.data.Dataset.range(3)):
        with pytest.raises(TypeError, match="Expected type float32"):
            call(value)
