"""A client's record of what it has run and sent, as lines of JSON."""

from __future__ import annotations

import datetime
import json
import logging
import re
import threading
from pathlib import Path
from typing import Any

_UNMASKED = re.compile(rb'{"event": "unmasked", .*"sum": "(\w+)"')

_log = logging.getLogger("fedcontract")


class Logbook:
    """Appends to a file, if there is one. `rounds` and `unmasked` carry on from what it holds."""

    def __init__(self, path: Path | None, client_id: str) -> None:
        self._path, self._client_id = path, client_id
        self._lock = threading.Lock()
        self.rounds = 0
        self.unmasked: set[str] = set()
        if path is not None and path.exists():
            line = b"\n"
            with path.open("rb") as file:
                for line in file:
                    self.rounds += line.startswith(b'{"event": "round"')
                    if match := _UNMASKED.match(line):
                        self.unmasked.add(match[1].decode())
            if not line.endswith(b"\n"):  # A kill has cut the last line short.
                self._append("\n")

    def write(self, event: str, **facts: Any) -> None:
        """Record an event."""
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        line = json.dumps({"event": event, "time": now, **facts})
        with self._lock:
            self.rounds += event == "round"
            if event == "unmasked":
                self.unmasked.add(facts["sum"])
            self._append(line + "\n")
        _log.debug("Client %r: %s", self._client_id, line)

    def _append(self, text: str) -> None:
        if self._path is not None:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(text)
