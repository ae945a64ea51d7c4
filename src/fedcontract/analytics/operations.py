"""The operators and functions that a formula may use, on numbers, conditions and categories.

Each is elementwise, so it serves one traced row, a traced table and NumPy's arrays alike.
"""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.analytics.variables import GAP, RARE

CONTRASTS = ("Treatment", "Sum", "Helmert", "Diff", "Poly")


class Unsupported(Exception):
    """The reason why a part of an expression cannot be used."""


@attrs.frozen(eq=False)
class Category:
    """A categorical value: its position among the levels, `GAP`, or `RARE` for any other level."""

    position: Any
    levels: tuple[Any, ...]
    contrast: Any = None

    @property
    def is_boolean(self) -> bool:
        return all(type(level) is bool for level in self.levels)

    def mapped(self, values: Any, *, gap: Any, rare: Any) -> Any:
        """The entry of `values` for the level, in the dtype of `values`."""
        values = np.asarray(values)
        others = np.empty(2, values.dtype)
        others[[RARE, GAP]] = rare, gap
        return arrays.take(np.concatenate([others, values]), self.position + 2)

    def with_levels(self, levels: tuple[Any, ...]) -> Category:
        """The same value among other levels."""
        positions = {level: position for position, level in enumerate(levels)}
        moved = np.array([positions.get(level, RARE) for level in self.levels], np.int32)
        return Category(self.mapped(moved, gap=GAP, rare=RARE), levels, self.contrast)


def all_given(values: Iterable[Any]) -> Any:
    """Whether a row has no gap in any of some values."""
    each = [x.position != GAP if isinstance(x, Category) else x == x for x in values]
    return functools.reduce(operator.and_, each) if each else np.True_


def _is_condition(value: Any) -> bool:
    if isinstance(value, Category | str | bytes | tuple | None):
        return False
    return bool(arrays.type_of(value).dtype == np.bool_)


def _is_boolean(value: Any) -> bool:
    return value.is_boolean if isinstance(value, Category) else _is_condition(value)


def _as_category(condition: Any) -> Category:
    return Category(arrays.cast(condition, np.int32), (False, True))


def as_factor(value: Any) -> Any:
    """A `Category` for a category or a condition, and otherwise a float64."""
    if _is_condition(value):
        return _as_category(value)
    return value if isinstance(value, Category) else as_number(value)


def as_number(value: Any) -> Any:
    """A float64, which is NaN for a gap."""
    if isinstance(value, Category):
        if any(isinstance(level, str) for level in value.levels):
            raise Unsupported(f"it needs numbers, and finds text such as {value.levels[0]!r:.60}")
        return value.mapped(np.array(value.levels, np.float64), gap=np.nan, rare=np.inf)
    if isinstance(value, str | bytes | tuple | complex | None):
        raise Unsupported(f"it needs a number in place of {value!r:.60}")
    return np.float64(value) if isinstance(value, int | float) else arrays.cast(value, np.float64)


def as_condition(value: Any) -> Any:
    """A bool, from a comparison or a column of bools."""
    if not _is_boolean(value):
        raise Unsupported("&, | and ~ need conditions, each in brackets, as in (a > 1) & (b > 1)")
    return as_number(value) == 1 if isinstance(value, Category) else value


