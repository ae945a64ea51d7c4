"""What is known of a tensor while a graph is unrolled, and the ops that need no more than that."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute

from fedcontract.tensorflow.stored.graphs import NodeDef
from fedcontract.tensorflow.stored.simple_ops import SIMPLE_OPS
from fedcontract.types.parts import Array

# The most elements of a constant that is followed. It only has to hold a shape.
SMALL = 64
_ENOUGH_PRODUCTS = 4


class UnknownError(Exception):
    """A graph does something that cannot be worked out before it runs."""


@attrs.frozen(eq=False, slots=False)
class Known:
    """A small constant."""

    array: Array

    @functools.cached_property
    def tensor(self) -> tf.Tensor:
        """The constant in the graph."""
        return tf.constant(self.array)


@attrs.frozen(eq=False, slots=False)
class Total:
    """A sum that is put off until it is read, by when a loop may have given it many terms."""

    terms: tuple[tf.Tensor, ...]

    @staticmethod
    def of(values: Sequence[Any]) -> Total:
        """The sum of values of one shape."""
        if len({tuple(shape_of(value)) for value in values}) > 1:
            raise UnknownError
        unread = [x.terms if _is_unread(x) else [tensor_of(x)] for x in values]
        terms = _nonzero(list(itertools.chain.from_iterable(unread)))
        if len(set(map(id, terms))) < len(terms):  # They could double with each turn of a loop.
            terms = _nonzero(list(map(tensor_of, values)))
        return Total(terms)

    @functools.cached_property
    def tensor(self) -> tf.Tensor:
        """The sum in the graph. A weight's gradients from all turns of a loop become one op."""
        kinds = collections.defaultdict(list)
        for term in self.terms:
            kinds[term.op.type if _sums_over_rows(term.op) else None].append(term)
        terms = kinds.pop(None, [])
        for alike in kinds.values():
            terms += alike if len(alike) < _ENOUGH_PRODUCTS else [_over_all_rows(alike)]
        whole = [x for x in terms if not is_broadcast(x)]
        if whole and (repeated := [x.op.inputs[0] for x in terms if is_broadcast(x)]):
            return _added(whole) + functools.reduce(tf.add, repeated)
        return _added(terms)


def _nonzero(terms: Sequence[tf.Tensor]) -> tuple[tf.Tensor, ...]:
    """The terms that are not known to be zero, or else one that is."""
    return tuple([x for x in terms if x.op.type != "ZerosLike"] or terms[:1])


def _added(terms: Sequence[tf.Tensor]) -> tf.Tensor:
    return terms[0] if len(terms) == 1 else tf.raw_ops.AddN(inputs=terms)


def _is_unread(value: Any) -> bool:
    return isinstance(value, Total) and "tensor" not in vars(value)


def _sums_over_rows(op: tf.Operation) -> bool:
    if op.type == "MatMul":
        return bool(op.get_attr("transpose_a") and not op.get_attr("transpose_b"))
    return bool(op.type == "BiasAddGrad" and op.inputs[0].shape.rank == 2)


def _over_all_rows(terms: Sequence[tf.Tensor]) -> tf.Tensor:
    sides = zip(*(term.op.inputs for term in terms), strict=True)
    return emit(terms[0].op.node_def, [tf.concat(side, 0) for side in sides]).outputs[0]


def is_broadcast(value: Any) -> bool:
    """Whether a value only repeats a smaller tensor."""
    return bool(tf.is_tensor(value) and value.op.type == "BroadcastTo")


def tensor_of(value: Any) -> tf.Tensor:
    """A value as a tensor of the graph."""
    if isinstance(value, Known | Total):
        return value.tensor
    if not tf.is_tensor(value):
        raise UnknownError
    return value


def array_of(value: Any) -> Array:
    """A value that must be a known constant."""
    if not isinstance(value, Known):
        raise UnknownError
    return value.array


def holds(condition: Any) -> bool:
    """A condition, which must be a known boolean scalar."""
    if (array := array_of(condition)).shape or array.dtype != bool:
        raise UnknownError
    return bool(array)


def shape_of(value: Any) -> list[int]:
    """A value's shape, which must be known."""
    if isinstance(value, Known):
        return list(value.array.shape)
    shape = (value.terms[0] if isinstance(value, Total) else tensor_of(value)).shape
    if not shape.is_fully_defined():
        raise UnknownError
    return list(shape)


def emit(node: NodeDef, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """Add an op of a node's kind to the default graph."""
    graph = tf.compat.v1.get_default_graph()
    return graph._create_op_internal(node.op, list(inputs), attrs=dict(node.attr))


def cannot_fail(op: tf.Operation) -> bool:
    """Whether an op's shapes have already shown that it will run."""
    if not all(x.shape.is_fully_defined() for x in (*op.inputs, *op.outputs)):
        return False
    if op.type in ("Slice", "Split", "StridedSlice", "StridedSliceGrad"):
        return all(x.op.type == "Const" for x in op.inputs if x.dtype.is_integer)
    return op.type in SIMPLE_OPS or op.type in ("Cast", "Einsum")


def evaluated(node: NodeDef, arrays: Sequence[Array]) -> list[Array]:
    """The outputs of a pure op, from TensorFlow's own kernel."""
    options = [part for key, value in node.attr.items() for part in (key, _plain(value))]
    with context.eager_mode():
        tensors = list(map(tf.constant, arrays))
        outputs = execute.execute(node.op, SMALL, tensors, tuple(options), context.context())
        return [np.asarray(output.numpy()) for output in outputs]


def _plain(attribute: Any) -> Any:
    """The value of an attribute. The ops that are evaluated have lists only of integers."""
    field = attribute.WhichOneof("value")
    return list(attribute.list.i) if field == "list" else getattr(attribute, field)
