"""A stored graph run on tensors of known shapes, which leaves only the ops that need their values.

Arithmetic on shapes is done at once, calls are inlined, and a loop is followed turn by turn.
"""

from __future__ import annotations

import graphlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import attributes
from tensorflow.python.framework import op_def_registry

from fedcontract.tensorflow.specialized import convolutions, lists, values
from fedcontract.tensorflow.specialized.regrouping import regrouped
from fedcontract.tensorflow.specialized.values import (
    SMALL,
    Known,
    Total,
    UnknownError,
    holds,
    shape_of,
    tensor_of,
)
from fedcontract.tensorflow.stored import graphs
from fedcontract.tensorflow.stored.graphs import GraphDef, NodeDef
from fedcontract.tensorflow.stored.simple_ops import SIMPLE_OPS

# Each op takes about a millisecond to add and to optimize.
_MOST_OPS, _MOST_TURNS = 8000, 2 * lists.LONGEST
# Faster convolutions have their own allowance, so that they never cost a deep network its copy.
_MOST_FOR_CONVOLUTIONS = 1000
# A node that adds no op takes time too.
_MOST_STEPS = 10 * _MOST_OPS
# Regrouping an op on fewer elements than this gains nothing worth a second copy of the graph.
_LARGE = 2**12
_ON_SHAPES = "Cast FloorDiv FloorMod GatherV2 InvertPermutation Max Min Slice StridedSlice"
_FOLDABLE = SIMPLE_OPS.union(_ON_SHAPES.split())
_MEASURES: dict[str, Any] = {"Shape": list, "ShapeN": list, "Size": math.prod, "Rank": len}
_HANDLES = (tf.resource, tf.variant)
# One leaves its output unset, and the other needs the control inputs, which are not followed.
_REFUSED = ("FakeParam", "Switch")


class Unroller:
    """Adds a graph's ops to the default graph, or raises `UnknownError` or `ValueError`.

    `checks` are the added ops that may fail, which have to run even if only their shape is read.
    `gains` is whether the added ops are likely to be faster than the graph, and `turns` counts the
    turns of all loops.
    """

    def __init__(self, graph: GraphDef, *, tunes_convolutions: bool = True) -> None:
        self._tunes_convolutions = tunes_convolutions
        self.checks: list[tf.Operation] = []
        self.gains = False
        self.turns = self._steps = self._for_convolutions = 0
        self._nodes = _in_order(graph.node)
        self._library = {
            x.signature.name: (x, _in_order(x.node_def)) for x in graph.library.function
        }
        self._evaluated: dict[Any, list[Any] | None] = {}
        self._constants: dict[int, list[Any]] = {}

    def run(self, arguments: Mapping[str, tf.Tensor], results: Sequence[str]) -> list[tf.Tensor]:
        """The tensors of the named nodes, given those of the placeholders."""
        return list(map(tensor_of, self._run(self._nodes, arguments, results)))

    def _run(
        self, nodes: Sequence[NodeDef], arguments: Mapping[str, Any], results: Iterable[str]
    ) -> list[Any]:
        outputs = {name: [value] for name, value in arguments.items()}
        kinds = {node.name: node.op for node in nodes}

        def read(reference: str) -> Any:
            # It is `node`, `node:index`, or in a function `node:output:index`.
            name, *rest = reference.split(":")
            index = int(rest[-1]) if rest else 0
            return outputs[name][index + (_first_of(kinds[name], rest[0]) if rest[1:] else 0)]

        for node in nodes:
            if node.name not in arguments:
                inputs = [read(x) for x in node.input if not x.startswith("^")]
                outputs[node.name] = self._step(node, inputs)
        return list(map(read, results))

    def _call(self, reference: Any, arguments: Sequence[Any]) -> list[Any]:
        function, nodes = self._library[reference.name]
        if attributes.XLA_COMPILE in function.attr:  # It has XLA's own meaning.
            raise UnknownError
        names = [argument.name for argument in function.signature.input_arg]
        results = [function.ret[result.name] for result in function.signature.output_arg]
        return self._run(nodes, dict(zip(names, arguments, strict=True)), results)

    def _step(self, node: NodeDef, inputs: list[Any]) -> list[Any]:
        self._steps += 1
        if self._steps > _MOST_STEPS or _op_count() - self._for_convolutions > _MOST_OPS:
            raise UnknownError
        match node.op:
            case "Const":
                return self._constant(node)
            case "Identity" | "IdentityN" | "NoOp" | "Snapshot" | "StopGradient":
                return inputs
            case "PartitionedCall" | "StatefulPartitionedCall":
                return self._call(node.attr["f"].func, inputs)
            case "If" | "StatelessIf":
                branch = "then_branch" if holds(inputs[0]) else "else_branch"
                return self._call(node.attr[branch].func, inputs[1:])
            case "While" | "StatelessWhile":
                return self._loop(node, inputs)
            case op if "TensorList" in op or any(isinstance(x, lists.Items) for x in inputs):
                return _on_lists(node, inputs)
        if (outputs := _shortcut(node, inputs)) is not None:
            return outputs
        if (outputs := self._folded(node, inputs)) is not None:
            return outputs
        if (output := regrouped(node, inputs)) is not None:
            self.gains |= any(math.prod(shape_of(x)) >= _LARGE for x in inputs)
            return [output]
        return self._faster_convolution(node, inputs) or self._emitted(node, inputs)

    def _faster_convolution(self, node: NodeDef, inputs: list[Any]) -> list[Any] | None:
        if not self._tunes_convolutions or self._for_convolutions > _MOST_FOR_CONVOLUTIONS:
            return None
        before = _op_count()
        if (output := convolutions.faster(node, inputs)) is None:
            return None
        self.gains = True
        self._for_convolutions += _op_count() - before
        return [output]

    def _constant(self, node: NodeDef) -> list[Any]:
        """One copy of a constant, however many turns of a loop read it."""
        if id(node) not in self._constants:
            self._constants[id(node)] = _shortcut(node, []) or self._emitted(node, [])
        return self._constants[id(node)]

    def _loop(self, node: NodeDef, state: list[Any]) -> list[Any]:
        while holds(self._call(node.attr["cond"].func, state)[0]):
            self.gains = True
            self.turns += 1
            if self.turns > _MOST_TURNS:
                raise UnknownError
            state = self._call(node.attr["body"].func, state)
        return state

    def _folded(self, node: NodeDef, inputs: list[Any]) -> list[Any] | None:
        """The outputs of an op on small constants, if they are small too."""
        if not (node.op in _FOLDABLE and inputs and all(isinstance(x, Known) for x in inputs)):
            return None
        arrays = [x.array for x in inputs]
        kind = NodeDef(op=node.op, attr=node.attr).SerializeToString(deterministic=True)
        key = kind, *((x.dtype, x.shape, x.tobytes()) for x in arrays)
        if key not in self._evaluated:
            outputs = values.evaluated(node, arrays)
            is_small = all(x.size <= SMALL and x.dtype.kind in "biuf" for x in outputs)
            self._evaluated[key] = list(map(Known, outputs)) if is_small else None
        return self._evaluated[key]

    def _emitted(self, node: NodeDef, inputs: list[Any]) -> list[Any]:
        definition = op_def_registry.get(node.op)
        if definition is None or graphs.functions_of(node) or node.op in _REFUSED:
            raise UnknownError
        if definition.is_stateful and node.op not in ("Assert", "CheckNumerics"):
            raise UnknownError
        op = values.emit(node, list(map(tensor_of, inputs)))
        if any(x.dtype in _HANDLES for x in op.outputs):
            raise UnknownError
        if not values.cannot_fail(op):
            self.checks.append(op)
        return list(op.outputs)


