"""A leaf as one graph for many records: with a lane for each, or else with a loop over them."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import attrs
import numpy as np
import tensorflow as tf

from fedcontract.fusion.records import as_shares, replaced
from fedcontract.ir.failures import LeafError
from fedcontract.ir.intrinsics import SEED
from fedcontract.ir.leaves import Reach
from fedcontract.ir.shares import Shares
from fedcontract.tensorflow.errors import leaf_error
from fedcontract.tensorflow.records.flat import flattened
from fedcontract.tensorflow.records.lanes import in_lanes
from fedcontract.tensorflow.specs import borrowed, call, concrete, spec_of, viewed
from fedcontract.tensorflow.stored.graphs import GraphDef
from fedcontract.tensorflow.stored.signature import arguments_of, results_of
from fedcontract.types.algebra import FunctionType, TensorType
from fedcontract.types.parts import Array
from fedcontract.types.source import Source

_log = logging.getLogger("fedcontract")


class GraphLeaf(Protocol):
    """The part of a `TensorFlowLeaf` that is needed here."""

    @property
    def name(self) -> str: ...
    @property
    def type_signature(self) -> FunctionType: ...
    @property
    def source(self) -> Source | None: ...
    def graph(self) -> GraphDef: ...
    def ops(self) -> Mapping[str, Reach]: ...
    def run(self, parts: Sequence[Any], seed: Any) -> list[Any]: ...
    def inline(self, parts: Sequence[Any], seed: Any, *, tuned: bool) -> Sequence[tf.Tensor]: ...
    def remade(self, type_signature: FunctionType, payload: bytes) -> GraphLeaf: ...


def over_records(leaf: GraphLeaf, varying: Sequence[bool], count: int) -> OverRecords | None:
    """The fastest way that a leaf's graph and types allow, or None if it must run by itself."""
    arguments, results = arguments_of(leaf.type_signature), results_of(leaf.type_signature)
    if not results or not all(isinstance(x, TensorType) for x in (arguments | results).values()):
        return None
    is_known = all(spec_of(x).shape.is_fully_defined() for x in results.values())
    # A graph with an effect could leave something for the next record, and would repeat it if the
    # call had to be made again.
    if not is_known or set(leaf.ops().values()) != {"pure"}:
        return None
    body, widths, has_lanes, varying = leaf, [1] * len(results), False, [*varying, True]
    # Where a step fails, the leaf still runs in the way that was reached before it.
    with contextlib.suppress(Exception):
        flat = flattened(leaf.graph(), leaf.type_signature)
        try:
            body, has_lanes = leaf.remade(*in_lanes(flat, varying, count).stored()), True
        except Exception:
            body = leaf.remade(*flat.stored())
        widths = list(flat.widths)
    _log.debug("records: %s runs %s", leaf.name, "in lanes" if has_lanes else "in a loop")
    function = _at_once(body) if has_lanes else _in_a_loop(body, varying)
    return OverRecords(leaf, function, has_lanes, varying, count, widths)


def _at_once(body: GraphLeaf) -> Any:
    specs = list(map(spec_of, arguments_of(body.type_signature).values()))
    return concrete(lambda *parts: body.inline(parts, None, tuned=True), specs)


def _in_a_loop(body: GraphLeaf, varying: Sequence[bool]) -> Any:
    """A function that runs a leaf for each row of the varying arguments, with the seeds last.

    A leaf that was remade declares its seed as an argument, and any other does not.
    """
    declared = list(map(spec_of, arguments_of(body.type_signature).values()))
    results = list(map(spec_of, results_of(body.type_signature).values()))

    def loop(*tensors: tf.Tensor) -> Any:
        def step(own: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            parts = replaced(tensors, varying, own)
            # On one record, oneDNN's kernels take several times as long for a convolution.
            return list(body.inline(parts[: len(declared)], parts[-1], tuned=False))

        columns = list(itertools.compress(tensors, varying))
        return tf.map_fn(step, columns, parallel_iterations=1, fn_output_signature=results)

    specs = [
        tf.TensorSpec(tf.TensorShape([None] * varies).concatenate(spec.shape), spec.dtype)
        for spec, varies in zip([*declared, spec_of(SEED)], varying, strict=False)
    ]
    return concrete(loop, specs)


@attrs.frozen(eq=False)
class OverRecords:
    """What `Leaf.for_records` returns. `widths` are those of `Flat`."""

    leaf: GraphLeaf
    function: Any
    has_lanes: bool
    varying: Sequence[bool]
    count: int
    widths: Sequence[int]

    def __call__(self, parts: Sequence[Any], seeds: Any, rows: Array) -> list[Shares]:
        inputs = [*parts, np.zeros(self.count, np.int64) if seeds is None else seeds]
        if not self.has_lanes:
            return as_shares(self._run(self._picked(inputs, rows)), self.widths)
        *results, has_passed = (output[rows] for output in self._run(inputs))
        if not has_passed.all():
            *record, seed = self._picked(inputs, rows[np.argmin(has_passed)])
            self.leaf.run(record, seed)  # It raises the error in the graph's own words.
            raise LeafError(f"A record fails a check in {self.leaf.name}.")
        return as_shares(results, self.widths)

    def _picked(self, inputs: Sequence[Array], rows: Any) -> list[Array]:
        columns = itertools.compress(inputs, self.varying)
        return replaced(inputs, self.varying, (column[rows, ...] for column in columns))

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            return list(map(viewed, call(self.function, list(map(borrowed, inputs)))))
        except tf.errors.OpError as error:
            raise leaf_error(error, self.leaf.source) from error
