"""For each op that may run on many records at once, how it does, and what keeps it from failing.

A tensor that varies by record has a first axis of *lanes*, which no rule reads across. The graph
may be a stranger's, so a rule relies only on what the op's shapes have shown. `tf.vectorized_map`
trusts its graph: for it, a `Cumsum` along an axis that is one too low runs along the records.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from fedcontract.tensorflow.specialized.values import UnknownError, emit, shape_of


@attrs.frozen(eq=False)
class Use:
    """An op of one record's graph, its inputs for all records, and which of those vary.

    A rule adds to `flags` a boolean for each lane, which is false where the op would have failed.
    """

    op: tf.Operation
    inputs: Sequence[tf.Tensor]
    varying: Sequence[bool]
    lanes: int
    flags: list[tf.Tensor]

    def again(self, inputs: Sequence[Any], **changes: int) -> Sequence[tf.Tensor]:
        """The outputs of an op of this kind, with other values for some attributes."""
        node = self.op.node_def
        for name, value in changes.items():
            node.attr[name].i = value
        outputs: Sequence[tf.Tensor] = emit(node, list(map(tf.convert_to_tensor, inputs))).outputs
        return outputs

    def stacked(self, at: int) -> tf.Tensor:
        """An input with a value in each lane, even if it does not vary."""
        return self.inputs[at] if self.varying[at] else repeated(self.inputs[at], self.lanes)

    def aligned(self, at: int) -> tf.Tensor:
        """An input whose lanes will meet those of the output when it is broadcast."""
        shape = shape_of(self.op.inputs[at])
        missing = [1] * (self.op.outputs[0].shape.rank - len(shape))
        is_aligned = not (self.varying[at] and missing)
        return self.inputs[at] if is_aligned else _reshaped(self.inputs[at], [*missing, *shape])

    def constant(self, at: int) -> Any:
        """The value of an input that must be a constant."""
        if self.op.inputs[at].op.type != "Const":
            raise UnknownError
        return np.asarray(tf.get_static_value(self.op.inputs[at]))

    def shifted(self, axes: Any) -> Any:
        """Axes of a record as axes of all lanes. One that the record lacks is an `IndexError`."""
        data = self.op.inputs[self.varying.index(True)]
        rank = max(data.shape.rank, self.op.outputs[0].shape.rank)
        return np.arange(1, 1 + rank, dtype=np.asarray(axes).dtype)[axes]

    def below(self, at: int, limit: int) -> tf.Tensor:
        """An input of indices. One that is out of range flags its lane, and becomes zero."""
        indices = self.stacked(at)
        wide = tf.cast(indices, tf.int64)
        is_valid = (wide >= 0) & (wide < limit)
        self.flags.append(tf.reduce_all(_reshaped(is_valid, [-1]), 1))
        return tf.where(is_valid, indices, tf.zeros_like(indices))


Rule = Callable[[Use], Sequence[tf.Tensor]]


def repeated(tensor: tf.Tensor, lanes: int) -> tf.Tensor:
    """A tensor in every lane."""
    return tf.broadcast_to(tensor, [lanes, *shape_of(tensor)])


def _reshaped(tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    return tf.reshape(tensor, [tensor.shape[0], *shape])


def _apart(use: Use) -> Sequence[tf.Tensor]:
    """An op for each lane."""
    pairs = zip(use.inputs, use.varying, strict=True)
    columns = [tf.unstack(x) if varies else [x] * use.lanes for x, varies in pairs]
    rows = map(use.again, zip(*columns, strict=True))
    return list(map(tf.stack, zip(*rows, strict=True)))


def _broadcasting(use: Use) -> Sequence[tf.Tensor]:
    return use.again([use.aligned(at) for at in range(len(use.inputs))])


def _dividing(use: Use) -> Sequence[tf.Tensor]:
    if use.varying[1] and use.inputs[1].dtype.is_integer:  # It fails on some values.
        raise UnknownError
    return _broadcasting(use)


def _of_one_shape(use: Use) -> Sequence[tf.Tensor]:
    if any(x.shape != use.op.outputs[0].shape for x in use.op.inputs):
        return _apart(use)
    return use.again([use.stacked(at) for at in range(len(use.inputs))])


def _reshape(use: Use) -> Sequence[tf.Tensor]:
    return [_reshaped(use.inputs[0], shape_of(use.op.outputs[0]))]


def _broadcast_to(use: Use) -> Sequence[tf.Tensor]:
    return [tf.broadcast_to(use.aligned(0), [use.lanes, *shape_of(use.op.outputs[0])])]


def _along_input(position: int) -> Rule:
    """An op whose input at a position has its axes. The others are its data."""

    def rule(use: Use) -> Sequence[tf.Tensor]:
        axes, places = use.shifted(use.constant(position)), range(len(use.inputs))
        return use.again([axes if at == places[position] else use.stacked(at) for at in places])

    return rule


def _along_attribute(use: Use) -> Sequence[tf.Tensor]:
    count = 1 if use.op.type == "OneHot" else len(use.inputs)
    inputs = [*map(use.stacked, range(count)), *use.inputs[count:]]
    return use.again(inputs, axis=int(use.shifted(use.op.get_attr("axis"))))


def _transpose(use: Use) -> Sequence[tf.Tensor]:
    return [tf.transpose(use.inputs[0], [0, *use.shifted(use.constant(1))])]


def _assert(use: Use) -> Sequence[tf.Tensor]:
    use.flags.append(tf.ensure_shape(use.stacked(0), [use.lanes]))
    return []


def _gather(use: Use) -> Sequence[tf.Tensor]:
    if use.varying[0] and not use.varying[1]:
        return _apart(use)
    indices = use.below(1, shape_of(use.op.inputs[0])[use.constant(2)])
    if use.varying[0] or use.constant(2) or use.op.get_attr("batch_dims"):
        return _apart(attrs.evolve(use, inputs=[use.inputs[0], indices, use.inputs[2]]))
    return [tf.gather(use.inputs[0], indices)]


def _cross_entropy(use: Use) -> Sequence[tf.Tensor]:
    rows, classes = shape_of(use.op.inputs[0])
    if use.op.type.startswith("Sparse"):
        labels = tf.reshape(use.below(1, classes), [use.lanes * rows])
    elif shape_of(use.op.inputs[1]) == [rows, classes]:
        labels = tf.reshape(use.stacked(1), [use.lanes * rows, classes])
    else:
        return _apart(use)
    loss, slopes = use.again([tf.reshape(use.stacked(0), [use.lanes * rows, classes]), labels])
    return [tf.reshape(loss, [use.lanes, rows]), tf.reshape(slopes, [use.lanes, rows, classes])]


def _product(use: Use) -> Sequence[tf.Tensor]:
    (left, right), turned = use.inputs, [use.op.get_attr(f"transpose_{x}") for x in "ab"]
    if use.varying[1] or turned[0]:
        return [tf.matmul(left, right, *turned)]
    rows, inner = shape_of(use.op.inputs[0])
    (product,) = use.again([tf.reshape(left, [use.lanes * rows, inner]), right])
    return [tf.reshape(product, [use.lanes, *shape_of(use.op.outputs[0])])]


def _bias(use: Use) -> Sequence[tf.Tensor]:
    if use.op.get_attr("data_format") != b"NHWC":
        return _apart(use)
    if use.op.type == "BiasAdd":
        return [use.aligned(0) + use.aligned(1)]
    return [tf.reduce_sum(use.inputs[0], list(range(1, use.op.inputs[0].shape.rank)))]


_BROADCASTING = """
    Abs Add AddV2 BatchMatMulV2 Bitcast BitwiseAnd BitwiseOr BitwiseXor Cast Ceil Cos DivNoNan Elu
    Equal Erf Erfc Exp Expm1 Floor Greater GreaterEqual IsFinite IsInf IsNan LeakyRelu LeftShift
    Less LessEqual Log Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan
    Neg NotEqual OnesLike PreventGradient Reciprocal Relu Relu6 RightShift Round Rsqrt SelectV2 Selu
    Sigmoid Sign Sin Softmax Softplus Softsign Sqrt Square SquaredDifference Sub Tanh ZerosLike
