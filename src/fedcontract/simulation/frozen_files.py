"""The frozen arrays of a checkpoint folder: one file for each, which all its checkpoints share."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from fedcontract.fingerprints.arrays import content_hash, seal
from fedcontract.safe_files import replacing
from fedcontract.types import npy
from fedcontract.types.parts import Array

_HASH = re.compile(r"[0-9a-f]{64}")
_NAME = re.compile(rf"({_HASH.pattern})\.npy(\.partial)?")

_log = logging.getLogger("fedcontract")


class FrozenFiles:
    """A folder of arrays, each named by its hash."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # A file is trusted only if this run wrote or verified it, and it has not changed since.
        self._stamps: dict[str, tuple[int, int] | None] = {}

    def add(self, arrays: Mapping[str, Array]) -> None:
        """Write those of the arrays, given by hash, that are not known to be there."""
        for name, array in arrays.items():
            stamp = self._stamp(name)
            if stamp is None or stamp != self._stamps.get(name):
                self._folder.mkdir(exist_ok=True)
                with replacing(self._path(name)) as file:
                    npy.write(file, array)
                self._stamps[name] = self._stamp(name)

    def read(self, hashes: Mapping[str, str], own: Mapping[str, Array]) -> dict[str, Array]:
        """The sealed array for each entry's hash, or a `ValueError` if one cannot be had.

        Where the run's `own` first entry has that hash, it is used, so that memory holds only one
        copy. It then also makes up for a file that is missing or damaged.
        """
        if not all(map(_HASH.fullmatch, hashes.values())):
            raise ValueError("a frozen array is not named by a hash")
        found = {x: seal(own[at]) for at, x in hashes.items() if _has_hash(own.get(at), x)}
        problems = []
        for name in dict.fromkeys(hashes.values()):
            try:
                found.setdefault(name, self._verified(name))
            except (OSError, ValueError) as error:
                reason = error.strerror if isinstance(error, OSError) else error
                problems.append(f"{self._path(name)} cannot be read ({reason})")
                if name not in found:
                    raise ValueError(
                        f"its frozen array {problems[-1]}. Wherever a checkpoint is copied, the "
                        f"folder {self._folder.name!r} must be copied with it"
                    ) from error
        if problems:
            _log.warning(
                "%s. This run has the same frozen weights, and uses its own for %d such files.",
                *(problems[0], len(problems)),
            )
        return {entry: found[name] for entry, name in hashes.items()}

    def others(self, names: Collection[str]) -> list[Path]:
        """The files for any hash but these, also those that a killed run left half written."""
        found = ((path, _NAME.fullmatch(path.name)) for path in self._folder.glob("*"))
        return [path for path, x in found if x and (x[2] or x[1] not in names)]

    def keep_only(self, names: Collection[str]) -> None:
        """Delete the `others`. One that is open on Windows is left for the next time."""
        for path in self.others(names):
            with contextlib.suppress(OSError):
                path.unlink()

    def _verified(self, name: str) -> Array:
        stamp = self._stamp(name)
        array = seal(npy.view_of(self._path(name).read_bytes()))
        if content_hash(array) != name:
            raise ValueError("its content has another hash")
        self._stamps[name] = stamp
        return array

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.npy"

    def _stamp(self, name: str) -> tuple[int, int] | None:
        try:
            status = self._path(name).stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns


def _has_hash(array: Array | None, name: str) -> bool:
    return array is not None and content_hash(array) == name
