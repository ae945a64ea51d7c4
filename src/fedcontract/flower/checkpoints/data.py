"""The values that a checkpoint can rebuild with no help from the program."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedcontract.flower.app.records import RECORD_KINDS, RecordDict, State
from fedcontract.flower.checkpoints.leaves import is_leaf

_DICTS = (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
# By the names that checkpoints give them.
MAPPINGS: dict[str, Any] = {x.__name__: x for x in (*_DICTS, RecordDict, State)} | {**RECORD_KINDS}
SEQUENCES: dict[str, Any] = {x.__name__: x for x in (list, tuple, set, collections.deque)}
_DEEPEST = 20


def is_container(value: Any) -> bool:
    """Whether a value is a record, or one of Python's own collections."""
    name = type(value).__name__
    return MAPPINGS.get(name, SEQUENCES.get(name)) is type(value)


def is_data(value: Any, *, with_arrays: bool = True, depth: int = 0) -> bool:
    """Whether a value is a number, text or a leaf, or holds only those, in any containers."""
    if not is_container(value):
        is_scalar = isinstance(value, int | float | str | np.generic | None)
        return is_scalar or (with_arrays and is_leaf(value))
    members = (*value, *value.values()) if isinstance(value, Mapping) else value
    return depth < _DEEPEST and all(
        is_data(member, with_arrays=with_arrays, depth=depth + 1) for member in members
    )
