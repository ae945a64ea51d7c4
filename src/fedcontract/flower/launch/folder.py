"""The folder of a Flower app, as its `pyproject.toml` describes it."""

from __future__ import annotations

import contextlib
import operator
import os
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import attrs

from fedcontract.fingerprints.settings import digest
from fedcontract.flower.app import UserConfig
from fedcontract.flower.clientapp import ClientApp
from fedcontract.flower.common.config import flatten_dict
from fedcontract.flower.launch import imports
from fedcontract.flower.launch.overrides import overridden, read
from fedcontract.flower.server import ServerApp
from fedcontract.toml_files import read_toml

_App = TypeVar("_App")
_FILE = "pyproject.toml"
_COMPONENTS = "tool.flwr.app.components"
_REFERENCE = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


@attrs.frozen
class AppFolder:
    """An app's settings, and the way to its code. Nothing is imported until an app is loaded.

    Loading an app makes `import flwr` mean `fedcontract.flower` in that process: until the end of
    the `imported` block if there is one, and otherwise for good.
    """

    path: Path
    name: str
    version: str
    server_app: str
    client_app: str
    defaults: UserConfig
    federations: Mapping[str, Any]
    dependencies: tuple[str, ...]

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> AppFolder:
        """Read the `pyproject.toml` in a folder. A fault in it is a `ValueError` that names it."""
        folder = Path(path).expanduser().resolve()
        if folder.name == _FILE:
            folder = folder.parent
        if not (file := folder / _FILE).is_file():
            raise FileNotFoundError(f"There is no {_FILE} in {folder}. Name a Flower app's folder.")
        try:
            tables = read_toml(file)
            server_app, client_app = (
                _reference(tables, "serverapp"),
                _reference(tables, "clientapp"),
            )
            return cls(
                folder,
                _text(tables, "project", "name"),
                _text(tables, "project", "version"),
                server_app,
                client_app,
                flatten_dict(_table(tables, "tool.flwr.app.config")),
                _table(tables, "tool.flwr.federations"),
                _dependencies(tables),
            )
        except ValueError as error:
            raise ValueError(f"Cannot use {file}: {error}") from error

    def run_config(self, overrides: Iterable[str] | UserConfig = ()) -> UserConfig:
        """The defaults, changed by a mapping or by the arguments of `--run-config`."""
        changes = overrides if isinstance(overrides, Mapping) else read(overrides, self.defaults)
        try:
            return overridden(self.defaults, changes)
        except ValueError as error:
            raise ValueError(
                f"{error}\n  The run config's defaults are under [tool.flwr.app.config] in {_FILE}."
            ) from error

    def imported(self) -> contextlib.AbstractContextManager[None]:
        """A block in which the app can be loaded, and after which imports are as they were."""
        return imports.added(str(self.path))

    def load_server_app(self) -> ServerApp:
        """Import the app's `ServerApp`."""
        return self._load(self.server_app, ServerApp)

    def load_client_app(self) -> ClientApp:
        """Import the app's `ClientApp`."""
        return self._load(self.client_app, ClientApp)

    def code_digest(self) -> str:
        """A hash of the Python files that can be imported from the folder."""
        return digest(
            piece
            for file in sorted(_python_files(self.path), key=lambda file: file.parts)
            for piece in (
                file.relative_to(self.path).as_posix(),
                file.read_bytes().replace(b"\r\n", b"\n"),
            )
        )

    def _load(self, reference: str, kind: type[_App]) -> _App:
        name, _, attribute = reference.partition(":")
        imports.add(str(self.path))
        top, source = name.partition(".")[0], self.path / "src"
        if _has_module(source, top) and not _has_module(self.path, top):
            imports.add(str(source))
        try:
            module = pkgutil.resolve_name(f"{name}:")
        except ModuleNotFoundError as error:
            error.msg = self._not_found(error, name)
            raise
        try:
            app = operator.attrgetter(attribute)(module)
        except AttributeError:
            raise ImportError(
                f"{_FILE} names {reference}, but {module!r} has no {attribute}."
            ) from None
        if not isinstance(app, kind):
            raise TypeError(f"Expected a {kind.__name__} as {reference} but got {app!r:.100}.")
        return app

    def _not_found(self, error: ModuleNotFoundError, wanted: str) -> str:
        """What to say about a missing module: the app's own, Flower's or a dependency."""
        missing = error.name or ""
        if f"{wanted}.".startswith(f"{missing}."):
            return f"{_FILE} names the module {wanted}, which is not in {self.path}."
        if missing.partition(".")[0] in ("", "flwr", wanted.partition(".")[0]):
            return error.msg
        listed = f" {_FILE} lists {', '.join(self.dependencies)}." if self.dependencies else ""
        return f"{error.msg}. Install the app's dependencies for {sys.executable}.{listed}"


def _table(tables: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    for part in name.split("."):
        if not isinstance(tables := tables.get(part, {}), dict):
            raise ValueError(f"[{name}] must be a table.")
    return tables


def _text(tables: Mapping[str, Any], table: str, key: str) -> str:
    if not isinstance(value := _table(tables, table).get(key), str) or not value:
        raise ValueError(f"[{table}] needs a {key}, as text in quotes.")
    return value


def _reference(tables: Mapping[str, Any], key: str) -> str:
    if not _REFERENCE.fullmatch(reference := _text(tables, _COMPONENTS, key).strip()):
        raise ValueError(f'{key} must be like "package.module:app", but is {reference!r:.100}.')
    return reference


def _dependencies(tables: Mapping[str, Any]) -> tuple[str, ...]:
    """The packages that the app lists, without Flower itself."""
    listed = _table(tables, "project").get("dependencies")
    names = map(str, listed if isinstance(listed, list) else [])
    return tuple(name for name in names if not re.match(r"flwr(?![\w-])", name))


def _has_module(folder: Path, name: str) -> bool:
    return (folder / name).is_dir() or (folder / f"{name}.py").is_file()


def _python_files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [
            name
            for name in folders
            if not name.startswith(".") and not Path(parent, name, "pyvenv.cfg").exists()
        ]
        yield from (Path(parent, x) for x in files if x.endswith(".py") and not x.startswith("."))
