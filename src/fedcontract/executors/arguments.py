"""Python arguments as executors' values, and executors' values as Python results."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import attrs

from fedcontract.executors.lazy_data import Deferred, LazyData, LazyElements, LazySequence
from fedcontract.executors.remote import Remote, Roster, roster_covered_by
from fedcontract.fingerprints.arrays import is_shared
from fedcontract.fusion.backend import backends
from fedcontract.ir.failures import ClientError, ClientTypeError, blaming
from fedcontract.ir.intrinsics import sequence_stack
from fedcontract.ir.walk import Origin
from fedcontract.types import containers
from fedcontract.types.algebra import FederatedType, SequenceType, StructType, TensorType, Type
from fedcontract.types.mismatch import field_path, mismatch
from fedcontract.types.parts import (
    Array,
    Batches,
    Elements,
    Examples,
    Listed,
    Records,
    Rows,
    aligned_copy,
    assemble,
    at_clients,
    in_containers,
    is_bulky,
    is_static,
    member_at_position,
    parts_of,
    tensor_types,
)
from fedcontract.types.source import explain
from fedcontract.types.values import (
    FIT_THE_DATA,
    column_order,
    describe,
    struct_members,
    to_array,
    to_batch,
    to_result,
)

_HANDLES = "A handle stands for one client's whole member of a value at CLIENTS."
_BATCH_THEM = "If these are a client's examples, pass simulation.batches(arrays, batch_size).\n  "

_used_up = weakref.WeakSet[Iterator[Any]]()


@attrs.define
class Cohort:
    """The clients of one call, read from its arguments. `keys` is set if they came in mappings.

    `roster` is that of the server which they are connected to, if an argument is a handle. `seed`
    is the call's, if the user gave one, and decides how their data is shuffled.
    """

    count: int | None = None
    keys: list[Hashable] | None = None
    roster: Roster | None = None
    has_handles: bool = False
    seed: Array | None = None

    def ids(self) -> list[str]:
        """Each client's id: its key as text, or its position if the clients came in lists."""
        return [_client_id(key) for key in self.keys or range(self.count or 0)]

    def members(self, value: Any, expected: FederatedType, path: str) -> Sequence[Any]:
        """The clients' members of one argument, in the cohort's order."""
        if hasattr(type(value), "_as_argument"):  # Clients held in arrays, such as a table's.
            value = value._as_argument(expected.member)
        if isinstance(value, Roster):  # It may change at any moment, so it is read once.
            value = value.whole() if self.keys is None else {x: value[x] for x in self.ids()}
        if (roster := roster_covered_by(value)) is not None:
            value = roster.whole(list(value))
        if not (isinstance(value, Mapping) or (_is_series(value) and hasattr(value, "__len__"))):
            way_out = (
                "Pass a list with a value for each client, or a mapping from client id to value."
            )
            raise mismatch(expected, describe(value), _where(path), way_out)
        member = expected.member
        if isinstance(value, Mapping) and isinstance(member, StructType):
            if value and set(value) == set(member.field_names):
                way_out = "These keys are one client's fields. Pass a list of such dicts."
                raise mismatch(expected, describe(value), _where(path), way_out)
        if self.count not in (None, len(value)):
            problem = (
                f"One argument has {self.count} clients, but {path or 'another'} has {len(value)}."
            )
            raise ValueError(explain(problem, "Every argument at CLIENTS needs the same clients."))
        self.count = len(value)
        if not isinstance(value, Mapping):
            return list(value)
        if self.keys is None:
            self.keys = list(value)
            if len(set(self.ids())) < len(self.keys):
                raise ValueError(explain("Two clients have the same id, once written as text."))
        missing = [key for key in self.keys if key not in value]
        if missing:
            problem = f"Client {missing[0]!r} is in one argument, but not in {path or 'another'}."
            raise ValueError(explain(problem, "Every argument at CLIENTS needs the same clients."))
        return [value[key] for key in self.keys]


