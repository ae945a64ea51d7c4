"""Importing from an app's folder, in this process and those it starts, without writing to it."""

from __future__ import annotations

import contextlib
import functools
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
            own = {name for name in new if "." not in name and _is_from(folder, name)}
            for name in new:
                if name.partition(".")[0] in own:
                    del sys.modules[name]
            sys.path[:], sys.path_hooks[:] = path, hooks
            _forget_finders(folder)


def _folders() -> list[str]:
    return [entry for entry in sys.path if isinstance(entry, _Entry)]


def _finder_for(entry: str) -> machinery.FileFinder:
    """A path hook for the apps' folders. An environment inside one is not part of the app."""
    is_inside = functools.partial(_is_inside, entry)
    if not Path(entry).is_dir() or "site-packages" in entry or not any(map(is_inside, _folders())):
        raise ImportError(f"{entry} is not part of an app.")
    return machinery.FileFinder(
        entry,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_UncachedLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )


def _forget_finders(folder: str) -> None:
    for entry in list(sys.path_importer_cache):
        if _is_inside(entry, folder):
            del sys.path_importer_cache[entry]


def _is_inside(path: str, folder: str) -> bool:
    return Path(path).absolute().is_relative_to(folder)


def _is_from(folder: str, name: str) -> bool:
    return Path(folder, name).is_dir() or Path(folder, f"{name}.py").is_file()
