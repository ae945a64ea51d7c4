"""A second copy of each leaf, made for the usual size of a batch. Other batches take the first."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedcontract.fusion.loop import Chunk
from fedcontract.ir.leaves import Leaf
from fedcontract.tensorflow.fused.machine import GraphMachine
from fedcontract.tensorflow.fused.specializing import is_promising, specialized
from fedcontract.tensorflow.leaf import TensorFlowLeaf
from fedcontract.tensorflow.specs import shaped, spec_of
from fedcontract.tensorflow.stored.signature import arguments_of
from fedcontract.types.parts import Rows, part_types

# The copy takes up to a few seconds. A smaller model, or fewer batches, would not win that back.
_ENOUGH_WEIGHTS, _ENOUGH_BATCHES = 2**14, 16
# Each size takes a graph, and clients or rounds may each have their own. To stop after the first
# few would make a result depend on earlier rounds, so only the sizes that people pick are taken.
_SIZES = {odd << n for odd in (1, 3, 5, 15, 25) for n in range(10) if odd << n <= 512}

_log = logging.getLogger("fedcontract")


def usual_rows(chunk: Chunk) -> int | None:
    """The size of a chunk's batches, if its cohort seems to have enough of them to specialize."""
    weights = sum(x.size for x in chunk.shared.values() if isinstance(x, np.ndarray))
    if weights < _ENOUGH_WEIGHTS or tf.config.get_visible_devices("GPU"):
        return None
    ops = (step.op for step in chunk.stage.step.all_steps())
    if not any(isinstance(op, TensorFlowLeaf) and is_promising(op) for op in ops):
        return None
    columns = [x for x in chunk.inputs.values() if all(isinstance(value, Rows) for value in x)]
    sequences = [rows for column in columns for rows in column]
    sizes = {rows.batch_size for rows in sequences}
    if len(sizes) != 1 or (size := sizes.pop()) not in _SIZES:
        return None
    full = sum(np.count_nonzero(np.diff(rows.bounds) == size) for rows in sequences)
    # A single batch may be all that a client has, and then each client would need its own copy.
    return size if full > chunk.count and full * chunk.peers >= _ENOUGH_BATCHES else None


class SpecializingMachine(GraphMachine):
    """A graph machine whose leaves branch on whether each unknown first dimension is `rows`."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._specialized = functools.cache(functools.partial(specialized, rows=rows))

    def leaf(self, leaf: Leaf, parts: Sequence[Any], seed: Any) -> Sequence[Any]:
        assert isinstance(leaf, TensorFlowLeaf)
        run = super().leaf
        if (special := self._specialized(leaf)) is None:
            return run(leaf, parts, seed)
        _log.debug("fuse: built a copy of %s for batches of %d", leaf.name, self._rows)
        declared = map(spec_of, arguments_of(leaf.type_signature).values())
        arguments = zip(parts, declared, strict=True)
        sizes = [tf.shape(x)[0] for x, spec in arguments if not spec.shape.is_fully_defined()]
        results = tf.cond(
            tf.reduce_all(tf.equal(sizes, self._rows)),
            lambda: run(special, parts, seed),
            lambda: run(leaf, parts, seed),
        )
        pairs = zip(tf.nest.flatten(results), part_types(leaf.type_signature.result), strict=True)
        return [shaped(tensor, spec_of(part).shape) for tensor, part in pairs]
