"""A table's rows as numeric pairs `(x, y)`, which remember the names behind their numbers."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.data.batching import batches
from fedcontract.data.in_memory import ArrayClientData
from fedcontract.data.spellings import find_name, value_key
from fedcontract.data.tables.columns import conformed
from fedcontract.types.parts import Array, Batches
from fedcontract.types.source import explain, type_error

_AS_TEXT = "If it is text in both, read both with dtype={{{!r}: str}}."
_UNKNOWN = "Remove those rows, or correct the value: a model has no place for it."


@attrs.frozen
class Coding:
    """What the numbers in pairs `(x, y)` stand for."""

    # For each entry of x, its column and, if it is one-hot, its value.
    features: tuple[tuple[str, str | None], ...]
    targets: tuple[str, ...]
    classes: tuple[str, ...] | None
    label_dtype: np.dtype[Any]
    # The columns in which each spelling is a value of its own.
    verbatim: frozenset[str] = frozenset()
    # The features with nothing but gaps, which may be numbers or text in another table.
    empty: frozenset[str] = frozenset()
    # The fill for each feature whose only text is "None", for when another table has numbers there.
    fills: tuple[tuple[str, float], ...] = ()

    def recode(self, pairs: tuple[Array, Array], rows: Any, other: Coding) -> tuple[Array, Array]:
        """Convert pairs to another coding, which must know the values in the given rows."""
        x, y = self._x_as(pairs[0], rows, other), self._y_as(pairs[1], rows, other)
        return x, conformed(y, other.label_dtype)

    @property
    def _columns(self) -> list[str]:
        return sorted({column for column, _ in self.features} | self.empty)

    def _key(self, column: str, value: str | None) -> tuple[str, str | None]:
        return column, value if value is None or column in self.verbatim else value_key(value)

    def _x_as(self, x: Array, rows: Any, other: Coding) -> Array:
        theirs = _paired("features", self._columns, other._columns)
        places = collections.defaultdict(list)
        for at, feature in enumerate(other.features):
            places[other._key(*feature)].append(at)
        recoded = np.zeros((len(x), len(other.features)), x.dtype)
        unfilled = {column for column, value in other.features if value is None}
        # A column that x names twice counts once.
        for (column, value), at in {entry: at for at, entry in enumerate(self.features)}.items():
            key = other._key(theirs[column], value)
            if key in places:
                recoded[:, places[key]] += x[:, at, None]
                unfilled.discard(key[0])
            elif value is None and column not in self.empty:
                unfilled.add(key[0])
            elif value is not None and key[0] not in unfilled and x[rows, at].any():
                known = [known for name, known in other.features if name == key[0]]
                problem = f"The category {value!r} of {column!r} is not among {known!r:.300}."
                raise ValueError(explain(problem, _UNKNOWN))
        for column, fill in self.fills:
            if theirs[column] in unfilled:
                recoded[:, places[theirs[column], None]] = fill
                unfilled.remove(theirs[column])
        for column in unfilled:
            problem = f"The feature {column!r} is numbers in one table and categories in the other."
            raise ValueError(explain(problem, _AS_TEXT.format(column)))
        return recoded

    def _y_as(self, y: Array, rows: Any, other: Coding) -> Array:
        if (self.classes is None) != (other.classes is None):
            problem = (
                f"The label {self.targets[0]!r} is numbers in one table and the classes "
                f"{self.classes or other.classes!r:.300} in the other."
            )
            raise ValueError(explain(problem, _AS_TEXT.format(self.targets[0])))
        if len(self.targets) > 1 or len(other.targets) > 1:
            theirs = list(_paired("labels", self.targets, other.targets).values())
            return y[:, [theirs.index(name) for name in other.targets]]
        if self.classes is None or other.classes is None:
            return y
        (target,) = other.targets
        places = {other._key(target, name): at for at, name in enumerate(other.classes)}
        codes = np.array([places.get(other._key(target, name), -1) for name in self.classes])
        own = y.astype(np.int64)
        for code in np.intersect1d(own[rows], np.flatnonzero(codes < 0)):
            problem = f"The class {self.classes[code]!r} is not among {other.classes!r:.300}."
            raise ValueError(explain(problem, _UNKNOWN))
        recoded: Array = codes[own].astype(y.dtype)
        return recoded


class Examples(ArrayClientData):
    """Pairs `(x, y)`. `feature_names` names the entries of `x`, and `class_names` a coded `y`."""

    def __init__(self, pairs: tuple[Array, Array], coding: Coding, like: ArrayClientData) -> None:
        super().__init__(pairs, like)
        self._coding = coding

    @property
    def feature_names(self) -> tuple[str, ...]:
        """A column's name for each entry of `x`, or `column=value` for a one-hot entry."""
        features = self._coding.features
        return tuple(name if value is None else f"{name}={value}" for name, value in features)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """The text for which each label stands, or None if the labels were numbers."""
        return self._coding.classes

    def coded_like(self, other: Examples) -> Examples:
        """These examples with the classes and features of another table's, matched by name.

        A class, a category or a column that `other` lacks raises a `ValueError`.
        """
        if not isinstance(other, Examples):
            problem = f"Expected the examples of a table but got {other!r:.100}."
            raise type_error(problem, "Make them with from_table(...).examples(x, y).")
        return self._dealt_like(other)._coded(other._coding)

    def batches_for_client(self, client_id: str, batch_size: int, **options: Any) -> CodedBatches:
        own = super().batches_for_client(client_id, batch_size, **options)
        return CodedBatches(own.element_type, own.rows, self._coding)

    def _coded(self, coding: Coding) -> Examples:
        if coding == self._coding:
            return self
        rows = slice(None) if self._order is None else self._order
        return Examples(self._coding.recode(self._columns, rows, coding), coding, like=self)


@attrs.frozen(eq=False, repr=False)
class CodedBatches(Batches):
    """One client's batches with their coding, so that they can be matched to another table."""

    _coding: Coding

    def _coded(self, coding: Coding) -> CodedBatches:
        if coding == self._coding:
            return self
        x, y = self.rows.columns
        pairs = self._coding.recode((x, y), slice(None), coding)
        rows = attrs.evolve(self.rows, columns=pairs)
        return CodedBatches(batches(pairs, 1).element_type, rows, coding)


def _paired(what: str, own: Sequence[str], others: Sequence[str]) -> dict[str, str]:
    """The other table's name for each column."""
    found = {name: find_name(name, others) or "" for name in own}
    if sorted(found.values()) != sorted(others):
        problem = f"One table's {what} are {list(own)!r:.300}, and the other's {others!r:.300}."
        raise ValueError(explain(problem, "Give both the same columns, in any order."))
    return found