"""
_OF_ONE_SHAPE = """
    AddN EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad Select SeluGrad
    SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad TanhGrad
"""
_DRAWS = """
    StatelessRandomNormalV2 StatelessRandomUniformFullIntV2 StatelessRandomUniformIntV2
    StatelessRandomUniformV2 StatelessTruncatedNormalV2
"""
_ALL, _FIRST = slice(None), slice(1)
# The ops, their rule, and the inputs that may vary. No value of those can make a rule's ops fail.
_TABLE: list[tuple[str, Rule, slice]] = [
    (_BROADCASTING, _broadcasting, _ALL),
    (_OF_ONE_SHAPE, _of_one_shape, _ALL),
    ("FloorDiv FloorMod Pow RealDiv", _dividing, _ALL),
    ("ExpandDims Reshape Squeeze", _reshape, _FIRST),
    ("BroadcastTo", _broadcast_to, _FIRST),
    ("All Any ArgMax ArgMin Cumsum Max Mean Min Prod ReverseV2 Sum", _along_input(1), _FIRST),
    ("ConcatV2", _along_input(-1), slice(-1)),
    ("Split", _along_input(0), slice(1, 2)),
    ("Pack Unpack", _along_attribute, _ALL),
    ("OneHot", _along_attribute, _FIRST),
    ("Transpose", _transpose, _FIRST),
    ("Assert", _assert, _ALL),
    ("GatherV2", _gather, slice(2)),
    ("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits", _cross_entropy, _ALL),
    ("MatMul", _product, _ALL),
    ("BiasAdd BiasAddGrad", _bias, _ALL),
    ("Einsum L2Loss", _apart, _ALL),
    ("Pad Slice SplitV StatelessRandomGetKeyCounter StridedSlice Tile", _apart, _FIRST),
    ("StridedSliceGrad", _apart, slice(4, 5)),
    ("Fill", _apart, slice(1, 2)),
    (_DRAWS, _apart, slice(1, 3)),
]
RULES = {op: (rule, inputs) for ops, rule, inputs in _TABLE for op in ops.split()}
