"""A leaf remade for one size of batch: its loops unrolled, and its sums and products regrouped."""

from __future__ import annotations

import attrs
import tensorflow as tf

from fedcontract.tensorflow.leaf import TensorFlowLeaf
from fedcontract.tensorflow.specialized.storing import bytes_in, needed, payload_of
from fedcontract.tensorflow.specialized.unrolling import Unroller
from fedcontract.tensorflow.specs import spec_of
from fedcontract.tensorflow.stored import signature
from fedcontract.types.algebra import TensorType

_PROMISING = frozenset(
    {"BatchMatMulV2", "BroadcastTo", "Conv2DBackpropFilter", "StatelessWhile", "While"}
)
# A loop frees each turn's tensors, but a flat graph may hold those of all turns at once.
_MOST_BYTES = 2**29


def is_promising(leaf: TensorFlowLeaf) -> bool:
    """Whether a leaf may gain, as far as the kinds of its ops show."""
    return not (_PROMISING.isdisjoint(leaf.op_names) or leaf.is_random)


def specialized(leaf: TensorFlowLeaf, rows: int) -> TensorFlowLeaf | None:
    """The leaf for arguments whose unknown first dimensions are all `rows`, if that is faster.

    It runs in place of the leaf, and must never be stored.
    """
    arguments = signature.arguments_of(leaf.type_signature)
    results = signature.results_of(leaf.type_signature)
    if not is_promising(leaf) or not all(
        isinstance(x, TensorType) for x in (arguments | results).values()
    ):
        return None
    specs = {name: spec_of(part) for name, part in arguments.items()}
    fixed = [x.shape[1:].is_fully_defined() for x in specs.values() if x.shape.rank != 0]
    if not (results and all(fixed)) or all(x.shape.is_fully_defined() for x in specs.values()):
        return None
    try:
        with tf.Graph().as_default():
            inputs = {name: _argument(name, spec, rows) for name, spec in specs.items()}
            unroller = Unroller(leaf.graph())
            outputs = unroller.run(inputs, list(results))
            payload = payload_of(
                arguments, dict(zip(results, outputs, strict=True)), unroller.checks
            )
    except Exception:  # The leaf still runs. If it cannot take such a batch, it says so itself.
        return None
    made = needed([*(x.op for x in outputs), *unroller.checks])
    is_large = unroller.turns and bytes_in(x for op in made for x in op.outputs) > _MOST_BYTES
    return attrs.evolve(leaf, payload=payload) if unroller.gains and not is_large else None


def _argument(name: str, spec: tf.TensorSpec, rows: int) -> tf.Tensor:
    placeholder = tf.compat.v1.placeholder(spec.dtype, spec.shape, name)
    if spec.shape.is_fully_defined():
        return placeholder
    # From an `EnsureShape`, Grappler would conclude that all batches have this size.
    return tf.reshape(placeholder, [rows, *spec.shape[1:]])
