"""The settings of a user's Python function: its code, and the plain values that it reads."""

from __future__ import annotations

import dis
import functools
import inspect
import numbers
import site
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedcontract.simulation.settings import Settings, digest
from fedcontract.types.source import is_library


def function_settings(function: Any, path: str) -> Settings:
    """The numbers and words that a function reads from outside itself, and a digest of its code.

    It follows calls into the user's other functions and classes. Arrays are left out, since they
    may be random first weights, and so is text that may be the name of a file.
    """
    reader = _Reader(str(getattr(function, "__module__", "")).partition(".")[0])
    reader.read(function, path, frozenset())
    return reader.settings | {f"{path}.code": digest(reader.code)}


def is_plain(value: Any) -> bool:
    """Whether a value is a number, a word, None, or a short tuple of them."""
    if isinstance(value, tuple):
        return len(value) <= 64 and all(map(is_plain, value))
    if isinstance(value, str):
        return value.isidentifier()
    return value is None or isinstance(value, numbers.Real | np.bool_)


def plain(value: Any) -> Any:
    """A value that `is_plain`, as JSON holds it."""
    if isinstance(value, tuple):
        return list(map(plain, value))
    if isinstance(value, np.generic):
        return float(str(value)) if isinstance(value, np.floating) else value.item()
    return value if isinstance(value, int | str | None) else float(value)


class _Reader:
    def __init__(self, package: str) -> None:
        self.settings: Settings = {}
        self.code: list[Any] = []
        self._package = package
        self._seen: dict[tuple[int, frozenset[str]], Any] = {}

    def read(self, value: Any, path: str, used: frozenset[str]) -> None:
        """Of an object's members, only those are read whose names are `used` by the code."""
        if is_plain(value):
            self.settings[path] = plain(value)
            return
        key = id(value), frozenset() if inspect.isfunction(value) else used
        if key in self._seen:
            return
        self._seen[key] = value  # It stays alive, so that its id is not given to another.
        if inspect.isfunction(value):
            self._read_function(value, path)
        elif inspect.ismethod(value):
            self.read(value.__func__, path, used)
            self.read(value.__self__, path, used)
        elif isinstance(value, functools.partial):
            self.read(value.func, path, used)
            for name, argument in (*enumerate(value.args), *value.keywords.items()):
                self.read(argument, f"{path}.{name}", used | _names_read_by(value.func))
        elif isinstance(value, dict):
            self._read_members(value, path, used)
        elif isinstance(value, types.ModuleType):
            if self._is_own(value.__name__, getattr(value, "__file__", None)):
                self._read_members(vars(value), path, used)
        else:
            self._read_object(value, path, used)

    def _read_object(self, value: Any, path: str, used: frozenset[str]) -> None:
        for owner in (value if isinstance(value, type) else type(value)).__mro__:
            members = vars(owner)
            methods = [x for x in members.values() if inspect.isfunction(x) and self._wrote(x)]
            for method in methods:
                self.read(method, f"{path}.{method.__name__}", used)
                used |= _names_read_by(method)
            if self._is_own(owner.__module__, getattr(inspect.getmodule(owner), "__file__", None)):
                self._read_members(members, path, used)
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            self._read_members(value._asdict(), path, used)
        elif not isinstance(value, type):
            self._read_members(getattr(value, "__dict__", {}), path, used)

    def _read_members(self, members: Mapping[Any, Any], path: str, used: frozenset[str]) -> None:
        for name in sorted(used.intersection(members)):
            self.read(members[name], f"{path}.{name}", used)

    def _read_function(self, function: types.FunctionType, path: str) -> None:
        if hasattr(function, "__wrapped__"):
            self.read(function.__wrapped__, path, frozenset())
        if not self._wrote(function):
            return
        for code in _code_in(function.__code__):
            constants = (x for x in code.co_consts if not isinstance(x, types.CodeType))
            texts = (sorted(map(repr, x)) if isinstance(x, frozenset) else x for x in constants)
            self.code += [code.co_code, repr(code.co_names), repr(list(texts))]
        used = _names_read_by(function)
        loaded = {x.argval for x in _instructions(function) if x.opname == "LOAD_GLOBAL"}
        outside = {name: x for name, x in function.__globals__.items() if name in loaded}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        outside |= {name: x.cell_contents for name, x in cells if x != types.CellType()}
        self._read_members(outside, path, used)
        for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
            if parameter.default is not parameter.empty:
                self.read(parameter.default, f"{path}.{name}", used)

    def _wrote(self, function: types.FunctionType) -> bool:
        return self._is_own(function.__globals__.get("__name__", ""), function.__code__.co_filename)

    def _is_own(self, module: str, file: str | None) -> bool:
        """Whether code is the user's, and not Python's or that of an installed package."""
        if module == "__main__":
            return True
        if is_library(module) or file is None or file.startswith("<frozen"):
            return False
        is_installed = any(map(Path(file).is_relative_to, _installed()))
        return not is_installed or module.partition(".")[0] == self._package


def _names_read_by(function: Any) -> frozenset[str]:
    """The variables, attributes and keys that code mentions. One that it assigns is no setting."""
    if not inspect.isfunction(function):
        return frozenset()
    read, assigned = set[str](), set[str]()
    for step in _instructions(function):
        if isinstance(step.argval, str):
            is_assigned = step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
            (assigned if is_assigned else read).add(step.argval)
    return frozenset(read - assigned)


def _instructions(function: types.FunctionType) -> Iterator[dis.Instruction]:
    return (step for code in _code_in(function.__code__) for step in dis.get_instructions(code))


def _code_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_in(constant)


@functools.cache
def _installed() -> list[str]:
    return [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
