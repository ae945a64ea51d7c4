"""If a library renames a private name that the source uses, that is an error and not a silence."""

import importlib
import pathlib
import runpy
import shutil
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import fedcontract as fc
from fedcontract.ir import forks
from fedcontract.tensorflow import devices
from fedcontract.tensorflow.fused import threads
from fedcontract.tensorflow.stored import captures, graphs, onednn

DATA, FUNCTIONS = "tensorflow.python.data.ops", "tensorflow.python.eager.polymorphic_function"


@pytest.mark.parametrize(
    ("user", "library", "name"),
    [
        ("tensorflow.data.pipelines", f"{DATA}.batch_op", "_BatchDataset"),
        ("tensorflow.data.pipelines", f"{DATA}.repeat_op", "_RepeatDataset"),
        ("tensorflow.stored.graphs", f"{FUNCTIONS}.attributes", "XLA_COMPILE"),
        (
            "tensorflow.stored.generators",
            "keras.src.random.seed_generator",
            "global_seed_generator",
        ),
        ("learning.models.keras.naming", "keras.src.saving.saving_lib", "_save_state"),
        ("executors.ray.connection", "ray._raylet", "AuthenticationTokenLoader"),
    ],
)
def test_a_module_does_not_load_without_a_name(user, library, name, monkeypatch):
    file = importlib.import_module(f"fedcontract.{user}").__file__
    monkeypatch.delattr(importlib.import_module(library), name)
    with pytest.raises((ImportError, AttributeError), match=name):
        runpy.run_path(file)


def test_a_variable_is_not_taken_for_another_resource():
    with pytest.raises(AttributeError, match="_handle_data"):
        captures.variable_value(object())


def test_a_generator_is_not_taken_for_another_variable():
    generator = tf.random.Generator.from_seed(1)
    draw = tf.function(lambda: generator.normal([])).get_concrete_function()
    del generator.state.handle._name
    with pytest.raises(AttributeError, match="_name"):
        fc.tf_computation(lambda: draw())


def test_settings_are_not_stored_where_tensorflow_does_not_look(monkeypatch):
    monkeypatch.delattr(context.context(), "_config")
    with pytest.raises(AttributeError, match="_config"):
        devices.share_cores.__wrapped__()


def test_a_missing_kernel_of_onednn_is_named(monkeypatch, caplog):
    is_registered = onednn._are_registered()
    assert not caplog.messages
    if not is_registered:
        pytest.skip("This build has no oneDNN.")
    monkeypatch.setitem(onednn._KERNELS, "MatMul", "_MklRenamed")
    assert not onednn._are_registered() and "_MklRenamed" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere the names may not be exported.")
def test_a_session_can_still_be_kept_from_the_threads_of_the_process():
    assert threads._library() is not None


@pytest.mark.skipif(sys.platform != "linux", reason="The test's library is one of Linux.")
def test_a_spare_copy_of_tensorflows_library_is_not_loaded(monkeypatch, tmp_path):
    # Any library that has not been loaded can stand for it.
    spare = shutil.copy(np.random.mtrand.__file__, tmp_path / "libtensorflow_framework.2")
    monkeypatch.setattr(tf.sysconfig, "get_lib", lambda: str(tmp_path))
    assert threads._library.__wrapped__() is None
    assert str(spare) not in pathlib.Path("/proc/self/maps").read_text()


def test_tensorflow_still_marks_graphs_with_the_attributes_that_are_kept():
    @tf.function(jit_compile=True)
    def compiled(x):
        return x + 1

    def marked(x):
        rows = tf.data.Dataset.range(2).map(lambda row: row + 1).batch(2).get_single_element()
        return tf.cond(x > 0, lambda: compiled(x), lambda: x), rows

    graph = graphs.GraphDef.FromString(fc.tf_computation(marked, np.int32).body.payload)
    owners = *graphs.all_nodes(graph), *graph.library.function
    found = {key for owner in owners for key in owner.attr}
    assert {"_XlaMustCompile", "_lower_using_switch_merge", "_tf_data_function"} <= found


def test_a_runtime_that_cannot_be_asked_is_refused_after_a_fork(monkeypatch):
    monkeypatch.setattr(forks, "_inherited", set())
    monkeypatch.setattr(forks, "_renewals", {})
    monkeypatch.delattr(context, "context_safe")
    with pytest.raises(AttributeError, match="context_safe"):
        forks._in_child()
    with pytest.raises(RuntimeError, match="spawn"):
        fc.tf_computation(lambda: 1)
