"""Federated averaging on EMNIST, written as tutorials for TFF teach it."""

import collections
from pathlib import Path

import keras
import pytest
import tensorflow as tf

import fedcontract as tff

CLIENT_IDS = tff.FederatedType(tf.string, tff.CLIENTS)


def pairs(dataset):
    return dataset.map(lambda e: (tf.reshape(e["pixels"], [-1]), e["label"])).batch(20)


def ordered_dicts(dataset):
    def flatten(batch):
        return collections.OrderedDict(x=tf.reshape(batch["pixels"], [-1, 784]), y=batch["label"])

    return dataset.repeat(2).shuffle(100, seed=1).batch(3).map(flatten).prefetch(10)


def labels_in_a_column(dataset):
    def flatten(batch):
        return tf.reshape(batch["pixels"], [-1, 784]), tf.reshape(batch["label"], [-1, 1])

    return dataset.shuffle(100).batch(20).map(flatten, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)


def model_fn():
    return keras.Sequential(
        [
            keras.Input((784,)),
            keras.layers.Dense(10, activation="softmax", kernel_initializer="zeros"),
        ]
    )


def build_process(model_fn=model_fn):
    return tff.learning.build_federated_averaging_process(
        model_fn,
        client_optimizer_fn=lambda: keras.optimizers.SGD(learning_rate=0.002),
        server_optimizer_fn=lambda: keras.optimizers.SGD(learning_rate=1.0),
        client_epochs_per_round=5,
    )


@pytest.fixture(scope="module")
def emnist():
    train, _ = tff.simulation.datasets.emnist.load_data(cache_dir=Path(__file__).parent / "sqlite")
    return train


def losses_of(process, next_fn, data):
    state, losses = process.initialize(), []
    for _ in range(5):
        state, metrics = next_fn(state, data)
        losses.append(metrics["loss"])
    return losses


@pytest.mark.parametrize(
    ("preprocess", "is_bare"), [(pairs, True), (ordered_dicts, True), (labels_in_a_column, False)]
)
def test_the_loss_falls_on_datasets_that_a_computation_made(emnist, preprocess, is_bare):
    def wrapped_model_fn():
        return tff.learning.from_keras_model(
            model_fn(),
            input_spec=emnist.preprocess(preprocess).element_type_structure,
            loss=keras.losses.SparseCategoricalCrossentropy(),
        )

    @tff.tf_computation(tf.string)
    def dataset_for(client_id):
        return preprocess(emnist.create_tf_dataset_for_client(client_id))

    @tff.federated_computation(CLIENT_IDS)
    def datasets_for(client_ids):
        return tff.federated_map(dataset_for, client_ids)

    process = build_process(model_fn if is_bare else wrapped_model_fn)
    losses = losses_of(process, process.next, datasets_for(emnist.client_ids))
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] - 0.01


def test_a_round_may_take_ids_and_call_next_itself(emnist):
    data, process = emnist.preprocess(pairs), build_process()

    @tff.federated_computation(process.initialize.type_signature.result, CLIENT_IDS)
    def run_round(state, client_ids):
        return process.next(state, tff.federated_map(data.dataset_computation, client_ids))

    datasets = [data.create_tf_dataset_for_client(client) for client in data.client_ids]
    losses = losses_of(process, run_round, data.client_ids)
    assert losses == pytest.approx(losses_of(process, process.next, datasets), rel=1e-5)
    assert losses[-1] < losses[0] - 0.01
