"""Stateful random ops rewritten as stateless ones that flow from one seed.

A stateful op keeps its generator in a kernel that all clients share, so what a client drew would
depend on which thread ran first. The rewrite passes a seed down through calls, branches and loops.
A dataset's function, such as that of `map`, gets a counter that starts from the seed instead.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import attributes as function_attrs

from fedcontract.ir import seeds
from fedcontract.tensorflow.arithmetic import mix
from fedcontract.tensorflow.specs import concrete
from fedcontract.tensorflow.stored import graphs
from fedcontract.tensorflow.stored.graphs import GraphDef, NodeDef

SEED = "seed"
_INT64 = tf.int64.as_datatype_enum
_RESOURCE = tf.resource.as_datatype_enum
_random = tf.random


def _per_parameter(sample: Callable[..., Any]) -> Callable[..., Any]:
    def draw(shape: Any, seed: Any, parameter: Any, dtype: Any) -> Any:
        whole = tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)
        return sample(whole, seed, parameter, dtype=dtype)

    return draw


# Each op's stand-in. It takes the op's first input, a seed, the other inputs and `dtype`.
_STATELESS: dict[str, Callable[..., Any]] = {
    "RandomUniform": _random.stateless_uniform,
    "RandomStandardNormal": _random.stateless_normal,
    "TruncatedNormal": _random.stateless_truncated_normal,
    "RandomUniformInt": _random.stateless_uniform,
    "NonDeterministicInts": functools.partial(_random.stateless_uniform, minval=None, maxval=None),
    "Multinomial": lambda x, seed, n, dtype: _random.stateless_categorical(x, n, seed, dtype),
    "RandomShuffle": lambda x, seed, dtype: _random.experimental.stateless_shuffle(x, seed),
    "RandomGamma": _per_parameter(_random.stateless_gamma),
    "RandomPoissonV2": _per_parameter(_random.stateless_poisson),
}
_CALLS = (
    "PartitionedCall",
    "StatefulPartitionedCall",
    "If",
    "StatelessIf",
    "Case",
    "StatelessCase",
)
_LOOPS = ("While", "StatelessWhile")
# Where each random dataset has its two seeds, which are zero unless the user gave one.
_SEED_INPUTS = {"ShuffleDatasetV3": 2, "RandomDataset": 0, "RandomDatasetV2": 0}
# All that a stored graph may call a node, an argument or a function. The rewrite adds other names.
_STORED_NAME = re.compile(rf"(n|f|arg|result)[0-9]+|{graphs.EFFECTS}")
# How a function is given its seed: as an argument, as one that it renews, or through a counter.
_Passing = Literal["seeded", "looped", "counted"]


def is_random(graph: GraphDef) -> bool:
    """Whether `reseed` would change the graph."""
    return _Reseeder(graph).draws(graph.node)


def check_untouched(graph: GraphDef) -> None:
    """Refuse a graph that could read or replace the seed of an op that looks unseeded."""
    names = []
    for function in graph.library.function:
        names += [function.signature.name, *function.ret.values()]
        names += (argument.name for argument in function.signature.input_arg)
    for node in graphs.all_nodes(graph):
        names += [node.name, *node.input]
        if "seed" in node.attr or "seed2" in node.attr:
            raise ValueError(f"A stored graph has no seed attributes, but {node.name!r} has one.")
    for name in names:
        if not _STORED_NAME.fullmatch(name.removeprefix("^").partition(":")[0]):
            raise ValueError(f"A stored graph names its parts by number, but one is {name!r:.100}.")


def reseed(graph: GraphDef) -> None:
    """Make a graph's random ops read the int64 scalar `SEED`, which the caller maps to a tensor."""
    _Reseeder(graph).rewrite(graph.node, SEED, inside_function=False)


