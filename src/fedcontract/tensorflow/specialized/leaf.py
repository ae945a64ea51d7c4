"""A leaf remade for one size of batch: its loops unrolled, and its sums and products regrouped."""

from __future__ import annotations

import attrs
import tensorflow as tf

from fedcontract.tensorflow.leaf import TensorFlowLeaf
from fedcontract.tensorflow.specialized.unrolling import Unroller
from fedcontract.tensorflow.specs import spec_of
from fedcontract.tensorflow.stored import graphs, signature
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
        with tf.Graph().as_default() as graph:
            inputs = {name: _argument(name, spec, rows) for name, spec in specs.items()}
            unroller = Unroller(leaf.graph())
            outputs = unroller.run(inputs, list(results))
            roots = _roots(dict(zip(results, outputs, strict=True)), unroller.checks)
    except Exception:  # The leaf still runs. If it cannot take such a batch, it says so itself.
        return None
    if not unroller.gains or (unroller.turns and _bytes_made_for(roots) > _MOST_BYTES):
        return None
    names = [*arguments, *(root.name for root in roots)]
    stored, _ = graphs.canonical(graph.as_graph_def(), dict(zip(names, names, strict=True)))
    return attrs.evolve(leaf, payload=stored.SerializeToString(deterministic=True))


def _argument(name: str, spec: tf.TensorSpec, rows: int) -> tf.Tensor:
    placeholder = tf.compat.v1.placeholder(spec.dtype, spec.shape, name)
    if spec.shape.is_fully_defined():
        return placeholder
    # From an `EnsureShape`, Grappler would conclude that all batches have this size.
    return tf.reshape(placeholder, [rows, *spec.shape[1:]])


def _bytes_made_for(roots: list[tf.Operation]) -> int:
    """The size of all the tensors that these ops need, as far as it is known."""
    needed, waiting = set(roots), list(roots)
    while waiting:
        op = waiting.pop()
        waiting += (new := {*op.control_inputs, *(x.op for x in op.inputs)} - needed)
        needed |= new
    return sum((x.shape.num_elements() or 0) * x.dtype.size for op in needed for x in op.outputs)


def _roots(results: dict[str, tf.Tensor], checks: list[tf.Operation]) -> list[tf.Operation]:
    """The nodes of the effects and of the results, none of which is ready before the checks."""
    with tf.control_dependencies(checks):
        effects = tf.no_op(graphs.EFFECTS)
    with tf.control_dependencies([effects]):
        return [
            effects,
            *(tf.raw_ops.Identity(input=x, name=name).op for name, x in results.items()),
        ]