def _op_count() -> int:
    return int(tf.compat.v1.get_default_graph().version)


def _shortcut(node: NodeDef, inputs: list[Any]) -> list[Any] | None:
    """The outputs of an op that needs no kernel, now that shapes are known."""
    match node.op, inputs:
        case "Const", _:
            stored = node.attr["value"].tensor
            is_small = math.prod(x.size for x in stored.tensor_shape.dim) <= SMALL
            if is_small and (array := tf.make_ndarray(stored)).dtype.kind in "biuf":
                return [Known(np.asarray(array))]
        case op, _ if op in _MEASURES:
            measure = _MEASURES[node.op]
            dtype = node.attr["out_type"].type if "out_type" in node.attr else tf.int32
            dtype = tf.as_dtype(dtype).as_numpy_dtype
            return [Known(np.array(measure(shape_of(x)), dtype)) for x in inputs]
        case "EnsureShape", [value]:
            tf.TensorShape(node.attr["shape"].shape).assert_is_compatible_with(shape_of(value))
            return [value]
        case "Reshape" | "BroadcastTo", [value, Known(shape)] if shape.tolist() == shape_of(value):
            return [value]
        case "Sum", [value, Known(axes)] if not axes.size:
            return [value]
        case "AddN", _ if not all(isinstance(x, Known) for x in inputs):
            return [Total.of(inputs)]
        case "Assert", [Known() as condition, *_] if holds(condition):
            return []
    return None


def _on_lists(node: NodeDef, inputs: list[Any]) -> list[Any]:
    dtypes = {x.dtype for x in inputs if isinstance(x, lists.Items)}
    if "element_dtype" in node.attr:
        dtypes.add(node.attr["element_dtype"].type)
    if node.op not in lists.RULES or len(dtypes) > 1:
        raise UnknownError
    return lists.RULES[node.op](node, *inputs)


def _first_of(op: str, output: str) -> int:
    """The position of an op's named output."""
    outputs = op_def_registry.get(op).output_arg
    position = [each.name for each in outputs].index(output)
    if any(each.number_attr or each.type_list_attr for each in outputs[:position]):
        raise UnknownError
    return position


def _in_order(nodes: Iterable[NodeDef]) -> list[NodeDef]:
    """The nodes, each after those that it reads."""
    by_name = {node.name: node for node in nodes}
    needs = {name: list(map(graphs.node_name, node.input)) for name, node in by_name.items()}
    return [by_name[x] for x in graphlib.TopologicalSorter(needs).static_order() if x in by_name]
