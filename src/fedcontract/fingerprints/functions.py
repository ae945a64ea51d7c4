"""The settings of a user's Python function: its code, and the plain values that it reads."""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import inspect
import site
import sysconfig
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedcontract.fingerprints.settings import Settings, digest
from fedcontract.types import containers
from fedcontract.types.dtypes import kind_of
from fedcontract.types.source import code_in, is_library

_DEEPEST = 12
_LONGEST_SHOWN = 16
_GROWS_A_LIST = {"append", "extend", "pop"}


def function_settings(function: Any, path: str) -> Settings:
    """The numbers and words that a function reads from outside itself, and a digest of its code.

    It follows calls into the user's other functions and classes. Left out are arrays, which may be
    random first weights; text that may name a file; and what the code assigns to.
    """
    package, known = str(getattr(function, "__module__", "")).partition(".")[0], _Names()
    while True:  # A helper that is found late may read a field of an object that was found early.
        reader = _Reader(package, known)
        reader.read(function, path, 0)
        if reader.names == known:
            return reader.settings | {f"{path}.code": digest(reader.code)}
        known = reader.names


def is_users_code(code: type | types.FunctionType) -> bool:
    """Whether a class or function is the user's, and not Python's or an installed package's."""
    return _Reader("", _Names()).is_own_code(code)


def is_plain(value: Any) -> bool:
    """Whether a value is None, a number, text that is no file's name, or a tuple of them."""
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    if isinstance(value, str):
        return len(value) < 100 and not set(value) & set("/\\.")
    if isinstance(value, int):
        return value.bit_length() <= 128
    is_number = isinstance(value, np.generic) and kind_of(value.dtype) in "biuf"
    return value is None or is_number or isinstance(value, float)


def plain(value: Any) -> Any:
    """Convert a value that passes `is_plain` to JSON data."""
    if isinstance(value, tuple):
        items = list(map(plain, value))
        return items if len(items) <= _LONGEST_SHOWN else digest([repr(items)])
    if isinstance(value, np.generic):
        return float(str(value)) if isinstance(value, np.floating) else value.item()
    return value if isinstance(value, int | str | None) else float(value)


class _Names(NamedTuple):
    """The variables, attributes and keys that code reads and assigns, and whether it has `**`."""

    read: frozenset[str] = frozenset()
    assigned: frozenset[str] = frozenset()
    spreads: bool = False

    def joined(self, other: _Names) -> _Names:
        return _Names(
            self.read | other.read, self.assigned | other.assigned, self.spreads or other.spreads
        )