def from_python(
    value: Any, expected: Type, cohort: Cohort, path: str = "", convert: Any = to_array
) -> Any:
    """A Python argument as nested tuples of parts, or a `TypeError` that names what differs."""
    if isinstance(value, LazyData):
        if isinstance(expected, SequenceType):
            return Deferred(value, functools.partial(_sequence, expected, path, cohort.seed))
        value = value.read()
    if isinstance(value, Remote):
        raise mismatch(expected, "a handle to a client's value", _where(path), _HANDLES)
    match expected:
        case TensorType():
            return convert(value, expected, _where(path))
        case SequenceType():
            return _sequence(expected, path, cohort.seed, value)
        case FederatedType(all_equal=True):
            return from_python(value, expected.member, cohort, path)
        case FederatedType():
            return at_clients(expected, _members(value, expected, cohort, path))
    assert isinstance(expected, StructType)
    return tuple(
        from_python(member, wanted, cohort, path + field_path(name, index), convert)
        for index, ((name, wanted), member) in enumerate(
            zip(expected.items(), struct_members(value, expected, _where(path)), strict=True)
        )
    )


def result_of(tensor: Any) -> Any:
    """A tensor as the user gets it: a copy, unless it is large and sealed against change."""
    if is_shared(tensor):
        return tensor
    # It may be the next call's argument, which each worker would otherwise have to copy.
    return aligned_copy(tensor) if is_bulky(tensor) else to_result(tensor)


def to_python(value: Any, declared: Type, cohort: Cohort) -> Any:
    """A result as NumPy values in their Python containers, sharing no memory that can change."""
    match declared:
        case TensorType():
            return result_of(value)
        case SequenceType(element=element):
            with blaming(Origin(("reading a sequence",))):
                return [in_containers(element, map(to_result, parts)) for parts in value]
        case FederatedType(all_equal=True):
            return to_python(value, declared.member, cohort)
        case FederatedType():
            members = [
                _member_to_python(member_at_position(value, at), declared.member, client, cohort)
                for at, client in enumerate(cohort.ids())
            ]
            if cohort.keys is None:
                return members
            return {key: x for key, x in zip(cohort.keys, members, strict=True) if x is not None}
    assert isinstance(declared, StructType)
    fields = [to_python(*pair, cohort) for pair in zip(value, declared, strict=True)]
    return containers.build(declared.python_container, declared.field_names, fields)


def _members(value: Any, expected: FederatedType, cohort: Cohort, path: str) -> list[Any]:
    """Convert each client's member. The error names every client whose value does not fit."""
    members, converted, failures = cohort.members(value, expected, path), [], []
    for key, member in zip(cohort.keys or range(len(members)), members, strict=True):
        if isinstance(member, Remote):
            converted.append(_handle(member, expected.member, cohort))
            continue
        try:
            converted.append(
                from_python(member, expected.member, cohort, f"{path}[client {key!r}]")
            )
        except Exception as error:  # Reading the user's own iterable may raise anything.
            failures.append((_client_id(key), error))
    if failures:
        raise (ClientTypeError if isinstance(failures[0][1], TypeError) else ClientError)(failures)
    return converted


def _handle(value: Remote, expected: Type, cohort: Cohort) -> Any:
    if value.roster is not None:
        if cohort.roster is not None and cohort.roster is not value.roster:
            problem = "The arguments have the clients of two servers, or of two data sets."
            raise ValueError(explain(problem))
        cohort.roster = value.roster
    cohort.has_handles = True
    return assemble(expected, itertools.repeat(value))


def _member_to_python(value: Any, declared: Type, client: str, cohort: Cohort) -> Any:
    """One client's result. It is None for a client that was left out, and a handle for state."""
    for part in parts_of(value):
        if part is None or isinstance(part, Remote):
            return part
    try:
        return to_python(value, declared, cohort)
    except RuntimeError as error:
        raise ClientError([(client, error)]) from error.__cause__


def _sequence(expected: SequenceType, path: str, seed: Array | None, value: Any) -> Elements:
    elements = _elements(value, expected, path)
    return elements if seed is None else elements.seeded(seed, path)


