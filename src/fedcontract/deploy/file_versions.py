"""Keeping to one version of a site's file, even if the file changes while the client runs."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

# A file that is newer than this is watched for so long, in case it is still being written.
_QUIET_SECONDS = 0.25
_TAIL_BYTES = 256

_log = logging.getLogger("fedcontract")
_Result = TypeVar("_Result")


class FileVersion:
    """A file's version at construction. If it `is_read_later`, its bytes are kept in memory."""

    def __init__(self, path: Path, *, is_read_later: bool) -> None:
        self._path, self._has_warned = path, False
        self._stamp, stat = stamp_of(path), path.stat()
        _wait_until_old(stat.st_mtime, _QUIET_SECONDS)
        with path.open("rb") as file:
            self._content = file.read() if is_read_later else None
            file.seek(0)
            self.sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            self._tail_at = file.seek(max(stat.st_size - _TAIL_BYTES, 0))
            self._tail = file.read(_TAIL_BYTES)
        if self._has_changed():
            raise self._unfinished()

    def read(self, reader: Callable[[Path], _Result]) -> _Result:
        """Call `reader` on a path that holds this version, and return its result."""
        if not self._has_changed():
            try:
                result = reader(self._path)
            except Exception:
                if not self._has_changed():
                    raise
            else:
                if not self._has_changed():
                    return result
        if self._content is None:
            raise self._unfinished()
        with tempfile.TemporaryDirectory() as folder:
            (copy := Path(folder, self._path.name)).write_bytes(self._content)
            return reader(copy)

    def check(self) -> None:
        """Raise if this version has turned out to be half written. Other changes only warn."""
        if not self._has_changed():
            return
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            file.seek(self._tail_at)
            tail, following = file.read(len(self._tail)), file.read(1)
            if tail == self._tail and tail[-1:] not in b"\r\n" and following not in b"\r\n":
                raise self._unfinished()  # Its last line has gone on.
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s has changed. Work that has begun keeps to the earlier version. A site reads "
                "the new one for its next study, and any other client when it starts again.",
                self._path,
            )

    def _has_changed(self) -> bool:
        return stamp_of(self._path) != self._stamp

    def _unfinished(self) -> ValueError:
        return ValueError(
            f"{self._path} was still being written when the client read it. "
            "Start the client again once the file is whole."
        )


def wait_until_quiet(path: Path, seconds: float) -> None:
    """Return once nothing has written to a file for so long."""
    seen = None
    while (stamp := stamp_of(path)) not in (seen, None):
        seen = stamp
        _wait_until_old(path.stat().st_mtime, seconds)


def _wait_until_old(modified: float, seconds: float) -> None:
    time.sleep(min(max(modified + seconds - time.time(), 0), seconds))


def stamp_of(path: Path) -> tuple[int, ...] | None:
    """A value that changes whenever the file does, or None if the file cannot be found."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
