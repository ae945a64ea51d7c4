"""Importing from an app's folder, in this process and those it starts, without writing to it."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from importlib import machinery
from pathlib import Path
from typing import Any

from fedcontract.flower.launch import alias


class _Entry(str):
    """An app's folder in `sys.path`. A process that unpickles it gets ready to import the app.

    Workers, and the processes of `multiprocessing` and joblib, are all sent their parent's path
    before anything else. So a data loader's processes get the alias, and no other program does.
    """

    def __reduce__(self) -> tuple[Callable[[str], str], tuple[str]]:
        return add, (str(self),)


class _UncachedLoader(machinery.SourceFileLoader):
    """Writes no `__pycache__`. Turning that off for all modules would slow the app's libraries."""

    def set_data(self, *_: Any, **__: Any) -> None:
        pass


def add(folder: str) -> str:
    """Put a folder first on the import path, with `flwr` as ours, and return its entry there."""
    alias.install()
    if _finder_for not in sys.path_hooks:
        sys.path_hooks.insert(0, _finder_for)
    if folder not in _folders():
        sys.path.insert(0, _Entry(folder))
        _forget_finders(folder)
    return _Entry(folder)


@contextlib.contextmanager
def added(folder: str) -> Iterator[None]:
    """As `add`, for a while. The app's modules are then forgotten."""
    path, hooks, modules = list(sys.path), list(sys.path_hooks), set(sys.modules)
    with alias.installed():
        add(folder)
        try:
            yield
        finally:
            new = sys.modules.keys() - modules
            own = {name for name in new if "." not in name and _is_from(folder, sys.modules[name])}
            for name in new:
                if name.partition(".")[0] in own:
                    del sys.modules[name]
            sys.path[:], sys.path_hooks[:] = path, hooks
            _forget_finders(folder)


def is_apps(path: str, folder: str | os.PathLike[str]) -> bool:
    """Whether a path lies in an app's folder, and not in an environment that is kept there."""
    inner = Path(path).absolute()
    return inner.is_relative_to(folder) and "site-packages" not in inner.relative_to(folder).parts


def _folders() -> list[str]:
    return [entry for entry in sys.path if isinstance(entry, _Entry)]


def _finder_for(entry: str) -> machinery.FileFinder:
    """The path hook for the apps' folders."""
    if not any(is_apps(entry, folder) for folder in _folders()) or not Path(entry).is_dir():
        raise ImportError(f"{entry} is not part of an app.")
    return machinery.FileFinder(
        entry,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_UncachedLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )


def _forget_finders(folder: str) -> None:
    for entry in list(sys.path_importer_cache):
        if is_apps(entry, folder):
            del sys.path_importer_cache[entry]


def _is_from(folder: str, module: object) -> bool:
    if (spec := inspect.getattr_static(module, "__spec__", None)) is None:
        return False
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return any(is_apps(place, folder) for place in places)
