"""One record's graph remade for many records at once."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from fedcontract.fusion.records import lanes_pay
from fedcontract.tensorflow.records.flat import Flat, placeholders
from fedcontract.tensorflow.records.rules import RULES, Use, repeated
from fedcontract.tensorflow.specialized.storing import bytes_in, needed
from fedcontract.tensorflow.specialized.values import UnknownError, emit, shape_of

# Each op takes about a millisecond to add and to optimize.
_MOST_OPS = 8000
# With the lanes, this is as many axes as TensorFlow's kernels can broadcast.
_MOST_AXES = 4
_SOURCES = ("Const", "Placeholder", "StatelessRandomGetAlg")


def in_lanes(flat: Flat, varying: Sequence[bool], lanes: int) -> Flat:
    """The graph with an axis of lanes on the varying arguments and on all results.

    No record can make it fail. Instead, one more result says which lanes have passed all checks.
    It raises if an op has no rule, or if a loop over the records would be faster.
    """
    wanted = needed([*(x.op for x in flat.results), *flat.checks])
    ops = [op for op in flat.arguments[0].graph.get_operations() if op in wanted]
    varies = _varying_ops(
        ops, [x.op for x, own in zip(flat.arguments, varying, strict=True) if own]
    )
    own_bytes = bytes_in(x for op in varies for x in op.outputs)
    if not lanes_pay(own_bytes, bytes_in(x for x in flat.arguments if x.op not in varies)):
        raise UnknownError

    def spec_for_all(tensor: tf.Tensor) -> tf.TensorSpec:
        return tf.TensorSpec([lanes] * (tensor.op in varies) + shape_of(tensor), tensor.dtype)

    with tf.Graph().as_default() as graph:
        arguments = placeholders(list(map(spec_for_all, flat.arguments)))
        made = {old.op: [new] for old, new in zip(flat.arguments, arguments, strict=True)}
        flags, checks, may_fail = [tf.ones([lanes], tf.bool)], [], set(flat.checks)
        for op in (op for op in ops if op not in made):
            inputs = [made[x.op][x.value_index] for x in op.inputs]
            if op in varies:
                use = Use(op, inputs, [x.op in varies for x in op.inputs], lanes, flags)
                made[op] = list(RULES[op.type][0](use))
                checks += [x.op for x in made[op] if op in may_fail]
            else:
                made[op] = _as_inferred(copy := emit(op.node_def, inputs))
                checks += [copy] * (op in may_fail)
            shapes = [x.shape for x in map(spec_for_all, op.outputs)]
            if [x.shape for x in made[op]] != shapes or graph.version > _MOST_OPS:
                raise UnknownError
        results = [made[x.op][x.value_index] for x in flat.results]
        pairs = zip(results, flat.results, strict=True)
        results = [new if old.op in varies else repeated(new, lanes) for new, old in pairs]
        return Flat(arguments, [*results, tf.reduce_all(flags, 0)], checks, flat.widths)


def _as_inferred(shared: tf.Operation) -> list[tf.Tensor]:
    """An op's outputs, which fail unless they really have the shapes that were inferred.

    A graph can mislead that inference, and an axis that no rule knows of would move the lanes.
    """
    if shared.type == "Const":
        return list(shared.outputs)
    return [tf.ensure_shape(x, x.shape) for x in shared.outputs]


def _varying_ops(ops: Sequence[tf.Operation], own: Sequence[tf.Operation]) -> set[tf.Operation]:
    """The ops that depend on a record's own arguments. It raises unless each has a rule."""
    varies = set(own)
    for op in (op for op in ops if op.type not in _SOURCES):
        if op.type not in RULES:
            raise UnknownError
        if positions := {at for at, x in enumerate(op.inputs) if x.op in varies}:
            varies.add(op)
            is_allowed = positions <= set(range(len(op.inputs))[RULES[op.type][1]])
            if not is_allowed or any(len(shape_of(x)) > _MOST_AXES for x in op.outputs):
                raise UnknownError
    return varies
