"""The outer variables in which a program's functions keep things from round to round."""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from fedcontract.fingerprints.functions import is_users_code
from fedcontract.flower.checkpoints.data import is_container, is_data
from fedcontract.flower.checkpoints.objects import accessors_of, attributes_of, mark_of
from fedcontract.flower.checkpoints.stateful import Stateful
from fedcontract.types.source import code_in

_UNSET = object()


class _Variable(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], None]


class Variables:
    """Those that the functions assign to, and what they may change in place.

    That is a table, an array, an attribute of an object of the user's own class, a generator, or
    an object with a `state_dict`. `values` is for a `Keeper`, and leaves out anything else, such as
    a dataset that is loaded on first use.
    """

    def __init__(self, users: Iterable[Any]) -> None:
        self._variables: dict[str, _Variable] = {}
        self._seen: set[int] = set()
        self._objects: dict[str, Any] = {}
        # Arrays that are there from the start are mostly test data, so they are saved if changed.
        self._marks: dict[str, object] = {}
        self.values: dict[str, Any] = {}
        for user in users:
            self._search(user)
        self._read(self._variables)

    def read(self) -> None:
        """Bring `values` up to date."""
        now = {name: mark_of(self._variables[name].get()) for name in self._marks}
        self._marks = {k: x for k, x in now.items() if isinstance(x, bytes) and x == self._marks[k]}
        self._read(name for name in self._variables if name not in self._marks)

    def write(self) -> None:
        """Give the variables their `values`."""
        for name in self.values.keys() & self._variables.keys():
            self._variables[name].set(self.values[name])
            self._marks.pop(name, None)

    def _read(self, names: Iterable[str]) -> None:
        now = {name: self._variables[name].get() for name in names}
        self.values.clear()
        self.values.update({name: value for name, value in now.items() if is_data(value)})
        self.values.update(self._objects)

    def _search(self, user: Any) -> None:
        if inspect.ismethod(user):
            self._search(user.__func__)
            self._search(user.__self__)
            return
        if id(user) in self._seen or isinstance(user, Stateful):  # A strategy is saved whole.
            return
        self._seen.add(id(user))
        owner = user if isinstance(user, type | types.FunctionType) else type(user)
        for name, variable, is_assigned in _named_by(user):
            value, label = variable.get(), f"{owner.__qualname__}.{name}"
            while label in self._variables or label in self._objects:
                label += "'"  # One function may have made several closures.
            if accessors_of(value) and not isinstance(value, Stateful):
                self._objects[label] = value
            elif is_data(value) and not is_data(value, with_arrays=False):
                self._variables[label], self._marks[label] = variable, mark_of(value)
            elif is_assigned or (is_container(value) and is_data(value)):
                self._variables[label] = variable
            self._search(value)
        for base in user.__bases__ if isinstance(user, type) else [owner]:
            self._search(base)


def _named_by(user: Any) -> Iterator[tuple[str, _Variable, bool]]:
    """The variables that code or an object has, and whether each may be assigned to."""
    if isinstance(user, functools.partial):
        positional = {str(at): x for at, x in enumerate([user.func, *user.args])}
        for name, value in (positional | user.keywords).items():
            yield name, _Variable(functools.partial(_same, value), _same), False
    elif not isinstance(user, type | types.FunctionType):
        for name in attributes_of(user) or ():
            get = functools.partial(getattr, user, name, _UNSET)
            put = functools.partial(object.__setattr__, user, name)
            yield name, _Variable(get, put), True
    elif is_users_code(user):
        yield from _named_by_code(user)


def _named_by_code(user: type | types.FunctionType) -> Iterator[tuple[str, _Variable, bool]]:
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


def _same(value: Any) -> Any:
    return value


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET
