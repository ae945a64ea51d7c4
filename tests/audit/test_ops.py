"""Ops are found however deep they are, and before any graph is loaded."""

import numpy as np
import pytest
import tensorflow as tf
from engine import samples
from engine.helpers import F32, I32, clients, edited, saved

import fedcontract as fc
from fedcontract.audit import Policy, PolicyError, admit
from fedcontract.tensorflow.leaf import TensorFlowLeaf
from fedcontract.tensorflow.stored.ops import REACH


def size_of_file(_=None):
    return tf.strings.length(tf.io.read_file("no such file"))


HIDING_PLACES = {
    "branch": lambda x: tf.cond(x > 0, size_of_file, lambda: x),
    "case": lambda x: tf.switch_case(x, [lambda: x, size_of_file]),
    "loop": lambda x: tf.while_loop(lambda n: n < 3, lambda n: [n + size_of_file()], [x])[0],
    "function": lambda x: tf.function(lambda: tf.function(size_of_file)())() + x,
    "dataset": lambda x: (
        tf.data.Dataset.range(2)
        .flat_map(lambda _: tf.data.Dataset.range(1).map(size_of_file))
        .reduce(x, tf.add)
    ),
}


def contract(local, member=I32):
    leaf = fc.tf_computation(lambda x: local(x), member)
    return fc.federated_computation(
        lambda x: fc.federated_sum(fc.federated_map(leaf, x)), clients(member)
    )


def with_graph(computation, edit):
    """The computation's file after `edit(graph)` on its first leaf."""

    def rewrite(module):
        leaf = next(function.leaf for function in module.functions if function.HasField("leaf"))
        graph = tf.compat.v1.GraphDef.FromString(leaf.payload)
        edit(graph)
        leaf.payload = graph.SerializeToString()

    return edited(computation, rewrite)


def node_of(graph, op):
    inner = [node for function in graph.library.function for node in function.node_def]
    return next(node for node in [*graph.node, *inner] if node.op == op)


@pytest.fixture
def loaded(monkeypatch):
    """The names of the leaves whose graphs have been given to TensorFlow."""
    names, load = [], TensorFlowLeaf.function
    monkeypatch.setattr(TensorFlowLeaf, "function", lambda x: names.append(x.name) or load(x))
    return names


@pytest.mark.parametrize("where", HIDING_PLACES)
def test_reading_a_file_is_reported_and_refused_with_no_graph_loaded(where, loaded):
    data = saved(contract(HIDING_PLACES[where]))
    loaded.clear()
    assert [(op.name, op.reach) for op in fc.audit.report(data).ops] == [("ReadFile", "files")]
    with pytest.raises(PolicyError, match=r"extra_ops, at stage 1, .*ReadFile can reach the files"):
        admit(Policy(), data)
    assert not loaded
    admit(Policy(extra_ops=["ReadFile"]), data)
    assert loaded


@pytest.fixture(scope="module")
def branches():
    return contract(lambda x: tf.cond(x > 0, lambda: x * 2, lambda: x) + tf.Variable(1))


def rename_op(graph):
    node_of(graph, "Mul").op = "OpOfALaterRelease"


def name_a_function_as_an_op(graph):
    graph.library.function.add().signature.name = node_of(graph, "Mul").op = "ReadFile"


def add_unused_function(graph):
    function = graph.library.function.add()
    function.signature.name = "f9"
    function.node_def.add(name="n99", op="WriteFile")


def hide_in_an_attribute(graph):
    node_of(graph, "Mul").attr["_x"].list.func.add(name="f0").attr["g"].func.name = "ReadFile"


def share_a_variable(graph):
    node_of(graph, "VarHandleOp").attr["shared_name"].s = b"weights"


def forge_a_handle(graph):
    node_of(graph, "Const").attr["value"].tensor.dtype = tf.resource.as_datatype_enum


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (rename_op, "OpOfALaterRelease is not known to be pure"),
        (name_a_function_as_an_op, "ReadFile"),
        (add_unused_function, "WriteFile"),
        (hide_in_an_attribute, "ReadFile"),
        (share_a_variable, "VarHandleOp:shared can reach the process"),
        (forge_a_handle, "Const:resource"),
    ],
)
def test_an_edited_graph_hides_nothing(branches, edit, reason):
    with pytest.raises(PolicyError, match=f"extra_ops, at stage 1, .*{reason}"):
        admit(Policy(), with_graph(branches, edit))


def test_a_leaf_that_only_the_server_runs_is_checked_too():
    leaf = fc.tf_computation(HIDING_PLACES["branch"], I32)
    computation = fc.federated_computation(
        lambda x: fc.federated_map(leaf, fc.federated_sum(x)), clients(I32)
    )
    with pytest.raises(PolicyError, match="which no client runs: The op ReadFile"):
        admit(Policy(), saved(computation))


def test_variables_tables_and_datasets_are_pure():
    assert admit(Policy(allow_as_is=True), saved(samples.tensorflow_leaves))([["b"]], 2.0) == [20]


def test_every_listed_op_exists():
    assert [name for name in REACH if not hasattr(tf.raw_ops, name)] == []


def retype(old, new):
    def edit(module):
        (tensor,) = (x.tensor for x in module.types if x.tensor.dtype == old)
        tensor.dtype, tensor.dimensions[:] = new

    return edit


@pytest.mark.parametrize(
    "edit", [retype("float32", ("float32", [1])), retype("float32", ("float16", [250]))]
)
def test_a_false_type_is_refused_under_any_policy(edit):
    honest = contract(lambda x: tf.fill([250], tf.cast(x, F32)))
    assert fc.audit.report(edited(honest, edit)).uploads[0].bytes < 1000
    with pytest.raises(PolicyError, match=r"format, at the file: .*Expected type"):
        admit(Policy.open(), edited(honest, edit))


def test_a_program_cannot_pass_client_values_off_as_the_server_s():
    def lie(module):
        module.types.add(children=[0]).federated.placement = 2
        module.types.add(children=[1, len(module.types) - 1]).function.SetInParent()
        module.functions[-1].type = len(module.types) - 1

    with pytest.raises(PolicyError, match=r"format.*Expected type .*int32@SERVER\) but got"):
        admit(Policy.open(), edited(fc.federated_computation(lambda x: x, clients(np.int32)), lie))


def call_itself(graph):
    (first, *_), branch = graph.library.function, node_of(graph, "StatelessIf")
    first.node_def.append(branch)


@pytest.mark.parametrize("edit", [lambda graph: graph.library.function.pop(), call_itself])
def test_a_graph_that_cannot_be_followed_is_a_format_error(branches, edit):
    with pytest.raises(fc.framework.FormatError, match="invalid computation"):
        fc.audit.report(with_graph(branches, edit))