def _elements(value: Any, expected: SequenceType, path: str) -> Elements:
    if isinstance(value, Batches):
        value = value.shaped_for(expected.element)
        columns = [
            value.rows.columns[index]
            for index in column_order(expected, value.element_type, _where(path))
        ]
        for position, tensor in enumerate(_column_types(expected)):
            if columns[position].dtype != tensor.dtype:
                columns[position] = to_batch(columns[position], tensor, _where(path))
        return Rows(columns, value.rows.order, value.rows.bounds, value.rows.batch_size)
    if isinstance(value, Examples):
        value = value.shaped_for(expected.element)
        with contextlib.suppress(TypeError):  # Row by row, the message is about one example.
            return _records(value.arrays, expected, path)
    if _are_columns(value, expected.element):
        return _records(value, expected, path)
    if isinstance(value, LazySequence):
        order = column_order(expected, value.element_spec, _where(path))
        return LazyElements(value, list(zip(order, _column_types(expected), strict=True)))
    for backend in backends():
        if (adopted := backend.adopt(value, expected, _where(path))) is not None:
            return adopted
    if not _is_series(value):
        way_out = (
            "Pass a list of elements, a tf.data.Dataset, a DataLoader or simulation.batches(...)."
        )
        raise mismatch(expected, describe(value), _where(path), way_out)
    elements = []
    for index, element in enumerate(value):
        try:
            elements.append(
                from_python(element, expected.element, Cohort(), f"{path}[{index}]", to_batch)
            )
        except TypeError as error:
            is_unbatched = hasattr(element, "shape") and isinstance(expected.element, StructType)
            raise TypeError(f"{error}\n  {_BATCH_THEM * is_unbatched}{FIT_THE_DATA}") from None
    if isinstance(value, Iterator):
        _note_use(value, is_empty=not elements, path=path)
    return Listed([parts_of(element) for element in elements])


def _are_columns(value: Any, element: Type) -> bool:
    """Whether a value is a struct of arrays with a row for each element, as `(x, y)` is.

    It cannot be a list of elements, since no array is a struct.
    """
    if not (isinstance(element, StructType) and isinstance(value, tuple | list | dict)):
        return False
    if not (isinstance(value, dict) or any(hasattr(member, "shape") for member in value)):
        return False
    tensors = tensor_types(element)
    ranks = [len(getattr(leaf, "shape", ())) - 1 for leaf in containers.flatten(value)]
    wanted = [len(x.shape or ()) for x in tensors]
    is_alike = len(ranks) == len(wanted) and max(ranks, default=-1) == max(wanted, default=0)
    return is_alike and all(map(is_static, tensors))


def _records(arrays: Any, expected: SequenceType, path: str) -> Records:
    whole = sequence_stack("sequence_stack", expected)
    columns = parts_of(from_python(arrays, whole, Cohort(), path, to_batch))
    if len(counts := set(map(len, columns))) > 1:
        problem = f"The arrays {_where(path) or 'given'} have {sorted(counts)} rows."
        raise ValueError(explain(problem, "Each needs one row for each example."))
    return Records(columns, max(counts, default=0))


def _note_use(iterator: Iterator[Any], *, is_empty: bool, path: str) -> None:
    """Refuse an iterator that an earlier call used up, which would pass for an empty sequence."""
    if is_empty and any(iterator is used for used in _used_up):
        problem = f"The iterator {_where(path) or 'given'} was used up by an earlier call."
        raise ValueError(explain(problem, "Pass a list or a DataLoader, or a new iterator."))
    if not is_empty:
        with contextlib.suppress(TypeError):  # Some built-in iterators take no weak reference.
            _used_up.add(iterator)


@functools.lru_cache(maxsize=256)
def _column_types(sequence: SequenceType) -> list[TensorType]:
    return [TensorType(tensor.dtype, None) for tensor in tensor_types(sequence.element)]


def _is_series(value: Any) -> bool:
    """Whether a value is an ordinary iterable, and not text, a set, a scalar or a dataset."""
    if isinstance(value, Mapping | Set | str | bytes) or hasattr(value, "element_spec"):
        return False
    return isinstance(value, Iterable) and getattr(value, "shape", None) != ()


def _client_id(key: Hashable) -> str:
    return key.decode(errors="backslashreplace") if isinstance(key, bytes) else str(key)


def _where(path: str) -> str:
    return f"at {path.lstrip('.')}" if path else ""
