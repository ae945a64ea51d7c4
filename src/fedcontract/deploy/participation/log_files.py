"""Reading a client's log, with its rotated files, one line at a time."""

from __future__ import annotations

import bz2
import datetime
import gzip
import json
import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Event = dict[str, Any]

_LONGEST_LINE = 2**22
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class LogFiles:
    """The events in `log.jsonl*`, oldest file first, each with its `time` as a datetime in UTC.

    After a pass, `damaged_lines` and `unreadable` say what it had to leave out.
    """

    def __init__(self, work_dir: Path) -> None:
        self.paths = sorted(x for x in work_dir.glob("log.jsonl*") if x.is_file())
        self.damaged_lines = 0
        self.unreadable: set[str] = set()

    def __iter__(self) -> Iterator[Event]:
        firsts = {path: next(filter(None, self._events(path)), None) for path in self.paths}
        self.unreadable |= {x.name for x in self.paths if not firsts[x] and x.stat().st_size}
        starts = [(first["time"], repr(first), path) for path, first in firsts.items() if first]
        # Files that start alike are copies, such as a backup, and their events count once.
        taken: dict[str, int] = {}
        for _, start, path in sorted(starts):
            count, known = 0, taken.get(start, 0)
            for event in self._events(path):
                count += event is not None
                if event is None:
                    self.damaged_lines += count >= known
                elif count > known:
                    yield event
            taken[start] = max(count, known)

    def _events(self, path: Path) -> Iterator[Event | None]:
        """Each line's event, or None for a line that has none."""
        try:
            with _OPENERS.get(path.suffix, open)(path, "rb") as file:
                while line := file.readline(_LONGEST_LINE):
                    if line.strip():
                        yield _event(line)
        except (OSError, EOFError, lzma.LZMAError, zlib.error):
            self.unreadable.add(path.name)


def _event(line: bytes) -> Event | None:
    try:
        # Rotating by truncation can leave zeros before the first line.
        event: Event = json.loads(line.lstrip(b"\0").decode("utf-8-sig"))
        event["time"] = datetime.datetime.fromisoformat(event["time"]).astimezone(datetime.UTC)
        # A size that cannot be read must show as a gap, and not count as 0.
        has_size = event["event"] != "sent" or type(event["bytes"]) is int
        return event if has_size and isinstance(event["event"], str) else None
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError):
        return None
