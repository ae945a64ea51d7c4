"""The temporary folder of a simulation. If its run is killed, the next run removes it."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from fedcontract.flower.blobs import Source
from fedcontract.safe_files import using_disk

_PREFIX = "fedcontract-nodes-"
# The second file is made once the first is locked, so that no new folder passes for a dead run's.
_LOCK, _CLAIMED = "lock", "claimed"


class Scratch:
    """A folder that lasts for as long as this object or any of its files."""

    @using_disk()
    def __init__(self) -> None:
        import filelock

        for claimed in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_CLAIMED}"):
            with contextlib.suppress(OSError):  # It is in use, or is another user's.
                with filelock.FileLock(claimed.with_name(_LOCK), blocking=False):
                    claimed.unlink()
                shutil.rmtree(claimed.parent)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        held = contextlib.ExitStack()
        held.callback(shutil.rmtree, self.path, ignore_errors=True)
        held.enter_context(filelock.FileLock(self.path / _LOCK, thread_local=False))
        (self.path / _CLAIMED).touch()
        _at_end_of(self, held.close)


class ScratchFile(Source):
    """A file in the folder. It is opened for each read, since a round may have thousands."""

    def __init__(self, scratch: Scratch, name: str) -> None:
        self.scratch, self.name, self.path = scratch, name, scratch.path / name
        _at_end_of(self, self.path.unlink)

    def read(self, offset: int, size: int) -> bytes:
        with using_disk(), self.path.open("rb") as file:
            file.seek(offset)
            return file.read(size)


def _at_end_of(owner: object, remove: Callable[[], object]) -> None:
    pid = os.getpid()

    def finish() -> None:
        if os.getpid() == pid:  # A forked process has copies of the finalizers.
            with contextlib.suppress(OSError):
                remove()

    weakref.finalize(owner, finish)
