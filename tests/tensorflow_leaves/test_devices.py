"""A run says where TensorFlow puts its clients' graphs."""

import numpy as np
import pytest
import tensorflow as tf
from learning_support import linear_model

import fedcontract as fc


@pytest.mark.parametrize(("gpus", "name"), [([], "CPU"), (["first", "second"], "GPU:0 (first)")])
def test_a_run_reports_the_first_visible_gpu(gpus, name, monkeypatch):
    process = fc.learning.algorithms.build_fed_sgd(linear_model)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: gpus)
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda x: {"device_name": x})
    assert fc.simulation.train(process, {"a": []}, rounds=0, progress=False).device == name


def test_a_stored_graph_leaves_the_choice_of_device_to_tensorflow():
    leaf = fc.tf_computation(lambda x: tf.matmul(x, x), fc.TensorType(np.float32, [2, 2]))
    assert {node.device for node in tf.compat.v1.GraphDef.FromString(leaf.body.payload).node} == {
        ""
    }