class _Reader:
    def __init__(self, package: str, names: _Names) -> None:
        self.settings: Settings = {}
        self.code: list[Any] = []
        self.names, self._package = names, package
        self._seen: dict[int, Any] = {}

    def read(self, value: Any, path: str, depth: int) -> None:
        if isinstance(value, list) and self.names.read.isdisjoint(_GROWS_A_LIST):
            value = tuple(tuple(x) if isinstance(x, list) else x for x in value)
        if isinstance(value, enum.Enum):
            self.settings[path] = value.name
        elif is_plain(value):
            # Text may be a password, which must not end up in a checkpoint.
            has_text = any(isinstance(x, str) for x in containers.flatten(value))
            self.settings[path] = digest([repr(plain(value))]) if has_text else plain(value)
        elif id(value) not in self._seen and depth < _DEEPEST:
            self._seen[id(value)] = value  # It stays alive, so that no other object gets its id.
            with contextlib.suppress(Exception):  # An object of the user's may raise anything.
                self._read_inside(value, path, depth + 1)

    def is_own_code(self, code: type | types.FunctionType) -> bool:
        return self._is_own(code.__module__, getattr(inspect.getmodule(code), "__file__", None))

    def _read_inside(self, value: Any, path: str, depth: int) -> None:
        if isinstance(value, dict):
            self._read_members(value, path, depth, every=self.names.spreads)
        elif isinstance(value, types.ModuleType):
            if self._is_own(value.__name__, getattr(value, "__file__", None)):
                self._read_members(vars(value), path, depth)
        elif isinstance(value, functools.partial):
            self.read(value.func, path, depth)
            arguments = {**{str(at): x for at, x in enumerate(value.args)}, **value.keywords}
            self._read_members(arguments, path, depth, every=True)
        elif inspect.isfunction(value) and self._is_own(
            value.__module__, value.__code__.co_filename
        ):
            self._read_function(value, path, depth)
        else:
            if inspect.isroutine(value) or isinstance(value, type | np.ufunc):
                self.settings[path] = getattr(value, "__name__", None)
            for wrapped in ("__wrapped__", "__func__", "__self__", "fget", "func"):
                if (inner := inspect.getattr_static(value, wrapped, None)) is not None:
                    is_slot = inspect.isdatadescriptor(inner)
                    self.read(getattr(value, wrapped) if is_slot else inner, path, depth)
            self._read_object(value, path, depth)

    def _read_object(self, value: Any, path: str, depth: int) -> None:
        kind = value if isinstance(value, type) else type(value)
        for owner in kind.__mro__:
            if self.is_own_code(owner):
                code = {name: x for name, x in vars(owner).items() if hasattr(x, "__get__")}
                self._read_members(code, path, depth, every=True)
                self._read_members(vars(owner), path, depth)
        if hasattr(kind, "extra_repr") and value is not kind:  # PyTorch prints a module's settings.
            self.settings[f"{path}.layers.code"] = digest([repr(value)])
        if value is not kind:
            slots = [*getattr(kind, "__slots__", ()), *getattr(kind, "_fields", ())]
            fields = {name: getattr(value, name, None) for name in self.names.read & set(slots)}
            self._read_members(fields | getattr(value, "__dict__", {}), path, depth)

    def _read_function(self, function: types.FunctionType, path: str, depth: int) -> None:
        names, loaded, code = _analysed(function.__code__)
        self.names, self.code = self.names.joined(names), [*self.code, code]
        outside = {
            name: function.__globals__[name] for name in loaded & function.__globals__.keys()
        }
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        outside |= {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
        parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
        outside |= zip(parameters[::-1], (function.__defaults__ or ())[::-1], strict=False)
        self._read_members(outside | (function.__kwdefaults__ or {}), path, depth, every=True)

    def _read_members(
        self, members: Mapping[Any, Any], path: str, depth: int, *, every: bool = False
    ) -> None:
        """Read only the members that the code names, since unused flags do not matter."""
        names = members.keys() if every else self.names.read.intersection(members)
        for name in sorted(name for name in names if isinstance(name, str)):
            if name not in self.names.assigned:
                self.read(members[name], f"{path}.{name}", depth)

    def _is_own(self, module: str | None, file: str | None) -> bool:
        """Whether code is the user's, and not Python's or that of an installed package."""
        if module in ("__main__", None):
            return True
        if is_library(str(module)) or file is None or file.startswith("<frozen"):
            return False
        return not _is_installed(file) or str(module).partition(".")[0] == self._package


@functools.lru_cache(maxsize=1024)
def _analysed(root: types.CodeType) -> tuple[_Names, frozenset[str], str]:
    """The names in a function's code, the global ones among them, and a digest of that code."""
    stores = ("STORE_GLOBAL", "STORE_DEREF", *["STORE_ATTR"] * (root.co_name != "__init__"))
    steps = [step for code in code_in(root) for step in dis.get_instructions(code)]
    named = [step for step in steps if isinstance(step.argval, str)]
    own = {name for code in code_in(root) for name in code.co_cellvars}
    names = _Names(
        frozenset(step.argval for step in named),
        frozenset(step.argval for step in named if step.opname in stores) - own,
        any(step.opname == "DICT_MERGE" for step in steps),
    )
    pieces: list[Any] = []
    for code in code_in(root):
        constants = (x for x in code.co_consts if not isinstance(x, types.CodeType))
        texts = [sorted(map(repr, x)) if isinstance(x, frozenset) else x for x in constants]
        pieces += [code.co_code, repr(code.co_names), repr(texts)]
    return names, frozenset(x.argval for x in named if x.opname == "LOAD_GLOBAL"), digest(pieces)


@functools.lru_cache(maxsize=1024)
def _is_installed(file: str) -> bool:
    folders = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    return any(map(Path(file).is_relative_to, folders))
