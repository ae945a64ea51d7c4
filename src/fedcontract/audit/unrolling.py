"""A bound on the work of compiling a stranger's file.

Calls are inlined, so a few functions that each call the next one twice would take for ever.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fedcontract.ir import nodes
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf
from fedcontract.ir.walk import Closure, Site, Walker
from fedcontract.types.algebra import FunctionType, StructType, Type, contains
from fedcontract.types.parts import Array, assemble, part_types

MAX_UNROLLED = 1_000_000


def check_unrolled_size(root: nodes.Body) -> None:
    """Raise a `ValueError` if a computation would be too large with every call inlined."""
    # The compiler refuses a function as the argument, and no blank could stand in for one.
    if not contains(root.type_signature.parameter or StructType([]), FunctionType):
        _Counter().call_with_blanks(Site(None), Closure(root))


class _Counter(Walker):
    """A walk with no values. It counts nodes, and the parts that leaves and intrinsics give."""

    def __init__(self) -> None:
        self._count = 0

    def call(self, site: Site, function: Closure, argument: Any = ()) -> Any:
        self._add(len(function.body.nodes) if isinstance(function.body, nodes.Program) else 1)
        return super().call(Site(None), function, argument)

    def call_with_blanks(self, site: Site, function: Closure) -> None:
        parameter = function.body.type_signature.parameter or StructType([])
        self.call(site, function, assemble(parameter, self._blanks(parameter)))

    def constant(self, site: Site, array: Array) -> None:
        return None

    def arithmetic(self, site: Site, op: Arithmetic, *operands: Any) -> None:
        return None

    def leaf(self, site: Site, leaf: Leaf, parts: Sequence[Any]) -> Sequence[Any]:
        self._add(len(parts))
        return self._blanks(leaf.type_signature.result)

    def _intrinsic(self, site: Site, name: str, result: Type, inputs: Sequence[Any]) -> Any:
        for given in inputs:
            if isinstance(given, Closure):
                self.call_with_blanks(site, given)
        return assemble(result, self._blanks(result))

    def _blanks(self, whole: Type) -> list[None]:
        count = len(part_types(whole))
        self._add(count)
        return [None] * count

    def _add(self, count: int) -> None:
        self._count += count
        if self._count > MAX_UNROLLED:
            raise ValueError(
                f"It is too large to audit: the limit is {MAX_UNROLLED:,} nodes once inlined."
            )
