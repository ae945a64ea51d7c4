"""What a client has spent: rounds, noisy sums and unmasked sums. It is saved before data leaves."""

from __future__ import annotations

import collections
import contextlib
import copy
import hashlib
import json
import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs
import filelock

from fedcontract.audit.epsilon import Event
from fedcontract.safe_files import replacing

FORMAT_VERSION = 2
FILE_NAME = "ledger.json"
_UNMASKED = re.compile(rb'{"event": "unmasked", .*"sum": "(\w+)"')


class LedgerError(ValueError):
    """A client cannot tell what it has spent, and so must not go on."""


@attrs.define
class Spent:
    """The rounds that a client has begun, and the secure sums that it has helped to unmask.

    It counts noisy sums by their kind and holds no epsilon, since epsilons do not add up, and a
    policy's delta may change. No epsilon covers the `unproved_rounds`, which ran with no budget.
    `first_sums` are those of the first round with noise, which fix how a budget counts the rest.
    """

    rounds: int = 0
    unmasked: list[str] = attrs.field(factory=list)
    noisy_sums: collections.Counter[Event] = attrs.field(factory=collections.Counter)
    first_sums: Mapping[Event, int] = attrs.field(factory=dict)
    unproved_rounds: int = 0


class Ledger:
    """The record, in a file that processes may share, or in memory if there is no path."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._in_memory = path, Spent()
        self._threads = threading.RLock()
        self._processes = (
            filelock.FileLock(f"{path}.lock", mode=0o600) if path else contextlib.nullcontext()
        )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep others out. Threads queue on a lock of their own, since the file's is polled."""
        with self._threads, self._processes:
            yield

    def create(self, log: Path) -> None:
        """Create the file if there is none, counting any rounds that the folder's log records."""
        if self._path is None or self._path.exists():
            return
        spent = Spent()
        with contextlib.suppress(FileNotFoundError), log.open("rb") as file:
            for line in file:
                if line.startswith(b'{"event": "spent"'):  # A log may have lost other such lines.
                    raise lost(self._path, "missing")
                spent.rounds += line.startswith(b'{"event": "round"')
                if match := _UNMASKED.match(line):
                    spent.unmasked.append(match[1].decode())
        spent.unproved_rounds = spent.rounds
        _write(self._path, spent)

    def read(self) -> Spent:
        """What has been spent so far."""
        with self.locked():
            return copy.deepcopy(self._in_memory) if self._path is None else read(self._path)

    @contextlib.contextmanager
    def spending(self) -> Iterator[Spent]:
        """Lock the record, yield it to be changed, and then save it."""
        with self.locked():
            yield (spent := self._in_memory if self._path is None else read(self._path))
            if self._path is not None:
                _write(self._path, spent)


def read(path: Path) -> Spent:
    """The record in a file. Reading needs no lock, since the file is only ever replaced whole."""
    try:
        entries = dict(json.loads(path.read_bytes()))
        is_newer = entries["format_version"] > FORMAT_VERSION
        is_whole = entries.pop("sha256", None) == _digest(entries)
    except FileNotFoundError:
        raise lost(path, "missing") from None
    except (KeyError, RecursionError, TypeError, ValueError):
        raise lost(path, "damaged") from None
    if is_newer:
        raise LedgerError(f"The ledger {path} has a newer format. Upgrade fedcontract.")
    if not is_whole:
        raise lost(path, "damaged")
    if entries["format_version"] == 1:
        entries |= {"noisy_sums": [], "first_sums": [], "unproved_rounds": entries["rounds"]}
    sums, first = (
        {(x["sampling_rate"], x["noise_multiplier"]): x["count"] for x in entries[name]}
        for name in ("noisy_sums", "first_sums")
    )
    return Spent(
        entries["rounds"],
        entries["unmasked"],
        collections.Counter(sums),
        first,
        entries["unproved_rounds"],
    )


def as_json(noisy_sums: Mapping[Event, int]) -> list[dict[str, float]]:
    """Noisy sums as the ledger and the log list them."""
    return [
        {"sampling_rate": rate, "noise_multiplier": multiplier, "count": count}
        for (rate, multiplier), count in noisy_sums.items()
    ]


def lost(path: Path, how: str) -> LedgerError:
    """The error for a ledger that is missing or damaged."""
    return LedgerError(
        f"The ledger {path} is {how}, so this client cannot tell what it has spent. Restore its "
        "latest version. Only a site that has never had a budget or run a noisy sum may instead "
        "delete ledger.json and id.txt there, which counts the rounds in log.jsonl again."
    )


def _write(path: Path, spent: Spent) -> None:
    entries = {"format_version": FORMAT_VERSION, **attrs.asdict(spent, recurse=False)}
    entries |= {"noisy_sums": as_json(spent.noisy_sums), "first_sums": as_json(spent.first_sums)}
    with replacing(path, private=True) as file:
        file.write(json.dumps(entries | {"sha256": _digest(entries)}).encode())


def _digest(entries: object) -> str:
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()
