"""Bytes that may lie in a temporary file, so that a server need not hold large models."""

from __future__ import annotations

import abc
import contextlib
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import IO, Any

import attrs

from fedcontract.safe_files import DiskError, using_disk

BLOCK_BYTES = 2**20


class Source(abc.ABC):
    """A temporary file that lasts for as long as any `FileBytes` refers to it."""

    @abc.abstractmethod
    def read(self, offset: int, size: int) -> bytes:
        """So many bytes from this position. Any thread may call it."""


@attrs.frozen(eq=False)
class FileBytes:
    """A run of bytes in a temporary file. A slice of it is read, and so is `bytes` of it."""

    source: Source
    offset: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(self.size)
        size = max(0, stop - start)
        if len(data := self.source.read(self.offset + start, size)) != size:
            raise DiskError("A temporary file that held an array has been cut short.")
        return data

    def __bytes__(self) -> bytes:
        return self[:]

    def __deepcopy__(self, memo: Any) -> FileBytes:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)


Blob = bytes | FileBytes


class Spool(Source):
    """A nameless file to which blobs are added. It takes over `file`, or else makes its own."""

    @using_disk()
    def __init__(self, file: IO[bytes] | None = None) -> None:
        self._file = tempfile.TemporaryFile() if file is None else file  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, _close, self._file)

    def read(self, offset: int, size: int) -> bytes:
        with using_disk(), self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    @using_disk()
    def add(self, pieces: Iterable[bytes | memoryview]) -> FileBytes:
        """Write one blob. Its pieces may be read from this spool, but only one thread may add."""
        with self._lock:
            start = end = self._file.seek(0, 2)
        for piece in pieces:
            with self._lock:
                self._file.seek(end)
                end += self._file.write(piece)
        with self._lock:
            self._file.flush()  # A full disk must show here, and not to whoever reads the blob.
        return FileBytes(self, start, end - start)


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # It tries again to write what a full disk has refused.
        file.close()


def blocks_of(blob: Blob) -> Iterator[bytes]:
    """A blob's bytes, a little at a time."""
    return (blob[start : start + BLOCK_BYTES] for start in range(0, len(blob), BLOCK_BYTES))
