"""The Python inside a formula, such as `np.log(dose + 1)`, as arithmetic on a site's rows.

The text is parsed and walked, and never executed.
"""

from __future__ import annotations

import ast
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.analytics import operations
from fedcontract.analytics.operations import (
    COMPARISONS,
    CONTRASTS,
    FUNCTIONS,
    METHODS,
    OPERATORS,
    Category,
    Unsupported,
    all_given,
)
from fedcontract.analytics.variables import GAP
from fedcontract.extras import require

_SCALINGS = ("center", "standardize", "scale")
_ISNAN = ("np.isnan",)
_CONSTANTS = {"np.pi": math.pi, "np.e": math.e, "np.nan": math.nan}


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
            value = operations.as_factor(self._value(self._tree, scope))
        except Unsupported as error:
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
            return operations.as_number(values[self.code])
        except Unsupported as error:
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
            if name in FUNCTIONS or name in _SCALINGS:
                children = children[1:]
            elif name == "C":
                children = list(node.args[:1])
            elif not (isinstance(node.func, ast.Attribute) and node.func.attr in METHODS):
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
                return -operations.as_number(value(operand))
            case ast.UnaryOp(ast.Invert(), operand):
                return ~operations.as_condition(value(operand))
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return OPERATORS[type(op)](value(left), value(right))
            case ast.Compare(left, [comparison], [right]) if type(comparison) in COMPARISONS:
                return operations.compared(COMPARISONS[type(comparison)], value(left), value(right))
            case ast.BinOp(op=ast.BitXor()):
                raise Unsupported("write a power as I(x**2)")
            case ast.Call():
                return self._call(node, scope)
            case ast.BoolOp() | ast.Compare() | ast.UnaryOp(ast.Not()):
                raise Unsupported("join conditions with &, | and ~, as in (a > 1) & (a < 5)")
        raise Unsupported(f"{ast.unparse(node)} is not arithmetic that a site can do")

    def _call(self, call: ast.Call, scope: Scope) -> Any:
        name, value = _name(call.func), functools.partial(self._value, scope=scope)
        # The options of C and astype are not columns, even where they are bare names.
        option = _option if name == "C" or name.endswith(".astype") else value
        first, others = call.args[:1], call.args[1:]
        function: Callable[..., Any]
        if name == "C":
            function = operations.categorical
        elif name in _SCALINGS and first:
            moments = scope.moments[ast.unparse(first[0])]
            function = functools.partial(
                operations.center if name == "center" else operations.standardize, moments
            )
        elif name in FUNCTIONS:
            function = FUNCTIONS[name]
        elif isinstance(call.func, ast.Attribute):
            function, first, others = METHODS[call.func.attr], [call.func.value], call.args
        arguments = [*map(value, first), *map(option, others)]
        if name == "C" and first and (column := _column_named(first[0])):
            arguments[0] = scope.categories[column]
        keywords = {str(keyword.arg): option(keyword.value) for keyword in call.keywords}
        try:
            inspect.signature(function).bind(*arguments, **keywords)
        except TypeError as error:
            raise Unsupported(f"{name} was given the wrong arguments ({error})") from None
        return function(*arguments, **keywords)

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"Cannot use {self.code:.200}: {reason}.") from None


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
    if f"np.{name}" in FUNCTIONS:
        return f"write np.{name} for {name}"
    known = ["C", "Q", *_SCALINGS, *FUNCTIONS, *(f".{method}" for method in METHODS)]
    return f"a site cannot run {name or 'that call'}. It can run {', '.join(known)}"


def _option(node: ast.expr) -> Any:
    """A constant, one of patsy's contrasts, or the name of a type."""
    name = _name(node.func if isinstance(node, ast.Call) else node)
    try:
        if name not in CONTRASTS:
            return name if name and not isinstance(node, ast.Call) else ast.literal_eval(node)
        contrast = getattr(require("patsy", "analytics"), name)
        if not isinstance(node, ast.Call):
            return contrast()
        keywords = {str(x.arg): ast.literal_eval(x.value) for x in node.keywords}
        return contrast(*map(ast.literal_eval, node.args), **keywords)
    except (TypeError, ValueError):
        contrasts = ", ".join(CONTRASTS)
        reason = f"{ast.unparse(node)} must be a constant, or one of {contrasts} with constants"
        raise Unsupported(reason) from None