class _Reseeder:
    def __init__(self, graph: GraphDef) -> None:
        self._graph = graph
        self._library = {function.signature.name: function for function in graph.library.function}
        self._function_draws = functools.cache(
            lambda name: self.draws(self._library[name].node_def)
        )

    def draws(self, nodes: Iterable[NodeDef]) -> bool:
        by_name = {node.name: node for node in nodes}
        return any(self._needs_seed(node, by_name) for node in by_name.values())

    def _needs_seed(self, node: NodeDef, by_name: dict[str, NodeDef]) -> bool:
        if node.op in (*_CALLS, *_LOOPS) or _transforms_dataset(node):
            return any(self._function_draws(f.name) for f in graphs.functions_of(node))
        if node.op in _SEED_INPUTS:
            given = node.input[_SEED_INPUTS[node.op] :][:2]
            return all(_is_zero(by_name.get(reference.partition(":")[0])) for reference in given)
        return node.op in _STATELESS

    def rewrite(self, nodes: Any, seed: str, *, inside_function: bool) -> None:
        by_name = {node.name: node for node in nodes}
        suffix = ":output:0" if inside_function else ":0"
        for node in [node for node in by_name.values() if self._needs_seed(node, by_name)]:
            own = self._derive(nodes, seed, node.name, suffix)
            if node.op in _SEED_INPUTS:
                node.input[_SEED_INPUTS[node.op]] = own
            elif _transforms_dataset(node):
                counter = nodes.add(name=f"{node.name}_counter", input=[own])
                graphs.make_call(self._graph, counter, _new_counter())
                self._give_counter(node, counter.name + suffix)
            else:
                self._give_seed(node, own)

    def _give_seed(self, node: NodeDef, seed: str) -> None:
        node.input.insert(sum(not name.startswith("^") for name in node.input), seed)
        if node.op in _STATELESS:
            inputs, (dtype,) = graphs.dtypes_of(node)
            graphs.make_call(self._graph, node, _sampler(node.op, inputs, tf.as_dtype(dtype)))
        elif node.op in _LOOPS:
            node.attr["T"].list.type.append(_INT64)
            if node.attr["output_shapes"].list.shape:
                node.attr["output_shapes"].list.shape.add()
            node.ClearField("experimental_type")
            self._pass_seed(node.attr["cond"].func, "seeded")
            self._pass_seed(node.attr["body"].func, "looped")
        else:
            node.attr["Tin"].list.type.append(_INT64)
            for reference in graphs.functions_of(node):
                self._pass_seed(reference, "seeded")

    def _give_counter(self, node: NodeDef, counter: str) -> None:
        captured = node.attr["Targuments"].list.type
        state = node.attr["Tstate"].list.type if "Tstate" in node.attr else []
        position = 1 + len(state) + len(captured)
        node.input.insert(position, counter)
        captured.append(_RESOURCE)
        if node.op == "ParallelMapDatasetV2":  # Its calls would race for the counter.
            node.op = "MapDataset"
            del node.input[position + 1]
            for key in ("deterministic", "use_unbounded_threadpool"):
                node.attr.pop(key, None)
        for reference in graphs.functions_of(node):
            self._pass_seed(reference, "counted")

    def _derive(self, nodes: Any, seed: str, name: str, suffix: str) -> str:
        """Add a node with a seed that belongs to the named one, and return its output."""
        salt = nodes.add(name=f"{name}_salt", op="Const")
        salt.attr["dtype"].type = _INT64
        salt.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(seeds.from_text(name)))
        graphs.make_call(
            self._graph, nodes.add(name=f"{name}_seed", input=[seed, salt.name + suffix]), _mixer()
        )
        return f"{name}_seed{suffix}"

    def _pass_seed(self, reference: Any, passing: _Passing) -> None:
        """Point a reference at a copy of its function that takes a seed as its last argument."""
        original = self._library[reference.name]
        reference.name += f"_{passing}"
        if reference.name in self._library:
            return
        function = self._library[reference.name] = self._graph.library.function.add()
        function.CopyFrom(original)
        function.signature.name = reference.name
        function.attr.pop(function_attrs.INPUT_SHAPES, None)
        if passing == "counted":
            function.signature.input_arg.add(name="counter", type=_RESOURCE)
            count = function.node_def.add(name="count", op="ResourceCountUpTo", input=["counter"])
            count.attr["T"].type, count.attr["limit"].i = _INT64, tf.int64.max
            self.rewrite(function.node_def, "count:output:0", inside_function=True)
            return
        function.signature.input_arg.add(name=SEED, type=_INT64)
        self.rewrite(function.node_def, SEED, inside_function=True)
        if passing == "looped":
            function.signature.output_arg.add(name="renewed", type=_INT64)
            function.ret["renewed"] = self._derive(function.node_def, SEED, "next", ":output:0")


def _transforms_dataset(node: NodeDef) -> bool:
    return "Targuments" in node.attr


def _is_zero(node: NodeDef | None) -> bool:
    return (
        node is not None and node.op == "Const" and not tf.make_ndarray(node.attr["value"].tensor)
    )


@functools.cache
def _new_counter() -> Any:
    # Half of a seed is far from the end of the range.
    return concrete(lambda seed: graphs.fresh_variable(seed // 2), [tf.TensorSpec([], tf.int64)])


@functools.cache
def _mixer() -> Any:
    return concrete(mix, [tf.TensorSpec([], tf.int64)] * 2)


@functools.cache
def _sampler(op: str, inputs: tuple[int, ...], dtype: tf.DType) -> Any:
    def sample(*arguments: tf.Tensor) -> Any:
        first, *others, seed = arguments
        return _STATELESS[op](first, tf.stack([seed, mix(seed, 0)]), *others, dtype=dtype)

    return concrete(
        sample, [*(tf.TensorSpec(None, each) for each in inputs), tf.TensorSpec([], tf.int64)]
    )
