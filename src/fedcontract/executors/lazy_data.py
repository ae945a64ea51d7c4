"""Clients' data that is opened where the client runs, and not where the round is called."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import attrs

from fedcontract.ir.failures import ComputationError, LeafError
from fedcontract.types import containers
from fedcontract.types.algebra import TensorType, Type
from fedcontract.types.parts import Array, Elements
from fedcontract.types.source import user_line
from fedcontract.types.values import to_batch


class OpensData:
    """Marks an executor that wants a simulation's data as `LazyData`."""


@attrs.frozen(eq=False)
class LazyData:
    """An argument that stands for `source.read(client, shuffle_seed)`."""

    source: Any
    client: str
    shuffle_seed: int | None

    def read(self) -> Any:
        """The client's data, as Python values."""
        return self.source.read(self.client, self.shuffle_seed)


@attrs.frozen(eq=False)
class Deferred(Elements):
    """A sequence that has not been read yet. `convert` checks it against the declared type."""

    data: LazyData
    convert: Callable[[Any], Elements]

    def __iter__(self) -> Iterator[Sequence[Array]]:
        return iter(self.opened())

    def opened(self) -> Elements:
        """The sequence itself, or one that fails if the data cannot be read or has another type."""
        try:
            return self.convert(self.data.read())
        except Exception as cause:  # The user's loader may raise anything.
            # The line that is running is the executor's, and would tell the user nothing.
            problem = str(cause).replace(f"\n  {user_line()}", "")
            error = ComputationError(f"Its data did not open. {type(cause).__name__}: {problem}")
            error.__cause__ = cause
            return Unreadable(error)

    def reading(self, source: Any) -> Deferred:
        """The same sequence, from another copy of its source."""
        return Deferred(LazyData(source, self.data.client, self.data.shuffle_seed), self.convert)


@attrs.frozen(eq=False)
class Unreadable(Elements):
    """Data that did not open. It fails where it is used, so that its client is named."""

    error: ComputationError

    def __iter__(self) -> Iterator[Sequence[Array]]:
        raise LeafError(str(self.error)) from self.error.__cause__


@attrs.frozen(eq=False, repr=False)
class LazySequence:
    """An argument too large to hold at once, whose elements are what `make` gives for `indices`."""

    _is_opaque: ClassVar[bool] = True
    element_spec: Type
    make: Callable[[Any], Any]
    indices: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        return map(self.make, self.indices)


@attrs.frozen(eq=False)
class LazyElements(Elements):
    """A `LazySequence`, with the position in its elements and the type of each expected part."""

    sequence: LazySequence
    parts: Sequence[tuple[int, TensorType]]

    def __iter__(self) -> Iterator[Sequence[Array]]:
        for arrays in map(containers.flatten, self.sequence):
            yield [to_batch(arrays[position], tensor) for position, tensor in self.parts]
