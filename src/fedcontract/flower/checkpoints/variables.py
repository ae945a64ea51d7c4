"""The outer variables in which a program's functions keep things from round to round."""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from fedcontract.fingerprints.functions import is_users_code
from fedcontract.flower.checkpoints.keeper import is_container, is_data
from fedcontract.types.source import code_in

_UNSET = object()


class _Variable(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], None]


class Variables:
    """Those that the functions and classes assign to, and the tables that they may add to.

    `values` is for a `Keeper`. It leaves out what is no data, such as a dataset that has been
    loaded on first use, and tables that hold arrays from the start, which are mostly test data.
    """

    def __init__(self, users: Iterable[Any]) -> None:
        self._variables: dict[str, _Variable] = {}
        self._seen: set[int] = set()
        self.values: dict[str, Any] = {}
        for user in users:
            self._search(user)
        self.read()

    def read(self) -> None:
        """Bring `values` up to date."""
        now = {name: variable.get() for name, variable in self._variables.items()}
        self.values.clear()
        self.values.update({name: value for name, value in now.items() if is_data(value)})

    def write(self) -> None:
        """Give the variables their `values`."""
        for name in self.values.keys() & self._variables.keys():
            self._variables[name].set(self.values[name])

    def _search(self, user: Any) -> None:
        if isinstance(user, functools.partial):
            self._search(user.func)
        elif inspect.ismethod(user):
            self._search(user.__func__)
        elif isinstance(user, type | types.FunctionType) and id(user) not in self._seen:
            self._seen.add(id(user))
            for name, variable, is_assigned in _named_by(user) if is_users_code(user) else ():
                value = variable.get()
                if is_assigned or (is_container(value) and is_data(value, with_arrays=False)):
                    label = f"{user.__qualname__}.{name}"
                    while label in self._variables:  # One function may have made several closures.
                        label += "'"
                    self._variables[label] = variable
                self._search(value)
            for base in getattr(user, "__bases__", ()):
                self._search(base)


def _named_by(user: type | types.FunctionType) -> Iterator[tuple[str, _Variable, bool]]:
    """A class's own members or a function's outer variables, and whether each is assigned to."""
    if isinstance(user, type):
        for name in (x for x, y in vars(user).items() if x[:2] != "__" or inspect.isfunction(y)):
            get = functools.partial(vars(user).get, name)
            yield name, _Variable(get, functools.partial(setattr, user, name)), False
        return
    steps = [step for code in code_in(user.__code__) for step in dis.get_instructions(code)]
    assigned = {x.argval for x in steps if x.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for name in dict.fromkeys(x.argval for x in steps if x.opname.endswith("_GLOBAL")):
        get = functools.partial(user.__globals__.get, name, _UNSET)
        put = functools.partial(user.__globals__.__setitem__, name)
        yield name, _Variable(get, put), name in assigned
    for name, cell in zip(user.__code__.co_freevars, user.__closure__ or (), strict=True):
        put = functools.partial(setattr, cell, "cell_contents")
        yield name, _Variable(functools.partial(_contents, cell), put), name in assigned


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET
