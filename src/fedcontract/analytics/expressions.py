"""The Python inside a formula, such as `np.log(dose + 1)`, as arithmetic on a site's rows.

The text is parsed and walked, and never executed. Everything here is elementwise, so it serves one
traced row, a traced table and NumPy's arrays alike.
"""

from __future__ import annotations

import ast
import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.analytics.variables import GAP, RARE
from fedcontract.extras import require

_CONTRASTS = ("Treatment", "Sum", "Helmert", "Diff", "Poly")
_SCALINGS = ("center", "standardize", "scale")
_ISNAN = ("np.isnan",)
_CONSTANTS = {"np.pi": math.pi, "np.e": math.e, "np.nan": math.nan}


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


@attrs.frozen
class Scope:
    """The columns by themselves and as `C` takes them, and the moments of what is scaled."""

    columns: Mapping[str, Any]
    categories: Mapping[str, Any]
    moments: Mapping[str, tuple[float, float]]


class Expression:
    """One factor of a formula, or an argument that names a column.

    A comparison with a gap is false. But an unknown outcome is not a "no", so an expression that
    `keeps_gaps` is a gap wherever one of its columns is, unless it asks with `np.isnan`.
    """

    def __init__(self, code: str, *, keeps_gaps: bool = False) -> None:
        self.code = code
        try:
            self._tree = ast.parse(code.strip(), mode="eval").body
        except SyntaxError:
            self._refuse('it is not valid Python. Write a name with spaces as Q("my column")')
        self.columns = tuple(dict.fromkeys(self._columns_in(self._tree)))
        if not self.columns:
            self._refuse("it reads no column")
        self._keeps_gaps = keeps_gaps and not (_column_named(self._tree) or self._calls(_ISNAN))

    @classmethod
    def of_argument(cls, text: Any, argument: str) -> Expression:
        """A column's name, which may hold any characters, or a comparison or call of a formula."""
        if not isinstance(text, str):
            raise TypeError(f"{argument} must be a column's name, but is {text!r:.100}.")
        is_code = text.startswith(("np.", "I(", "Q(")) or any(sign in text for sign in "<>=")
        return cls(text if is_code or text.isidentifier() else f"Q({text!r})", keeps_gaps=True)

    @property
    def categorical(self) -> list[str]:
        """The columns that `C` is applied to."""
        given = (call.args[0] for call in self._calls(("C",)))
        return [name for node in given if (name := _column_named(node))]

    @property
    def compared(self) -> Iterator[tuple[str, str]]:
        """Each column in a comparison or an `isin`, with each text in it."""
        for node in ast.walk(self._tree):
            match node:
                case ast.Compare() | ast.Call(ast.Attribute(attr="isin")):
                    constants = [x.value for x in ast.walk(node) if isinstance(x, ast.Constant)]
                    for column in self._columns_in(node):
                        yield from ((column, x) for x in constants if isinstance(x, str))

    @property
    def scaled(self) -> list[Expression]:
        """What is centred or standardised, with the innermost first."""
        return [Expression(ast.unparse(call.args[0])) for call in self._calls(_SCALINGS)][::-1]

    @np.errstate(all="ignore")
    def evaluate(self, scope: Scope) -> Any:
        """A `Category`, or a float64 that is NaN for a gap."""
        try:
            value = self._value(self._tree, scope)
            value = _as_category(value) if _is_condition(value) else _checked(value)
        except _Unsupported as error:
            self._refuse(str(error))
        if not self._keeps_gaps:
            return value
        is_given = all_given(scope.columns[name] for name in self.columns)
        if isinstance(value, Category):
            return attrs.evolve(value, position=arrays.where(is_given, value.position, GAP))
        return arrays.where(is_given, value, np.nan)

    def number_in(self, values: Mapping[str, Any]) -> Any:
        """This expression's entry as a float64, where True and False are 1 and 0."""
        try:
            return _number(values[self.code])
        except _Unsupported as error:
            self._refuse(str(error))

    def _calls(self, names: tuple[str, ...]) -> list[ast.Call]:
        calls = (node for node in ast.walk(self._tree) if isinstance(node, ast.Call))
        return [call for call in calls if _name(call.func) in names and call.args]

    def _columns_in(self, node: ast.AST) -> Iterator[str]:
        children = list(ast.iter_child_nodes(node))
        if name := _column_named(node):
            yield name
            return
        if _name(node) in _CONSTANTS:
            return
        if isinstance(node, ast.Call):
            name = _name(node.func)
            if name in _FUNCTIONS or name in _SCALINGS:
                children = children[1:]
            elif name == "C":
                children = list(node.args[:1])
            elif not (isinstance(node.func, ast.Attribute) and node.func.attr in _METHODS):
                self._refuse(_unknown_function(name))
            elif node.func.attr == "astype":
                children = [node.func]
        for child in children:
            yield from self._columns_in(child)

    def _value(self, node: ast.expr, scope: Scope) -> Any:
        value = functools.partial(self._value, scope=scope)
        if name := _column_named(node):
            return scope.columns[name]
        match node:
            case ast.Constant(constant):
                return constant
            case ast.List(items) | ast.Tuple(items):
                return tuple(map(value, items))
            case ast.Attribute() if _name(node) in _CONSTANTS:
                return _CONSTANTS[_name(node)]
            case ast.UnaryOp(ast.USub(), operand):
                return -_number(value(operand))
            case ast.UnaryOp(ast.Invert(), operand):
                return ~_condition(value(operand))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
                return _compared(_COMPARISONS[type(comparison)], value(left), value(right))
            case ast.BinOp(op=ast.BitXor()):
                raise _Unsupported("write a power as I(x**2)")
            case ast.Call():
                return self._call(node, scope)
            case ast.BoolOp() | ast.Compare() | ast.UnaryOp(ast.Not()):
                raise _Unsupported("join conditions with &, | and ~, as in (a > 1) & (a < 5)")
        raise _Unsupported(f"{ast.unparse(node)} is not arithmetic that a site can do")

    def _call(self, call: ast.Call, scope: Scope) -> Any:
        name, value = _name(call.func), functools.partial(self._value, scope=scope)
        # The options of C and astype are not columns, even where they are bare names.
        option = _option if name == "C" or name.endswith(".astype") else value
        first, others = call.args[:1], call.args[1:]
        function: Callable[..., Any]
        if name == "C":
            function = _categorical
        elif name in _SCALINGS and first:
            moments = scope.moments[ast.unparse(first[0])]
            function = functools.partial(_center if name == "center" else _standardize, moments)
        elif name in _FUNCTIONS:
            function = _FUNCTIONS[name]
        elif isinstance(call.func, ast.Attribute):
            function, first, others = _METHODS[call.func.attr], [call.func.value], call.args
        arguments = [*map(value, first), *map(option, others)]
        if name == "C" and first and (column := _column_named(first[0])):
            arguments[0] = scope.categories[column]
        keywords = {str(keyword.arg): option(keyword.value) for keyword in call.keywords}
        try:
            inspect.signature(function).bind(*arguments, **keywords)
        except TypeError as error:
            raise _Unsupported(f"{name} was given the wrong arguments ({error})") from None
        return function(*arguments, **keywords)

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"Cannot use {self.code:.200}: {reason}.") from None


