"""Tracing a function of one number that uses Python's `if`, `min`, `max` or `in`.

The function is run once for each way through it, and `where` chooses among the results. Unlike
AutoGraph, this needs neither TensorFlow nor the function's source.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from fedcontract import arrays

MAX_RUNS = 256


class UsedAsKeyError(TypeError):
    """The number was looked up in a dict or a set, where a traced one would never be found."""


class _Fork(BaseException):
    """Ends a run at a condition that is not decided yet, past any `except Exception`."""


def over_all_branches(function: Callable[[Any], Any], number: Any) -> Any:
    """The float32 result of a function for a traced float32 number."""
    runs = itertools.count(1)

    def follow(*decisions: bool) -> Any:
        if next(runs) > MAX_RUNS:
            raise TypeError("The function has too many branches.")
        remaining = list(decisions)

        def decide(condition: Any) -> bool:
            if not remaining:
                raise _Fork(condition)
            return remaining.pop(0)

        try:
            return arrays.cast(_bare(function(_Number(number, decide))), np.float32)
        except _Fork as fork:
            condition = fork.args[0]
        return arrays.where(condition, follow(*decisions, True), follow(*decisions, False))

    return follow()


class _Number:
    """A traced scalar that asks `decide` whether it is true."""

    __array_ufunc__ = None

    def __init__(self, value: Any, decide: Callable[[Any], bool]) -> None:
        self.value, self.decide = value, decide

    def __bool__(self) -> bool:
        return self.decide(~arrays.equal(arrays.cast(self.value, np.float32), 0.0))

    def __hash__(self) -> NoReturn:
        raise UsedAsKeyError("A schedule cannot look the round up in a dict or a set. Use `if`.")


def _bare(operand: Any) -> Any:
    return operand.value if isinstance(operand, _Number) else operand


def _forwarded(name: str, order: int) -> Callable[..., _Number]:
    def method(*operands: Any) -> _Number:
        result = getattr(operator, name)(*map(_bare, operands[::order]))
        return _Number(result, operands[0].decide)

    return method


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
for _name in (*_BINARY, "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(_Number, f"__{_name}__", _forwarded(_name, 1))
for _name in _BINARY:
    setattr(_Number, f"__r{_name}__", _forwarded(_name, -1))
