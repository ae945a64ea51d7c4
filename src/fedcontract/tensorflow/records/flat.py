"""A leaf's work on one record, as a graph with no calls, loops or arithmetic on shapes."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import tensorflow as tf

from fedcontract.tensorflow.specialized.storing import payload_of
from fedcontract.tensorflow.specialized.unrolling import Unroller
from fedcontract.tensorflow.specialized.values import UnknownError
from fedcontract.tensorflow.specs import spec_of
from fedcontract.tensorflow.stored import graphs, reseeding, signature
from fedcontract.types.algebra import FunctionType, StructType, to_type


@attrs.frozen(eq=False)
class Flat:
    """A graph's placeholders, with the seed last, its results, and its ops that may fail.

    `widths` has a number for each part of the leaf's result. It is 2 where `results` holds the
    factors of an outer product in its place, and else 1.
    """

    arguments: Sequence[tf.Tensor]
    results: Sequence[tf.Tensor]
    checks: Sequence[tf.Operation]
    widths: Sequence[int]

    def stored(self) -> tuple[FunctionType, bytes]:
        """The type and the payload of a leaf that runs the graph."""
        sides = (
            StructType([to_type(tf.TensorSpec(x.shape, x.dtype)) for x in side])
            for side in (self.arguments, self.results)
        )
        results = {f"result{at}": x for at, x in enumerate(self.results)}
        with self.arguments[0].graph.as_default():
            payload = payload_of([x.op.name for x in self.arguments], results, self.checks)
        return FunctionType(*sides), payload


def flattened(graph: graphs.GraphDef, declared: FunctionType) -> Flat:
    """A stored graph, unrolled. It raises if a size is unknown, or a branch depends on values."""
    specs = {name: spec_of(part) for name, part in signature.arguments_of(declared).items()}
    specs[reseeding.SEED] = tf.TensorSpec([], tf.int64)
    wanted = signature.results_of(declared)
    if not all(spec.shape.is_fully_defined() for spec in specs.values()):
        raise UnknownError
    reseeding.reseed(graph)
    with tf.Graph().as_default():
        arguments = placeholders(list(specs.values()))
        unroller = Unroller(graph, tunes_convolutions=False)
        outputs = unroller.run(dict(zip(specs, arguments, strict=True)), list(wanted))
        checked = map(signature.as_declared, outputs, wanted.values(), wanted)
        groups = list(map(_factors, checked))
    results = [tensor for group in groups for tensor in group]
    return Flat(arguments, results, unroller.checks, list(map(len, groups)))


def placeholders(specs: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
    """The arguments of a leaf, in the default graph."""
    return [tf.compat.v1.placeholder(x.dtype, x.shape, f"arg{at}") for at, x in enumerate(specs)]


def _factors(result: tf.Tensor) -> list[tf.Tensor]:
    """Two rows or columns if a result is their outer product, as a dense layer's gradient is."""
    op = result.op
    if op.type != "MatMul" or result.dtype not in (tf.float32, tf.float64):
        return [result]
    if [x.shape.num_elements() for x in op.inputs] != result.shape.as_list() or 0 in result.shape:
        return [result]
    return list(op.inputs)