def all_given(values: Iterable[Any]) -> Any:
    """Whether a row has no gap in any of some values."""
    each = [x.position != GAP if isinstance(x, Category) else x == x for x in values]
    return functools.reduce(operator.and_, each) if each else np.True_


class _Unsupported(Exception):
    """The reason why a part of an expression cannot be used."""


def _name(node: ast.AST) -> str:
    text = ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute) else ""
    return f"np.{text[6:]}" if text.startswith("numpy.") else text


def _column_named(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
            return name
    return None


def _unknown_function(name: str) -> str:
    if name == "offset":
        return "give an offset as the argument offset="
    if name == "strata":
        return "the strata of a Cox model are the sites. Make it a term"
    if name in ("pd.cut", "cut"):
        return "write bands as C(1 * (x > 50) + (x > 65), levels=[0, 1, 2])"
    if name in ("bs", "cr", "cc", "te"):
        return f"the spline {name} is not supported. A knot can be written np.maximum(x - 50, 0)"
    if f"np.{name}" in _FUNCTIONS:
        return f"write np.{name} for {name}"
    known = ["C", "Q", *_SCALINGS, *_FUNCTIONS, *(f".{method}" for method in _METHODS)]
    return f"a site cannot run {name or 'that call'}. It can run {', '.join(known)}"


def _option(node: ast.expr) -> Any:
    """A constant, one of patsy's contrasts, or the name of a type."""
    name = _name(node.func if isinstance(node, ast.Call) else node)
    try:
        if name not in _CONTRASTS:
            return name if name and not isinstance(node, ast.Call) else ast.literal_eval(node)
        contrast = getattr(require("patsy", "analytics"), name)
        if not isinstance(node, ast.Call):
            return contrast()
        keywords = {str(x.arg): ast.literal_eval(x.value) for x in node.keywords}
        return contrast(*map(ast.literal_eval, node.args), **keywords)
    except (TypeError, ValueError):
        contrasts = ", ".join(_CONTRASTS)
        reason = f"{ast.unparse(node)} must be a constant, or one of {contrasts} with constants"
        raise _Unsupported(reason) from None


def _is_condition(value: Any) -> bool:
    if isinstance(value, Category | str | bytes | tuple | None):
        return False
    return bool(arrays.type_of(value).dtype == np.bool_)


def _is_boolean(value: Any) -> bool:
    return value.is_boolean if isinstance(value, Category) else _is_condition(value)


def _as_category(condition: Any) -> Category:
    return Category(arrays.cast(condition, np.int32), (False, True))


def _checked(value: Any) -> Any:
    return value if isinstance(value, Category) else _number(value)


def _number(value: Any) -> Any:
    if isinstance(value, Category):
        if any(isinstance(level, str) for level in value.levels):
            raise _Unsupported(f"it needs numbers, and finds text such as {value.levels[0]!r:.60}")
        return value.mapped(np.array(value.levels, np.float64), gap=np.nan, rare=np.inf)
    if isinstance(value, str | bytes | tuple | complex | None):
        raise _Unsupported(f"it needs a number in place of {value!r:.60}")
    return np.float64(value) if isinstance(value, int | float) else arrays.cast(value, np.float64)


def _condition(value: Any) -> Any:
    if not _is_boolean(value):
        raise _Unsupported("&, | and ~ need conditions, each in brackets, as in (a > 1) & (b > 1)")
    return _number(value) == 1 if isinstance(value, Category) else value


def _compared(compare: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """As in pandas, a gap is unequal to everything, and neither less nor greater."""
    if isinstance(left, str) and isinstance(right, Category):
        return _compared(lambda a, b: compare(b, a), right, left)
    if not (isinstance(left, Category) and isinstance(right, str)):
        return compare(_number(left), _number(right))
    if right not in left.levels:
        raise _Unsupported(f"{right!r:.60} is not among the levels {list(left.levels)!r:.300}")
    if compare("a", "b") != compare("b", "a"):
        raise _Unsupported("text can be compared only with == and !=")
    return compare(left.position, left.levels.index(right))


def _categorical(data: Any, contrast: Any = None, levels: Any = None) -> Category:
    category = _as_category(data) if _is_condition(data) else data
    if isinstance(contrast, str | list | tuple | int | float):
        raise _Unsupported(f"the contrast must be one of {', '.join(_CONTRASTS)}")
    if levels is not None:
        if not isinstance(levels, list | tuple) or len(set(levels)) < len(levels):
            raise _Unsupported("levels must be a list of different constants")
        if isinstance(category, Category):
            category = category.with_levels(tuple(levels))
        else:
            category = _among(_number(data), tuple(levels))
    if not isinstance(category, Category):
        raise _Unsupported("the levels of a computed number must be listed, as levels=[1, 2, 3]")
    return attrs.evolve(category, contrast=contrast)


def _among(number: Any, levels: tuple[Any, ...]) -> Category:
    position = arrays.where(number == number, np.int32(RARE), np.int32(GAP))
    for index, level in enumerate(levels):
        position = arrays.where(number == _number(level), np.int32(index), position)
    return Category(position, levels)


def _center(moments: tuple[float, float], x: Any) -> Any:
    return _number(x) - np.float64(moments[0])


def _standardize(moments: tuple[float, float], x: Any) -> Any:
    return _center(moments, x) / np.float64(moments[1])


def _add(left: Any, right: Any) -> Any:
    if _is_boolean(left) and _is_boolean(right):
        raise _Unsupported("+ of two conditions is ambiguous. Write a | b, or 1 * a + b to count")
    return _number(left) + _number(right)


def _multiply(left: Any, right: Any) -> Any:
    are_conditions = _is_condition(left) and _is_condition(right)
    return left & right if are_conditions else _number(left) * _number(right)


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function)(lambda *operands: function(*map(_number, operands)))


def _is_in(x: Any, values: Any) -> Any:
    if not isinstance(values, tuple) or not values:
        raise _Unsupported("isin needs a list of values")
    return functools.reduce(operator.or_, (_compared(operator.eq, x, each) for each in values))


def _as_type(x: Any, dtype: Any) -> Any:
    if dtype == "int" and not _is_boolean(x):
        return arrays.sign(_number(x)) * arrays.floor(arrays.abs(_number(x)))
    if dtype not in ("int", "float"):
        raise _Unsupported("astype takes int or float. For a categorical value, use C")
    return _number(x)


_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: _add,
    ast.Mult: _multiply,
    ast.Sub: _on_numbers(operator.sub),
    ast.Div: _on_numbers(operator.truediv),
    ast.FloorDiv: _on_numbers(operator.floordiv),
    ast.Mod: _on_numbers(operator.mod),
    ast.Pow: _on_numbers(operator.pow),
    ast.BitAnd: lambda left, right: _condition(left) & _condition(right),
    ast.BitOr: lambda left, right: _condition(left) | _condition(right),
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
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
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "I": lambda x: x,
    "np.where": lambda test, x, y: arrays.where(_condition(test), _number(x), _number(y)),
    **{name: _on_numbers(function) for name, function in _NUMERIC.items()},
}
_METHODS: dict[str, Callable[..., Any]] = {"isin": _is_in, "astype": _as_type}
