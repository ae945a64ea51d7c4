"""The five kinds of type, their notation, and building them from shorthand."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import attrs
import numpy as np

from fedcontract.types import dtypes, limits, shorthand
from fedcontract.types.source import type_error


class Placement(enum.Enum):
    """Where a federated value lives."""

    CLIENTS = "CLIENTS"
    SERVER = "SERVER"

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__


CLIENTS = Placement.CLIENTS
SERVER = Placement.SERVER


def checked_placement(placement: object) -> Placement:
    """A user's argument, which must be a placement."""
    if not isinstance(placement, Placement):
        raise type_error(f"Expected CLIENTS or SERVER as the placement, but got {placement!r}.")
    return placement


@attrs.frozen(repr=False)
class Type:
    """The type of a value or of a computation. Types are immutable and hashable."""

    _is_opaque: ClassVar[bool] = True
    _depth: int = attrs.field(init=False, eq=False)
    _size: int = attrs.field(init=False, eq=False)
    _kinds: frozenset[type[Type]] = attrs.field(init=False, eq=False)

    def _initialize(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        depth, size, kinds = 1, 1, frozenset([type(self)])
        if children := self.children():
            depth += max(child._depth for child in children)
            size += sum(child._size for child in children)
            kinds = kinds.union(*{child._kinds for child in children})
            limits.check(depth, size)
        object.__setattr__(self, "_depth", depth)
        object.__setattr__(self, "_size", size)
        object.__setattr__(self, "_kinds", kinds)

    def children(self) -> tuple[Type, ...]:
        """The types directly inside this one."""
        return ()

    def is_assignable_from(self, source_type: Type) -> bool:
        """Whether a value of `source_type` can be used where this type is expected."""
        raise NotImplementedError

    def is_equivalent_to(self, other: Type) -> bool:
        """Whether each of the two types is assignable from the other."""
        return self.is_assignable_from(other) and other.is_assignable_from(self)

    def compact_representation(self) -> str:
        """The type on one line, as `str` gives it."""
        return str(self)

    def formatted_representation(self) -> str:
        """The type with each field of a struct on a line of its own."""
        pieces, depth = [], 0
        for piece in self._notation():
            depth += {"<": 1, ">": -1}.get(piece, 0)
            indent = "\n" + "  " * depth
            spaced = {"<": f"<{indent}", ",": f",{indent}", ">": f"{indent}>"}
            pieces.append(spaced.get(piece, piece))
        return "".join(pieces)

    def _notation(self) -> Iterator[str]:
        raise NotImplementedError

    def __str__(self) -> str:
        return "".join(self._notation())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


def contains(whole: Type, *kinds: type[Type]) -> bool:
    """Whether a type is, or holds at any depth, a type of one of the given classes."""
    return not whole._kinds.isdisjoint(kinds)


@attrs.frozen(repr=False, init=False)
class TensorType(Type):
    """A tensor. A dimension of None is unknown; a shape of None has unknown rank.

    >>> print(TensorType(np.float32, [None, 784]))
    float32[?,784]
    """

    dtype: np.dtype[Any]
    shape: dtypes.Shape

    def __init__(self, dtype: Any, shape: Any = ()) -> None:
        self._initialize(dtype=dtypes.to_dtype(dtype), shape=dtypes.to_shape(shape))

    def is_assignable_from(self, source_type: Type) -> bool:
        return (
            isinstance(source_type, TensorType)
            and self.dtype == source_type.dtype
            and dtypes.shape_covers(self.shape, source_type.shape)
        )

    def _notation(self) -> Iterator[str]:
        yield dtypes.dtype_name(self.dtype)
        if self.shape is None:
            yield "[...]"
        elif self.shape:
            yield f"[{','.join('?' if size is None else str(size) for size in self.shape)}]"


@attrs.frozen(repr=False, init=False)
class StructType(Type):
    """An ordered group of fields, each with or without a name.

    The Python container says what holds the struct's values. It plays no part in equality.

    >>> print(StructType([("count", np.int32), np.float32]))
    <count=int32,float32>
    """

    field_names: tuple[str | None, ...]
    _members: tuple[Type, ...]
    python_container: type | None = attrs.field(eq=False)
    _positions: Mapping[str, int] = attrs.field(eq=False)

    def __init__(self, elements: Iterable[Any], container_type: type | None = None) -> None:
        fields = (
            list(elements.items())
            if isinstance(elements, StructType)
            else shorthand.fields_in(elements)
        )
        members = [spec for _, spec in fields]
        limits.check(1, 1 + len(members))
        if not all(isinstance(member, Type) for member in members):
            limits.check_nesting([(None, member) for member in members], shorthand.members_of)
            known: _Known = {}
            members = [_read(member, known) for member in members]
        names = [name for name, _ in fields if name is not None]
        positions = {name: at for at, (name, _) in enumerate(fields) if name is not None}
        if "" in positions or len(positions) < len(names):
            raise ValueError(f"The names of fields must be distinct and not empty: {names}.")
        self._initialize(
            field_names=tuple(name for name, _ in fields),
            _members=tuple(members),
            python_container=container_type,
            _positions=positions,
        )

    def children(self) -> tuple[Type, ...]:
        return self._members

    def items(self) -> Iterator[tuple[str | None, Type]]:
        """The name and type of each field."""
        return zip(self.field_names, self._members, strict=True)

    def is_assignable_from(self, source_type: Type) -> bool:
        return self is source_type or (
            isinstance(source_type, StructType)
            and len(self) == len(source_type)
            and all(
                given in (None, name) and member.is_assignable_from(other)
                for (name, member), (given, other) in zip(
                    self.items(), source_type.items(), strict=True
                )
            )
        )

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Type]:
        return iter(self._members)

    def __getitem__(self, key: int | str) -> Type:
        if isinstance(key, str) and key not in self._positions:
            raise KeyError(f"{self} has no field {key!r}")
        return self._members[self._positions[key] if isinstance(key, str) else key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "field_names" or name not in self._positions:
            raise AttributeError(f"The struct type has no field {name!r}.")
        return self[name]

    def _notation(self) -> Iterator[str]:
        if not self._members:
            yield "<>"
            return
        for index, (name, member) in enumerate(self.items()):
            yield "," if index else "<"
            if name is not None:
                yield f"{name}="
            yield from member._notation()
        yield ">"


def position_in(struct: StructType, name: str) -> int | None:
    """The index of a struct's field with this name, or None."""
    return struct._positions.get(name)


@attrs.frozen(repr=False, init=False)
class SequenceType(Type):
    """Any number of elements, each a tensor or a struct of tensors.

    >>> print(SequenceType(np.int32))
    int32*
    """

    element: Type

    def __init__(self, element: Any) -> None:
        element = to_type(element)
        if contains(element, SequenceType, FunctionType, FederatedType):
            raise type_error(
                f"The elements of a sequence must be tensors or structs of them, not {element}.",
                "For a sequence on each client, write FederatedType(SequenceType(...), CLIENTS).",
            )
        self._initialize(element=element)

    def children(self) -> tuple[Type, ...]:
        return (self.element,)

    def is_assignable_from(self, source_type: Type) -> bool:
        return isinstance(source_type, SequenceType) and self.element.is_assignable_from(
            source_type.element
        )

    def _notation(self) -> Iterator[str]:
        yield from (*self.element._notation(), "*")


@attrs.frozen(repr=False, init=False)
class FunctionType(Type):
    """A computation, with one parameter or with None.

    >>> print(FunctionType([np.int32, np.int32], np.bool_))
    (<int32,int32> -> bool)
    """

    parameter: Type | None
    result: Type

    def __init__(self, parameter: Any, result: Any) -> None:
        parameter = None if parameter is None else to_type(parameter)
        self._initialize(parameter=parameter, result=to_type(result))

    def children(self) -> tuple[Type, ...]:
        return (self.result,) if self.parameter is None else (self.parameter, self.result)

    def is_assignable_from(self, source_type: Type) -> bool:
        if not isinstance(source_type, FunctionType):
            return False
        if self.parameter is None or source_type.parameter is None:
            takes_the_argument = self.parameter is source_type.parameter
        else:
            takes_the_argument = source_type.parameter.is_assignable_from(self.parameter)
        return takes_the_argument and self.result.is_assignable_from(source_type.result)

    def _notation(self) -> Iterator[str]:
        parameter = () if self.parameter is None else self.parameter._notation()
        yield from ("(", *parameter, " -> ", *self.result._notation(), ")")


@attrs.frozen(repr=False, init=False)
class FederatedType(Type):
    """A value at the server, or one at each client. `all_equal` says that all have the same.

    >>> print(FederatedType(np.float32, CLIENTS), FederatedType(np.float32, SERVER))
    {float32}@CLIENTS float32@SERVER
    """

    member: Type
    placement: Placement
    all_equal: bool

    def __init__(self, member: Any, placement: Placement, all_equal: bool | None = None) -> None:
        member, placement = to_type(member), checked_placement(placement)
        if contains(member, FederatedType, FunctionType):
            raise type_error(
                f"Cannot place {member} at {placement}: "
                "a placed value holds no other placed value and no function."
            )
        all_equal = placement is SERVER or bool(all_equal)
        self._initialize(member=member, placement=placement, all_equal=all_equal)

    def children(self) -> tuple[Type, ...]:
        return (self.member,)

    def is_assignable_from(self, source_type: Type) -> bool:
        return (
            isinstance(source_type, FederatedType)
            and self.placement is source_type.placement
            and (source_type.all_equal or not self.all_equal)
            and self.member.is_assignable_from(source_type.member)
        )

    def _notation(self) -> Iterator[str]:
        member = self.member._notation()
        yield from member if self.all_equal else ("{", *member, "}")
        yield f"@{self.placement}"


def to_type(spec: Any) -> Type:
    """The type that a dtype, a `(dtype, shape)` pair, a spec or a container of them stands for.

    >>> print(to_type({"x": (np.float32, [None, 2]), "y": np.int32}))
    <x=float32[?,2],y=int32>
    """
    if isinstance(spec, Type):
        return spec
    limits.check_nesting(spec, shorthand.members_of)
    return _read(spec, {})


# What has been read, by the id of its spec. The spec is kept, so that no other gets that id.
_Known = dict[int, tuple[Any, Type]]


def _read(spec: Any, known: _Known) -> Type:
    if isinstance(spec, Type):
        return spec
    if id(spec) not in known:
        if (struct := shorthand.as_struct(spec)) is None:
            known[id(spec)] = spec, _read_part(spec)
        else:
            fields = [(name, _read(member, known)) for name, member in struct[0]]
            known[id(spec)] = spec, StructType(fields, struct[1])
    return known[id(spec)][1]


def _read_part(spec: Any) -> Type:
    if (tensor := shorthand.as_tensor(spec)) is not None:
        return TensorType(*tensor)
    if type(spec).__name__ == "DatasetSpec":
        return SequenceType(spec.element_spec)
    raise type_error(
        f"Cannot read {spec!r:.100} as a type.",
        "Give a dtype, a (dtype, shape) pair, a TensorSpec, or a tuple or dict of them.",
    )
