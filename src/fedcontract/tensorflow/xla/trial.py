"""A compiled stage tried on made-up clients, against the same stage run step by step.

XLA's handling of padding has gaps, and it does not notice a shape that fits only a full batch.
The clients depend on types alone, so the verdict is the same in every run and every process.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedcontract.compiler.machine import EagerMachine
from fedcontract.compiler.plan import ClientStage, Slot
from fedcontract.fusion.driver import ChunkError, Program
from fedcontract.fusion.loop import Chunk, ClientLoop
from fedcontract.tensorflow.data.layouts import Layout
from fedcontract.tensorflow.specs import spec_of
from fedcontract.tensorflow.xla.padding import PaddedRows, shape_of
from fedcontract.types.parts import Array, Rows

_CLIENTS = 3
_TOLERANCE = 1e-3


def passes(stage: ClientStage, layouts: Sequence[Layout | None], program: Program) -> bool:
    """Whether the program agrees with the steps. It raises what the steps raise."""
    random = np.random.default_rng(0)
    shared = {slot: _value(random, slot, None, 0) for slot in stage.broadcasts}
    inputs = {
        slot: [_value(random, slot, layout, client) for client in range(_CLIENTS)]
        for slot, layout in zip(stage.inputs, layouts[len(shared) :], strict=True)
    }
    chunk = Chunk(stage, _CLIENTS, shared, inputs)
    expected = ClientLoop(chunk, EagerMachine()).run()
    try:
        found = program(chunk)
    except ChunkError:
        return False
    return all(map(_is_close, [*found[0], *found[1]], [*expected[0], *expected[1]]))


def _value(random: np.random.Generator, slot: Slot, layout: Layout | None, client: int) -> Any:
    if not isinstance(layout, PaddedRows):
        spec = spec_of(slot.type)
        return _array(random, spec, spec.shape, 1 / math.sqrt(max([1, *spec.shape[:-1]])))
    width = layout.width
    sizes = [[width, 1], [max(width - 1, 1)], [(width + 1) // 2, width]][client]
    stops = np.cumsum(sizes if layout.is_ragged else [width] * len(sizes))
    columns = [_array(random, spec_of(row), [stops[-1], *shape_of(row)], 1) for row in layout.rows]
    return Rows(columns, None, np.stack([[0, *stops[:-1]], stops], 1), width)


def _array(random: np.random.Generator, spec: tf.TensorSpec, shape: Any, scale: float) -> Array:
    """Random values in ranges that are valid as labels, rates or variances."""
    values: Array
    if spec.dtype.is_floating:
        values = scale * random.uniform(-1 if len(shape) > 1 else 0, 1, list(shape))
    else:
        values = random.integers(0 if len(shape) else 1, 2, list(shape))
    return np.asarray(values, spec.dtype.as_numpy_dtype)


def _is_close(found: Any, expected: Any) -> bool:
    found, expected = (np.asarray(x, np.float64).reshape(-1) for x in (found, expected))
    if not np.isfinite(expected).all():
        return False
    return bool(np.linalg.norm(found - expected) <= _TOLERANCE * np.linalg.norm(expected) + 1e-5)
