"""Clients' data is what its source says, after a trace or a file."""

import random

import numpy as np
import pytest
import tensorflow as tf

from fedcontract.simulation import datasets

SOURCE = datasets.TestClientData({"a": [1.0, 2.0], "b": [1.0, 2.0]})


def listed(data, client="a"):
    return [x.tolist() for x in data.create_tf_dataset_for_client(client).as_numpy_iterator()]


def test_preprocessing_follows_the_values_that_it_reads():
    epochs, config = 1, {"scale": 1.0}
    data = SOURCE.preprocess(lambda rows: rows.map(lambda x: x * config["scale"]).repeat(epochs))
    assert listed(data) == [1, 2]
    epochs = 2
    assert listed(data) == [1, 2, 1, 2]
    config["scale"] = 3.0
    assert listed(data) == [3, 6, 3, 6]


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_preprocessing_that_draws_in_python_draws_for_each_client(draw):
    def shifted(rows):
        shift = draw()
        return rows.map(lambda x: x + shift)

    data = SOURCE.preprocess(shifted)
    assert listed(data, "a") != listed(data, "b")


@pytest.mark.parametrize("shape", [[2], [None], [None, 1]])
def test_float64_comes_back_from_a_file_as_it_was(tmp_path, shape):
    values = np.array([[1_700_000_001.25, 0.1], [0.5, np.nan], [1e-300, -np.inf]])
    values = values.reshape(3, 2, *shape[1:])
    data = datasets.TestClientData({"a": {"at": values, "first": values.reshape(3, 2)[:, 0]}})
    path = tmp_path / "clients.sqlite"
    datasets.save_to_sql_client_data(["a"], data.create_tf_dataset_for_client, path)
    specs = {"at": tf.TensorSpec(shape, tf.float64), "first": tf.TensorSpec([], tf.float64)}
    saved = datasets.load_and_parse_sql_client_data(path, specs)
    assert saved.element_type_structure == specs
    np.testing.assert_equal(
        list(saved.create_tf_dataset_for_client("a").as_numpy_iterator()),
        list(data.create_tf_dataset_for_client("a").as_numpy_iterator()),
    )
