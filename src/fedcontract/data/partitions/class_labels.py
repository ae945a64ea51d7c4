"""The class of each example, named so that a training set and a test set agree."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from fedcontract.data.partitions.schemes import Classes
from fedcontract.data.spellings import value_key
from fedcontract.types.dtypes import is_float
from fedcontract.types.parts import Array
from fedcontract.types.source import explain

_NUMBERED = re.compile(r"(?:class|label)?[ _]?(0|[1-9][0-9]*)", re.IGNORECASE)


@attrs.frozen(eq=False)
class Labels:
    """Example `i` has the class `found[codes[i]]`. A scheme deals shares for all of `classes`."""

    found: Classes
    codes: Array
    classes: Classes

    @classmethod
    def of(cls, labels: Any, count: int, classes: Iterable[Any] | None) -> Labels:
        """Read labels that are numbers, text or one-hot rows. `classes` lists all, if known."""
        values, width = _one_each(np.asarray(labels), count)
        distinct, codes = np.unique(values, return_inverse=True)
        distinct, merged = _one_spelling(distinct)
        found, codes = _names(distinct), merged[codes]
        if classes is None:
            return cls(found, codes, _completed(found, width))
        known = _ordered(_names(_one_spelling(np.unique(np.asarray(list(classes))))[0]))
        for name in set(found).difference(known):
            raise ValueError(explain(f"The label {name!r} is not among classes, {known!r:.300}."))
        return cls(found, codes, known)

    def among(self, other: Labels) -> Labels:
        """These labels with the other's classes, unless the two have none in common."""
        if self.classes == other.classes or set(self.found).isdisjoint(other.classes):
            return self
        return attrs.evolve(self, classes=other.classes)

    def rows_by_class(self) -> dict[int | str, Array]:
        """The rows of each class that has any."""
        rows = np.split(np.argsort(self.codes, kind="stable"), np.cumsum(np.bincount(self.codes)))
        return dict(zip(self.found, rows, strict=False))


def _one_each(labels: Array, count: int) -> tuple[Array, int]:
    """One label for each example, and the width of one-hot rows or else 0."""
    width = 0
    if labels.shape == (count, 1):
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels, width = labels.argmax(1), labels.shape[1]
    if labels.shape != (count,):
        problem = f"The labels have the shape {labels.shape}, for {count} examples."
        raise ValueError(explain(problem, "Pass labels, with one class for each example."))
    if is_float(labels.dtype):
        odd = labels[(labels != np.round(labels)) | np.isinf(labels)]
        if len(odd):
            problem = f"The scheme needs classes, but one label is {odd[0]}."
            raise ValueError(explain(problem, "Pass labels, with the values put into bins."))
    return labels, width


def _one_spelling(distinct: Array) -> tuple[Array, Array]:
    """Merge labels that differ only in spelling. Returns those left, and each input's index."""
    if distinct.dtype.kind not in "OSUT":
        return distinct, np.arange(len(distinct))
    texts = (x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in distinct)
    keys = [value_key(x) if isinstance(x, str) else x for x in texts]
    return np.unique(np.array(keys, object), return_inverse=True)


def _names(distinct: Array) -> Classes:
    """Names for the classes, such that 3, 3.0, "3" and "class 3" all get the same one."""
    texts = distinct.tolist()
    names = [_name(text) for text in texts]
    return names if len(set(names)) == len(names) else list(map(str, texts))


def _name(label: Any) -> int | str:
    if isinstance(label, int | float) and label == int(label):
        return int(label)
    return int(numbered[1]) if (numbered := _NUMBERED.fullmatch(str(label))) else str(label)


def _ordered(names: Classes) -> Classes:
    return sorted(names) if all(isinstance(name, int) for name in names) else names


def _completed(found: Classes, width: int) -> Classes:
    """The classes found, and the missing numbers between them if they are codes from 0."""
    numbers = [name for name in found if isinstance(name, int)]
    if len(numbers) == len(found) and min(numbers) == 0:
        size = max(max(numbers) + 1, width)
        if size < 2 * len(numbers):
            return list(range(size))
    return _ordered(found)
