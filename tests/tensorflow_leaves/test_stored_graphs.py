"""A stored graph depends on the program alone, and is checked when it is loaded."""

import runpy
import subprocess
import sys
from pathlib import Path

import attrs
import numpy as np
import pytest
import tensorflow as tf
from engine import samples
from engine.helpers import saved

import fedcontract as fc

PROGRAM = """
import pathlib, sys
import keras, numpy as np, tensorflow as tf
import fedcontract as fc

def branching(step):
    return fc.tf_computation(lambda x: tf.cond(x > 0, lambda: x + step, lambda: x), np.int32)

def everything():
    lookup = keras.layers.StringLookup(vocabulary=["a", "b", "c"])
    words = tf.data.Dataset.from_tensor_slices(["a", "b"]).map(tf.strings.lower).shuffle(2)
    scale, nested = tf.Variable(2.0), branching(1)

    @fc.tf_computation(np.int32, fc.SequenceType({"y": np.float32, "x": np.float32}))
    def leaf(n, data):
        tf.debugging.assert_positive(n)
        tf.debugging.assert_shapes([(n, ())])
        tf.print(n)
        entries = tf.lookup.KeyValueTensorInitializer(["a"], [1])
        table = tf.lookup.StaticHashTable(entries, 0)
        total = tf.Variable(tf.random.normal([]))
        tf.debugging.assert_non_negative(keras.layers.ReLU()(total[None]))
        dense = keras.layers.Dense(1, kernel_initializer="ones")
        for row in data.shuffle(4).map(lambda row: row["x"] * scale):
            total.assign_add(dense(row[None, None])[0, 0])
        with tf.GradientTape() as tape:
            loss = tf.cond(n > 1, lambda: total * total, lambda: total * scale)
        found = words.map(table.lookup).reduce(0, tf.add)
        return nested(n), tape.gradient(loss, total), lookup(tf.constant(["b"])), found

    return leaf

if __name__ == "__main__":
    given = fc.framework.deserialize_computation(pathlib.Path("given").read_bytes())
    pathlib.Path("result").write_text(str(given([["a"]], 2.0)[0]))
    sys.path.append(sys.argv[1])
    from engine import samples

    samples.save(pathlib.Path())
    for name, leaf in [("everything", everything()), ("add_one", branching(1))]:
        saved = fc.framework.serialize_computation(leaf).SerializeToString()
        pathlib.Path(name).write_bytes(saved)
"""


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    """A folder with the program, and with what another process saved from it."""
    folder = tmp_path_factory.mktemp("elsewhere")
    (folder / "program.py").write_text(PROGRAM)
    (folder / "given").write_bytes(saved(samples.tensorflow_leaves))
    command = [sys.executable, folder / "program.py", Path(__file__).parents[1]]
    subprocess.run(command, cwd=folder, check=True, timeout=300)
    return folder


def test_the_bytes_are_the_same_in_any_process_whatever_was_traced_before(elsewhere):
    everything = runpy.run_path(str(elsewhere / "program.py"))["everything"]
    assert saved(everything()) == saved(everything()) == (elsewhere / "everything").read_bytes()


def test_another_process_writes_the_same_contracts_and_runs_ours(elsewhere):
    ours = {name: saved(sample[0]) for name, sample in samples.SAMPLES.items()}
    assert (elsewhere / "result").read_text() == "2.0"
    assert {name: (elsewhere / f"{name}.pb").read_bytes() for name in ours} == ours
    assert not any(b"samples.py" in data for data in ours.values())


def test_the_bytes_name_no_file(elsewhere):
    data = (elsewhere / "everything").read_bytes()
    assert b".py" not in data and elsewhere.name.encode() not in data


def test_leaves_from_two_processes_run_in_one_fused_stage(elsewhere, fused):
    add_one = fc.framework.deserialize_computation((elsewhere / "add_one").read_bytes())
    add_ten = runpy.run_path(str(elsewhere / "program.py"))["branching"](10)
    both = fc.federated_computation(
        lambda x: fc.federated_map(add_ten, fc.federated_map(add_one, x)),
        fc.FederatedType(np.int32, fc.CLIENTS),
    )
    assert fused(both, [1, -1]) == [12, -1]


def load_with(computation, **changes):
    changed = fc.Computation(attrs.evolve(computation.body, **changes))
    return fc.framework.deserialize_computation(saved(changed))


PAIR, INTEGERS = fc.TensorType(np.int32, [2]), fc.SequenceType(np.int32)


@pytest.mark.parametrize(
    ("real", "parameter", "result"),
    [
        (np.int32, np.int32, np.float32),
        (np.int32, np.float32, np.int32),
        (np.int32, np.int32, PAIR),
        (PAIR, fc.TensorType(np.int32, [None]), PAIR),
        (np.int32, np.int32, (np.int32, np.int32)),
        ((np.int32, np.int32), (np.int32, np.int32), np.int32),
        (np.int32, (np.int32, np.int32), np.int32),
        ((np.int32, np.int32), np.int32, (np.int32, np.int32)),
        (np.int32, np.int32, INTEGERS),
        (INTEGERS, INTEGERS, fc.SequenceType(np.float32)),
        (INTEGERS, fc.SequenceType(np.float32), INTEGERS),
        (INTEGERS, INTEGERS, fc.SequenceType(PAIR)),
    ],
    ids=str,
)
def test_a_graph_whose_types_are_not_the_declared_ones_is_refused(real, parameter, result):
    same = fc.tf_computation(lambda x: x, real)
    load_with(same)
    with pytest.raises(fc.framework.FormatError):
        load_with(same, type_signature=fc.FunctionType(parameter, result))


@pytest.mark.parametrize("payload", [b"", b"not a graph"])
def test_a_payload_that_is_no_graph_is_refused(payload):
    with pytest.raises(fc.framework.FormatError):
        load_with(fc.tf_computation(lambda x: tf.abs(x), np.int32), payload=payload)
