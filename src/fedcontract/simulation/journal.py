"""Checkpoints for a run that nobody watches, whose rounds are on the disk and not in memory.

An ordinary checkpoint holds every round so far, so that it is whole by itself. Here each round is
written once, to a journal, and a checkpoint says how much of the journal is its own.
"""

from __future__ import annotations

import array
import json
import os
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedcontract.safe_files import writing
from fedcontract.simulation.checkpoints import Checkpoints, Snapshot, line_of, round_in
from fedcontract.simulation.history import Round

JOURNAL = "history.jsonl"


class Journal(Sequence[Round]):
    """The rounds in a file's first `size` bytes. Later ones have no checkpoint, and are void."""

    def __init__(self, path: Path, size: int = 0) -> None:
        self._path, self._ends, self.crc32 = path, array.array("Q", [0]), 0
        if size:
            with path.open("rb") as file:
                while self.size < size and (line := file.readline(size - self.size)):
                    self._count(line)

    @property
    def size(self) -> int:
        """The bytes of all the rounds."""
        return self._ends[-1]

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[each] for each in position]
        with self._path.open("rb") as file:
            file.seek(self._ends[position])
            return round_in(file.readline(), position + 1)

    def append(self, record: Round) -> None:
        """Add a round, in the place of any void ones, and wait until it is on the disk."""
        line = line_of(record) + b"\n"
        with writing(self._path), self._path.open("ab") as file:
            file.truncate(self.size)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._count(line)

    def _count(self, line: bytes) -> None:
        self._ends.append(self.size + len(line))
        self.crc32 = zlib.crc32(line, self.crc32)


class JournaledCheckpoints(Checkpoints):
    """Checkpoints whose cost, in memory and for each round, does not grow with the run."""

    shares_states = False

    def first_rounds(self, saved: Snapshot | None) -> Any:
        return Journal(self.folder / JOURNAL) if saved is None else saved.rounds

    def _write_rounds(self, archive: zipfile.ZipFile, rounds: Sequence[Round]) -> None:
        assert isinstance(rounds, Journal)
        archive.writestr("journal.json", json.dumps({"bytes": rounds.size, "crc32": rounds.crc32}))

    def _read_rounds(self, archive: zipfile.ZipFile) -> Journal:
        own = json.loads(archive.read("journal.json"))
        journal = Journal(self.folder / JOURNAL, own["bytes"])
        if (journal.size, journal.crc32) != (own["bytes"], own["crc32"]):
            raise ValueError(f"{JOURNAL} does not begin with its rounds")
        return journal
