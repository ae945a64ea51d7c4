"""Which ops XLA may compile, and the conditions under which each then means the same.

XLA cannot raise. It drops assertions, clamps indices and overlooks a NaN in a maximum. So each such
op gets a condition, and a chunk in which one is false runs again without XLA.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from fedcontract.fusion.driver import NotFusableError
from fedcontract.tensorflow.leaf import TensorFlowLeaf
from fedcontract.tensorflow.stored import graphs
from fedcontract.tensorflow.stored.simple_ops import SIMPLE_OPS

_DTYPES = (tf.float32, tf.float64, tf.bool)


def is_compilable(dtype: tf.DType) -> bool:
    """XLA has no strings, and keeps more bits of a half float than TensorFlow does."""
    return dtype in _DTYPES or dtype.is_integer


def conditions(operations: Iterable[tf.Operation]) -> list[tf.Tensor]:
    """Scalars that are all true if XLA gives these operations their usual meaning."""
    found: list[tf.Tensor] = []
    for operation in operations:
        if operation.type not in _ALLOWED:
            raise NotFusableError(f"it has the op {operation.type}")
        for tensor in operation.inputs:
            if not is_compilable(tensor.dtype):
                raise NotFusableError(f"it computes with {tensor.dtype.name}")
        if operation.type in _CONDITIONS:
            found += map(tf.reduce_all, _CONDITIONS[operation.type](operation, *operation.inputs))
    return found


def guarded(leaf: TensorFlowLeaf, edit: Callable[[tf.Graph], None]) -> Any:
    """The leaf as a function with one more result: whether its assertions and conditions hold.

    `edit` may then change its graph, with any of XLA's ops.
    """
    graph, asserted = leaf.graph(), []
    if leaf.is_random:
        raise NotFusableError("it draws random numbers")
    for node in graph.node:
        if node.op == "Assert":
            asserted.append(f"leaf/{node.input[0]}" + ":0" * (":" not in node.input[0]))
            node.CopyFrom(graphs.NodeDef(name=node.name, op="NoOp"))

    def verdict(built: tf.Graph) -> list[tf.Tensor]:
        needed = conditions(built.get_operations())
        edit(built)
        return [all_of([*needed, *map(built.get_tensor_by_name, asserted)])]

    return leaf.load(graph, verdict)


def all_of(flags: Sequence[tf.Tensor]) -> tf.Tensor:
    """Whether all these scalars are true."""
    return functools.reduce(tf.logical_and, flags, tf.constant(True))


def _no_nan(_: tf.Operation, tensor: tf.Tensor, *__: tf.Tensor) -> list[tf.Tensor]:
    return [~tf.math.is_nan(tensor)] if tensor.dtype.is_floating else []


def _below(indices: tf.Tensor, limit: tf.Tensor) -> list[tf.Tensor]:
    indices = tf.cast(indices, tf.int64)
    return [(indices >= 0) & (indices < tf.cast(limit, tf.int64))]


def _fits(operation: tf.Operation, tensor: tf.Tensor) -> list[tf.Tensor]:
    target = operation.outputs[0].dtype
    if not (tensor.dtype.is_floating and target.is_integer):
        return []
    return [(tensor >= float(target.min)) & (tensor < float(target.max))]


def _divides(_: tf.Operation, __: tf.Tensor, divisor: tf.Tensor) -> list[tf.Tensor]:
    return [tf.not_equal(divisor, 0)]


def _power(_: tf.Operation, __: tf.Tensor, exponent: tf.Tensor) -> list[tf.Tensor]:
    if exponent.dtype.is_integer:
        raise NotFusableError("it has a power of integers")
    return []


def _shift(_: tf.Operation, bits: tf.Tensor, amount: tf.Tensor) -> list[tf.Tensor]:
    return _below(amount, 8 * bits.dtype.size)


def _fixed_slice(operation: tf.Operation, *inputs: tf.Tensor) -> list[tf.Tensor]:
    # A slice of the batch's own axis could reach into its padding.
    if not inputs[0].shape.is_fully_defined() or any(x.op.type != "Const" for x in inputs[1:]):
        raise NotFusableError("it slices a batch, or at a computed position")
    return []


_CONDITIONS: dict[str, Callable[..., list[tf.Tensor]]] = {
    **dict.fromkeys(["ArgMax", "ArgMin", "Max", "Min"], _no_nan),
    **dict.fromkeys(["FloorDiv", "FloorMod"], _divides),
    **dict.fromkeys(["Slice", "StridedSlice"], _fixed_slice),
    "Cast": _fits,
    "GatherV2": lambda _, rows, indices, axis: _below(indices, tf.shape(rows)[axis]),
    "Pow": _power,
    "RightShift": _shift,
    "SparseSoftmaxCrossEntropyWithLogits": lambda _, x, labels: _below(labels, tf.shape(x)[1]),
}
_ALLOWED = SIMPLE_OPS.union(_CONDITIONS)
