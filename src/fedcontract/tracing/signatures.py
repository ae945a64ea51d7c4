"""Mapping between a Python function's many parameters and a computation's single one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from fedcontract.types import containers, limits
from fedcontract.types.algebra import StructType, Type, to_type
from fedcontract.types.mismatch import mismatch
from fedcontract.types.source import type_error

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@attrs.frozen
class Definition:
    """A Python function with the type of its parameter, ready to be traced.

    If `spread`, each field of the parameter is an argument of its own.
    """

    function: Callable[..., Any]
    parameter: Type | None
    spread: bool = False
    _takes_names: bool = attrs.field(init=False, repr=False)

    @_takes_names.default
    def _has_the_fields_names(self) -> bool:
        """It is worked out once, since reading a signature takes longer than a small function."""
        whole = self.parameter
        return (
            self.spread and isinstance(whole, StructType) and _takes_by_name(self.function, whole)
        )

    @property
    def name(self) -> str:
        """The function's name."""
        return name_of(self.function)

    @property
    def keyword(self) -> str | None:
        """The name under which the whole argument can be passed."""
        return None if self.spread else next(iter(_positional_names(self.function)), None)

    def call(self, argument: Any) -> Any:
        """Call the function on a traced argument."""
        result = self.run(argument)
        limits.check_value(result)
        return result

    def run(self, argument: Any) -> Any:
        """Like `call`, with no limit on the result's size: a long list may be declared a tensor."""
        if self.parameter is None:
            return self.function()
        if not self.spread:
            return self.function(argument)
        assert isinstance(self.parameter, StructType)
        fields = containers.fields_of(argument)  # A `Value` is no container, but can be unpacked.
        members = list(argument) if fields is None else [member for _, member in fields]
        if not self._takes_names:
            return self.function(*members)
        args, kwargs = _by_name(self.parameter.field_names, members)
        return self.function(*args, **kwargs)


def name_of(function: Callable[..., Any]) -> str:
    """A function's name, or its class's if it has none."""
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def define(function: Callable[..., Any], specs: Sequence[Any]) -> Definition:
    """Match a function's parameters with the types declared for it."""
    types = [to_type(spec) for spec in specs]
    if len(types) <= 1 and _accepts(function, types, {}):
        return Definition(function, types[0] if types else None)
    whole = types[0] if len(types) == 1 else StructType(types)
    if isinstance(whole, StructType):
        return define_spread(function, whole)
    raise _arity_error(function, whole)


def define_spread(function: Callable[..., Any], whole: StructType) -> Definition:
    """Match a function's parameters with the fields of a struct, one each."""
    if not (_takes_by_name(function, whole) or _accepts(function, list(whole), {})):
        raise _arity_error(function, whole)
    if not any(whole.field_names):
        names = [*_positional_names(function), *[None] * len(whole)]
        whole = StructType(list(zip(names, whole, strict=False)))
    return Definition(function, whole, spread=True)


def bind(name: str, parameter: Type | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Combine the arguments of a call into the computation's single argument."""
    if parameter is None:
        if args or kwargs:
            raise type_error(f"{name} takes no argument.")
        return None
    if len(args) == 1 and not kwargs:
        return args[0]
    if isinstance(parameter, StructType):
        later = parameter.field_names[len(args) :]
        if len(args) <= len(parameter) and len(later) == len(kwargs) and set(later) == set(kwargs):
            members = [*args, *(kwargs[str(field)] for field in later)]
            return containers.Struct(zip(parameter.field_names, members, strict=True))
    given = f"{len(args)} positional arguments" + f" and {sorted(kwargs)}" * bool(kwargs)
    raise mismatch(parameter, given, f"in the call of {name}", "Pass one argument for each field.")


def _positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]


def _accepts(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _takes_by_name(function: Callable[..., Any], whole: StructType) -> bool:
    return _accepts(function, *_by_name(whole.field_names, list(whole)))


def _by_name(
    names: Sequence[str | None], members: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Named members as keywords, and the others by position."""
    fields = list(zip(names, members, strict=True))
    args = [member for name, member in fields if name is None]
    kwargs = {name: member for name, member in fields if name is not None}
    return args, kwargs


def _arity_error(function: Callable[..., Any], declared: Type) -> TypeError:
    return type_error(
        f"The parameters of {name_of(function)}{inspect.signature(function)} "
        f"do not match the type {declared}.",
        "Declare one type for each parameter, or one struct type for them all.",
    )
