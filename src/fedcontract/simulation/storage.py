"""The lock that lets only one run at a time write to a folder."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

_READ_ONLY = (errno.EACCES, errno.EROFS)


class CheckpointError(Exception):
    """A folder cannot be used for this run. The message says why.

    `changes` has the names with which `allow_changes` would let the run go on, if any would.
    """

    def __init__(self, message: str, changes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.changes = tuple(changes)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a lock file for its folder. The system releases it if the process is killed."""
    import filelock

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise CheckpointError(
            f"The folder {path.parent} is in use by another run. "
            "Wait for that run to end, or use another folder."
        ) from None
    except OSError as error:
        # A run that cannot write to the folder can still read it, and disturbs nobody.
        if error.errno not in _READ_ONLY or os.access(path.parent, os.W_OK):
            raise
    try:
        yield
    finally:
        if lock.is_locked:
            with contextlib.suppress(OSError):  # Windows deletes it only at the release.
                path.unlink()
            lock.release()
