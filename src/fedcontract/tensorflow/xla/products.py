"""A batch's products with large matrices, remade so that XLA spends less time on them.

Each product leaves out the quarters of a batch that hold only padding. And a tall matrix is held
on its side in all the loops of a program, which makes the operands that XLA's kernels have to
rearrange the small ones. Steps still see the matrix upright, and XLA cancels the transposes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from fedcontract.tensorflow.data.streams import Body, Stream, Tensors

# With a smaller matrix, to choose among the branches takes as long as it saves.
_LEAST_WEIGHTS = 2**16
# Each product adds about a fifth of a second to compiling.
_MOST_PRODUCTS = 6
_PARTS = 4


class Products:
    """Remakes the products in a program's leaves, and then carries their matrices into loops."""

    def __init__(self) -> None:
        self._sideways: list[tf.TensorShape] = []

    def remake(self, leaf: tf.Graph) -> None:
        """Have the readers of each large product in a leaf's graph read a faster one."""
        products = list(filter(_is_large_product, leaf.get_operations()))
        if len(products) > _MOST_PRODUCTS:
            return
        for argument in leaf.inputs:
            readers = set(_readers(argument))
            is_factor = bool(readers) and readers.issubset(products)
            if is_factor and argument.shape.is_fully_defined() and _is_tall(argument):
                self._sideways.append(argument.shape)
        for product in products:
            old = product.outputs[0]
            new = self._gradient(product) if _is_gradient(product) else self._applied(product)
            new.set_shape(old.shape)
            for reader in old.consumers():
                for position in [at for at, x in enumerate(reader.inputs) if x is old]:
                    reader._update_input(position, new)

    def captured(self, value: Any) -> Any:
        """A value from around a loop, for use inside it."""
        if not self._is_sideways(value):
            return value
        with value.graph.as_default():
            held = tf.transpose(value)
        return tf.transpose(held)

    def fold(self, stream: Stream, start: Tensors, shapes: Sequence[Any], body: Body) -> Tensors:
        """Like `stream.fold`, with the tall matrices carried on their side."""
        turns = list(map(self._is_sideways, start))

        def turned(carried: Tensors) -> Tensors:
            return [tf.transpose(x) if turn else x for x, turn in zip(carried, turns, strict=True)]

        def advance(*arguments: tf.Tensor) -> Tensors:
            cut = len(arguments) - len(start)
            return turned(body(*arguments[:cut], *turned(arguments[cut:])))

        held = [x[::-1] if turn else x for x, turn in zip(shapes, turns, strict=True)]
        return turned(stream.fold(turned(start), held, advance))

    def _is_sideways(self, value: Any) -> bool:
        return tf.is_tensor(value) and value.shape in self._sideways

    def _applied(self, product: tf.Operation) -> tf.Tensor:
        """A batch times a matrix, or times its transpose."""
        (batch, matrix), is_transposed = product.inputs, product.get_attr("transpose_b")
        if self._is_sideways(matrix):
            matrix, is_transposed = tf.transpose(matrix), not is_transposed
        rows = _zero_padded(batch)

        def multiply(used: tf.Tensor) -> tf.Tensor:
            if is_transposed:
                # Without the barrier, XLA would swap the factors back.
                (columns,) = xla.optimization_barrier(tf.matmul(matrix, rows[:used], False, True))
                result = tf.transpose(columns)
            else:
                result = tf.matmul(rows[:used], matrix)
            return tf.pad(result, [[0, tf.shape(rows)[0] - used], [0, 0]])

        size = tf.shape(batch)[0]
        return xla.set_dynamic_dimension_size(_on_enough(rows, size, multiply), 0, size)

    def _gradient(self, product: tf.Operation) -> tf.Tensor:
        """The transpose of one batch times another."""
        is_sideways = self._is_sideways(product.outputs[0])
        left, right = map(_zero_padded, list(product.inputs)[:: -1 if is_sideways else 1])
        size = tf.shape(product.inputs[0])[0]
        result = _on_enough(left, size, lambda used: tf.matmul(left[:used], right[:used], True))
        return tf.transpose(result) if is_sideways else result


def _is_large_product(operation: tf.Operation) -> bool:
    """Whether an op applies a large matrix to a batch, or makes one from two batches."""
    if operation.type != "MatMul":
        return False
    (left, right), (result,) = operation.inputs, operation.outputs
    if _is_gradient(operation) and operation.get_attr("transpose_b"):
        return False
    batches, matrix = ([left, right], result) if _is_gradient(operation) else ([left], right)
    are_batches = all(x.shape.rank == 2 and x.shape[0] is None and x.shape[1] for x in batches)
    is_large = (matrix.shape.num_elements() or 0) >= _LEAST_WEIGHTS
    return are_batches and is_large and matrix.dtype == tf.float32


def _is_gradient(product: tf.Operation) -> bool:
    return bool(product.get_attr("transpose_a"))


def _is_tall(matrix: tf.Tensor) -> bool:
    return bool(matrix.shape[0] > matrix.shape[1])


def _readers(tensor: tf.Tensor) -> Iterator[tf.Operation]:
    """The ops that compute with a tensor's elements."""
    for reader in tensor.consumers():
        if reader.type == "Identity":
            yield from _readers(reader.outputs[0])
        else:
            yield reader


def _zero_padded(batch: tf.Tensor) -> tf.Tensor:
    """A batch at its padded size, with zeros for padding."""
    rows = xla.remove_dynamic_dimension_size(batch, 0)
    is_real = tf.range(tf.shape(rows)[0]) < tf.shape(batch)[0]
    return tf.where(is_real[:, None], rows, 0.0)


def _on_enough(
    rows: tf.Tensor, size: tf.Tensor, multiply: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """`multiply(used)`, where `used` is the fewest parts of the padded `rows` that hold `size`."""

    def branch(parts: int) -> tf.Tensor:
        return multiply(-(-tf.shape(rows)[0] * parts // _PARTS))  # A constant, to XLA.

    branches = [functools.partial(branch, parts + 1) for parts in range(_PARTS)]
    result = tf.switch_case((size - 1) * _PARTS // tf.shape(rows)[0], branches)
    # To see whether the operands are constants, TensorFlow would evaluate them on garbage. That is
    # slow, and a garbage size of a batch aborts the process.
    switch = result.op.inputs[0].op
    switch._set_attr("_xla_propagate_compile_time_consts", tf.compat.v1.AttrValue(b=False))
    return result
