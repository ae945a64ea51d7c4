"""Datasets held in arrays, where that changes nothing but the time that they take to read."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from fedcontract.ir.failures import LeafError
from fedcontract.tensorflow.data import pipelines
from fedcontract.tensorflow.data.datasets import DatasetElements
from fedcontract.types.parts import Array, Elements, Listed

BUDGET_BYTES = 2**30
_BYTES_OF_AN_ARRAY = 128


def held(sequences: Sequence[Any]) -> Sequence[Any]:
    """These clients' sequences with no dataset among them, or else as they are."""
    if DatasetElements not in map(type, sequences):
        return sequences
    found = []
    for sequence in sequences:
        if (elements := _held(sequence)) is None:
            return sequences
        found.append(elements)
    return found


def depends_on_budget(sequences: Sequence[Any]) -> bool:
    """Whether `held` might have given these in another form, had other rounds run before."""
    return not {DatasetElements, _Kept}.isdisjoint(map(type, sequences))


class _Kept(Listed):
    """The elements of a dataset for which there was room."""


class _Budget:
    """Nothing is evicted: rounds that cycle over more than fits would then never find anything."""

    def __init__(self) -> None:
        self._used = 0
        self._lock = threading.RLock()  # The collector may release while this thread claims.

    def claim(self, size: int) -> bool:
        with self._lock:
            fits = self._used + size <= BUDGET_BYTES
            self._used += size * fits
            return fits

    def release(self, size: int) -> None:
        with self._lock:
            self._used -= size


_budget = _Budget()
_kept: weakref.WeakKeyDictionary[Any, dict[Any, Listed | None]] = weakref.WeakKeyDictionary()


def _held(sequence: Elements) -> Elements | None:
    if not isinstance(sequence, DatasetElements):
        return sequence
    if (rows := sequence.rows) is not None:
        return rows
    known = _kept.setdefault(sequence.dataset, {})
    if sequence.reading not in known:
        is_repeatable = pipelines.is_repeatable(sequence.dataset)
        known[sequence.reading] = _read(sequence) if is_repeatable else None
    return known[sequence.reading]


def _read(sequence: DatasetElements) -> Listed | None:
    """All the elements, if they fit. One that fails must do so where it is used, if it is used."""
    elements, claimed, kept = [], 0, None
    try:
        for element in sequence:
            if not _budget.claim(size := sum(map(_bytes, element))):
                return None
            claimed += size
            elements.append(element)
        kept = _Kept(elements)
    except (LeafError, TypeError):
        return None
    finally:
        if kept is None:
            _budget.release(claimed)
    weakref.finalize(kept, _budget.release, claimed)
    return kept


def _bytes(array: Array) -> int:
    strings = sum(map(sys.getsizeof, array.flat)) if array.dtype == object else 0
    return _BYTES_OF_AN_ARRAY + array.nbytes + strings
