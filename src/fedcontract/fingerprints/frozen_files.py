"""Frozen arrays on disk: one file for each, which all checkpoints or states of a folder share."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from fedcontract.fingerprints.arrays import check_unchanged, content_hash, seal
from fedcontract.safe_files import replacing
from fedcontract.types import npy
from fedcontract.types.parts import Array

HASH = re.compile(r"[0-9a-f]{64}")
_NAME = re.compile(rf"({HASH.pattern})\.npy(\.partial)?")


class FrozenFiles:
    """A folder of arrays, each named by its hash. Only its owner can read a `private` one."""

    def __init__(self, folder: Path, *, private: bool = False) -> None:
        self._folder, self._private = folder, private
        # A file is trusted only if this run wrote or verified it, and it has not changed since.
        self._stamps: dict[str, tuple[int, int] | None] = {}

    def add(self, arrays: Mapping[str, Array]) -> None:
        """Write those of the arrays, given by hash, that are not known to be there."""
        for name, array in arrays.items():
            stamp = self._stamp(name)
            if stamp is None or stamp != self._stamps.get(name):
                check_unchanged(array)
                self._folder.mkdir(0o700 if self._private else 0o777, exist_ok=True)
                with replacing(self._path(name), private=self._private) as file:
                    npy.write(file, array)
                self._stamps[name] = self._stamp(name)

    def read(self, name: str) -> Array:
        """The sealed array with this hash, or a `ValueError` that names its file."""
        path, stamp = self._path(name), self._stamp(name)
        try:
            array = seal(npy.view_of(path.read_bytes()))
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise ValueError(f"{path} cannot be read ({reason})") from error
        if content_hash(array) != name:
            raise ValueError(f"{path} cannot be read (its content has another hash)")
        self._stamps[name] = stamp
        return array

    def others(self, names: Collection[str]) -> list[Path]:
        """The files for any hash but these, also those that a killed run left half written."""
        found = ((path, _NAME.fullmatch(path.name)) for path in self._folder.glob("*"))
        return [path for path, x in found if x and (x[2] or x[1] not in names)]

    def keep_only(self, names: Collection[str]) -> None:
        """Delete the `others`. One that is open on Windows is left for the next time."""
        for path in self.others(names):
            with contextlib.suppress(OSError):
                path.unlink()

    def _path(self, name: str) -> Path:
        if not HASH.fullmatch(name):
            raise ValueError("a frozen array is not named by a hash")
        return self._folder / f"{name}.npy"

    def _stamp(self, name: str) -> tuple[int, int] | None:
        try:
            status = self._path(name).stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns
