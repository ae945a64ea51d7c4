"""What a Python leaf is given and what it returns.

Both are copied, so a function can write to its arguments and reuse its buffers, and no other
client sees it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from fedcontract.types.algebra import SequenceType, StructType, TensorType, Type
from fedcontract.types.mismatch import field_path, mismatch
from fedcontract.types.parts import Elements, Listed, Rows, in_containers, part_types
from fedcontract.types.values import describe, struct_members, to_array, to_result


@attrs.frozen(eq=False, repr=False)
class SequenceArgument:
    """A sequence as a function sees it: read lazily, any number of times."""

    _is_opaque = True
    _element: Type
    _elements: Elements

    def __iter__(self) -> Iterator[Any]:
        return (to_argument(self._element, parts) for parts in self._elements)

    def __len__(self) -> int:
        if isinstance(self._elements, Rows):
            return len(self._elements.bounds)
        return sum(1 for _ in self._elements)

    def __repr__(self) -> str:
        return f"<sequence of {self._element}>"


def to_argument(declared: Type, parts: Iterable[Any]) -> Any:
    """NumPy values of the function's own, in their containers."""
    values = [
        SequenceArgument(each.element, part) if isinstance(each, SequenceType) else to_result(part)
        for each, part in zip(part_types(declared), parts, strict=True)
    ]
    return in_containers(declared, values)


def from_result(value: Any, declared: Type, path: str = "result") -> list[Any]:
    """The parts of a returned value, or a `TypeError` with the path to the field that differs."""
    where = f"at {path}"
    if isinstance(declared, TensorType):
        return [np.array(to_array(value, declared, where))]
    if isinstance(declared, StructType):
        if value is None and not len(declared):
            return []
        fields = zip(declared.items(), struct_members(value, declared, where), strict=True)
        return [
            part
            for index, ((name, wanted), member) in enumerate(fields)
            for part in from_result(member, wanted, path + field_path(name, index))
        ]
    assert isinstance(declared, SequenceType)
    if not isinstance(value, Iterable) or isinstance(value, Mapping | str | bytes):
        raise mismatch(
            declared, describe(value), where, "Return a list of elements, or yield them."
        )
    elements = enumerate(value)
    return [Listed([from_result(x, declared.element, f"{path}[{index}]") for index, x in elements])]
