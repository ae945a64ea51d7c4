"""A client's count of rounds and unmasked sums, which is on the disk before any data leaves."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

import attrs
import filelock

from fedcontract.safe_files import replacing

FORMAT_VERSION = 1
_UNMASKED = re.compile(rb'{"event": "unmasked", .*"sum": "(\w+)"')


class LedgerError(ValueError):
    """A client cannot tell what it has spent, and so must not go on."""


@attrs.define
class Spent:
    """The rounds that a client has begun, and the secure sums that it has helped to unmask."""

    rounds: int = 0
    unmasked: list[str] = attrs.field(factory=list)


class Ledger:
    """The record, in a file that processes may share, or in memory if there is no path."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._in_memory = path, Spent()
        self.lock = (
            filelock.FileLock(f"{path}.lock", mode=0o600) if path else contextlib.nullcontext()
        )

    def create(self, log: Path) -> None:
        """Create the file if there is none, counting any rounds that the folder's log records."""
        if self._path is None or self._path.exists():
            return
        spent = Spent()
        with contextlib.suppress(FileNotFoundError), log.open("rb") as file:
            for line in file:
                spent.rounds += line.startswith(b'{"event": "round"')
                if match := _UNMASKED.match(line):
                    spent.unmasked.append(match[1].decode())
        _write(self._path, spent)

    def read(self) -> Spent:
        """What has been spent so far."""
        with self.lock:
            return self._in_memory if self._path is None else _read(self._path)

    @contextlib.contextmanager
    def spending(self) -> Iterator[Spent]:
        """Lock the record against other processes, yield it to be changed, and then save it."""
        with self.lock:
            yield (spent := self.read())
            if self._path is not None:
                _write(self._path, spent)


def _write(path: Path, spent: Spent) -> None:
    entries = {"format_version": FORMAT_VERSION, **attrs.asdict(spent, recurse=False)}
    with replacing(path, private=True) as file:
        file.write(json.dumps(entries | {"sha256": _digest(entries)}).encode())


def _read(path: Path) -> Spent:
    try:
        entries = dict(json.loads(path.read_bytes()))
        is_newer = entries["format_version"] > FORMAT_VERSION
        is_whole = entries.pop("sha256", None) == _digest(entries)
    except FileNotFoundError:
        raise _lost(path, "missing") from None
    except (KeyError, TypeError, ValueError):
        raise _lost(path, "damaged") from None
    if is_newer:
        raise LedgerError(f"The ledger {path} has a newer format. Upgrade fedcontract.")
    if not is_whole:
        raise _lost(path, "damaged")
    return Spent(entries["rounds"], entries["unmasked"])


def _digest(entries: object) -> str:
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()


def _lost(path: Path, how: str) -> LedgerError:
    return LedgerError(
        f"The ledger {path} is {how}, so this client cannot tell how many rounds it has run. "
        "Restore the file. Or, to count again from what log.jsonl still holds, delete ledger.json "
        "and id.txt there, which keeps the states."
    )