def compared(compare: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """As in pandas, a gap is unequal to everything, and neither less nor greater."""
    if isinstance(left, str) and isinstance(right, Category):
        return compared(lambda a, b: compare(b, a), right, left)
    if not (isinstance(left, Category) and isinstance(right, str)):
        return compare(as_number(left), as_number(right))
    if right not in left.levels:
        raise Unsupported(f"{right!r:.60} is not among the levels {list(left.levels)!r:.300}")
    if compare("a", "b") != compare("b", "a"):
        raise Unsupported("text can be compared only with == and !=")
    return compare(left.position, left.levels.index(right))


def categorical(data: Any, contrast: Any = None, levels: Any = None) -> Category:
    """A formula's `C`."""
    category = _as_category(data) if _is_condition(data) else data
    if isinstance(contrast, str | list | tuple | int | float):
        raise Unsupported(f"the contrast must be one of {', '.join(CONTRASTS)}")
    if levels is not None:
        if not isinstance(levels, list | tuple) or len(set(levels)) < len(levels):
            raise Unsupported("levels must be a list of different constants")
        if isinstance(category, Category):
            category = category.with_levels(tuple(levels))
        else:
            category = _among(as_number(data), tuple(levels))
    if not isinstance(category, Category):
        raise Unsupported("the levels of a computed number must be listed, as levels=[1, 2, 3]")
    return attrs.evolve(category, contrast=contrast)


def _among(number: Any, levels: tuple[Any, ...]) -> Category:
    position = arrays.where(number == number, np.int32(RARE), np.int32(GAP))
    for index, level in enumerate(levels):
        position = arrays.where(number == as_number(level), np.int32(index), position)
    return Category(position, levels)


def center(moments: tuple[float, float], x: Any) -> Any:
    """Subtract the mean, which is the first of the moments."""
    return as_number(x) - np.float64(moments[0])


def standardize(moments: tuple[float, float], x: Any) -> Any:
    """Subtract the mean, and divide by the standard deviation."""
    return center(moments, x) / np.float64(moments[1])


def _add(left: Any, right: Any) -> Any:
    if _is_boolean(left) and _is_boolean(right):
        raise Unsupported("+ of two conditions is ambiguous. Write a | b, or 1 * a + b to count")
    return as_number(left) + as_number(right)


def _multiply(left: Any, right: Any) -> Any:
    are_conditions = _is_condition(left) and _is_condition(right)
    return left & right if are_conditions else as_number(left) * as_number(right)


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function)(lambda *operands: function(*map(as_number, operands)))


def _is_in(x: Any, values: Any) -> Any:
    if not isinstance(values, tuple) or not values:
        raise Unsupported("isin needs a list of values")
    return functools.reduce(operator.or_, (compared(operator.eq, x, each) for each in values))


def _as_type(x: Any, dtype: Any) -> Any:
    if dtype == "int" and not _is_boolean(x):
        return arrays.sign(as_number(x)) * arrays.floor(arrays.abs(as_number(x)))
    if dtype not in ("int", "float"):
        raise Unsupported("astype takes int or float. For a categorical value, use C")
    return as_number(x)


OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: _add,
    ast.Mult: _multiply,
    ast.Sub: _on_numbers(operator.sub),
    ast.Div: _on_numbers(operator.truediv),
    ast.FloorDiv: _on_numbers(operator.floordiv),
    ast.Mod: _on_numbers(operator.mod),
    ast.Pow: _on_numbers(operator.pow),
    ast.BitAnd: lambda left, right: as_condition(left) & as_condition(right),
    ast.BitOr: lambda left, right: as_condition(left) | as_condition(right),
}
COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_NUMERIC: dict[str, Callable[..., Any]] = {
    "np.log": arrays.log,
    "np.log2": lambda x, /: arrays.log(x) / np.log(2.0),
    "np.log10": lambda x, /: arrays.log(x) / np.log(10.0),
    "np.log1p": lambda x, /: arrays.where(abs(x) < 1e-5, x - x * x / 2, arrays.log(1 + x)),
    "np.exp": arrays.exp,
    "np.sqrt": arrays.sqrt,
    "np.square": lambda x, /: x * x,
    "np.power": operator.pow,
    "abs": arrays.abs,
    "np.abs": arrays.abs,
    "np.sign": arrays.sign,
    "np.floor": arrays.floor,
    "np.ceil": lambda x, /: -arrays.floor(-x),
    "np.round": arrays.round,
    "np.minimum": arrays.minimum,
    "np.maximum": arrays.maximum,
    "np.clip": arrays.clip,
    "np.isnan": lambda x, /: x != x,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "I": lambda x: x,
    "np.where": lambda test, x, y: arrays.where(as_condition(test), as_number(x), as_number(y)),
    **{name: _on_numbers(function) for name, function in _NUMERIC.items()},
}
METHODS: dict[str, Callable[..., Any]] = {"isin": _is_in, "astype": _as_type}
