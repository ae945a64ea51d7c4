"""Unknown sizes while a function is traced, and the numbers that it computes from them.

PyTorch wraps a `Size` in its `SymInt`, `SymFloat` or `SymBool`, and calls the methods below from
Python and from C++. So no code can learn a size without the trace's knowledge.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.fx.experimental.sym_node  # It gives `SymInt` its operators.

from fedcontract.torch.stored import ops

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)

_PLAIN = "abs add ceil eq floor ge gt le lt mod mul ne neg round sub trunc"
_PREFIXED = "and float max min not or sqrt"
# The op of the format for each method that PyTorch calls.
_METHODS = {
    **{name: name for name in _PLAIN.split()},
    **{f"sym_{name}": name for name in _PREFIXED.split()},
    **dict.fromkeys(("floordiv", "int_floordiv"), "floordiv"),
    **dict.fromkeys(("truediv", "int_truediv", "float_truediv"), "truediv"),
    **dict.fromkeys(("pow", "pow_by_natural", "float_pow"), "pow"),
    "and_": "and",
    "or_": "or",
    "sym_int": "trunc",
}


_ON_SYMBOLS: dict[str, Any] = {
    **{f"fc.{x}": getattr(torch, f"sym_{x}") for x in ("float", "max", "min", "not", "sqrt")},
    "fc.pow": operator.pow,
}


def on_symbols(op: ops.Op, *operands: Any) -> Any:
    """An op about sizes, in a way that leaves them unknown."""
    return _ON_SYMBOLS.get(op.name, op.function)(*operands)


class Judge(Protocol):
    """The trace, which a size asks when Python needs its value."""

    def branch(self, condition: Size) -> bool:
        """The way that this trace takes."""

    def fix(self, size: Size) -> Any:
        """The one value of a size, or an error if it has several."""


class Size:
    """A number with a value in each sample that has one. It joins the graph once it is used."""

    def __init__(
        self, judge: Judge, samples: dict[int, Any], op: str = "", operands: Sequence[Any] = ()
    ) -> None:
        self.judge, self.samples, self.op, self.operands = judge, samples, op, operands
        self.value: int | None = None

    @property
    def hint(self) -> Any:
        """The value in one sample."""
        return next(iter(self.samples.values()), 0)

    def symbol(self) -> Any:
        """The size as PyTorch takes it."""
        classes: Any = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}
        return classes[type(self.hint)](self)

    def apply(self, name: str, *others: Size | None) -> Size:
        """The result of an op of the format. `round` is also given None, for its digits."""
        operands, samples = [self, *filter(None, others)], {}
        function = ops.named(f"fc.{name}").function
        if all(not x.op for x in operands):
            return self._literal(function(*(x.hint for x in operands)))
        for sample in next(x for x in operands if x.op).samples:
            try:
                samples[sample] = function(
                    *(x.samples[sample] if x.op else x.hint for x in operands)
                )
            except (ArithmeticError, KeyError, ValueError):
                continue
        return Size(self.judge, samples, f"fc.{name}", operands)

    def __getattr__(self, name: str) -> Callable[..., Size]:
        if name not in _METHODS:
            raise AttributeError(f"An unknown size has no {name}.")
        return functools.partial(self.apply, _METHODS[name])

    def _literal(self, number: Any) -> Size:
        return Size(self.judge, {0: number})

    wrap_int = wrap_float = wrap_bool = _literal

    def is_int(self) -> bool:
        return type(self.hint) is int

    def is_float(self) -> bool:
        return type(self.hint) is float

    def is_bool(self) -> bool:
        return type(self.hint) is bool

    def _no(self, *_: Any) -> bool:
        return False

    def _yes(self, *_: Any) -> bool:
        return True

    is_nested_int = has_hint = _no
    is_symbolic = _yes
    # PyTorch then makes each comparison in Python a `bool`, which is what its functions take.
    is_constant = is_bool

    def _known_or(self, default: bool) -> bool:
        return default if self.op else bool(self.hint)

    # PyTorch asks in these ways where the default is right for any size, or an op checks again.
    def guard_or_false(self, *_: Any) -> bool:
        return self._known_or(False)

    def guard_or_true(self, *_: Any) -> bool:
        return self._known_or(True)

    statically_known_true, expect_true = guard_or_false, guard_or_true

    def guard_bool(self, *_: Any) -> bool:
        return self.judge.branch(self) if self.op else bool(self.hint)

    def guard_int(self, *_: Any) -> Any:
        return self.judge.fix(self) if self.op else self.hint

    bool_ = guard_size_oblivious = guard_bool
    int_ = guard_float = guard_int

    def maybe_as_int(self) -> int | None:
        return None if self.op else self.hint

    def clone(self) -> Size:
        return self

    def str(self) -> Any:
        return "?" if self.op else repr(self.hint)

    __repr__ = _graph_repr = str
