"""Writing files that survive a kill or a full disk, and that only their owner can read."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


class DiskError(OSError):
    """A temporary file cannot be written or read. At a server, that is no client's failure."""


@contextlib.contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` only once it is whole and on the disk.

    If it is `private`, only its owner can read it.
    """
    partial = path.with_name(f"{path.name}.partial")
    try:
        with writing(path):
            with open(partial, "wb", opener=open_private if private else None) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
            sync_folder(path.parent)
    finally:
        with contextlib.suppress(OSError):  # It must not hide why the write failed.
            partial.unlink()


def open_private(path: str, flags: int) -> int:
    """An opener for `open`, whose new files only their owner can read."""
    return os.open(path, flags, 0o600)


def restrict(path: Path) -> None:
    """Make a file readable by its owner alone. A missing file or a device is left as it is."""
    with contextlib.suppress(FileNotFoundError):
        if path.is_file() and (mode := path.stat().st_mode) & 0o077:
            path.chmod(mode & 0o700)


def sync_folder(folder: Path) -> None:
    """Flush a folder to disk, so that a file's new name survives a power cut."""
    with contextlib.suppress(OSError):  # Windows and some network drives cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Add the path to any `OSError` in the block, since the error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextlib.contextmanager
def using_disk(folder: Path | None = None) -> Iterator[None]:
    """A block in which an `OSError` comes from a temporary file, and is a `DiskError`."""
    try:
        yield
    except DiskError:
        raise
    except OSError as error:
        # If no folder can be used at all, `gettempdir` would raise too.
        fault = DiskError(
            f"Cannot keep large arrays in {folder or tempfile.tempdir or 'a temporary folder'}: "
            f"{error}. Make room there, or set TMPDIR to a folder on a larger disk."
        )
        fault.errno = error.errno
        raise fault from error
