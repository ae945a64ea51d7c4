"""A client's log of what it has run and sent, as lines of JSON. It may be deleted at any time."""

from __future__ import annotations

import copy
import datetime
import json
import logging
import os
import threading
from pathlib import Path
from typing import Any

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.safe_files import open_private, restrict

LONGEST_NAME = 200

_log = logging.getLogger("fedcontract")


class Logbook:
    """Appends events to a file, if there is one. The file may be rotated at any time."""

    def __init__(self, path: Path | None, client_id: str) -> None:
        self._path, self._client_id = path, client_id
        self._lock = threading.Lock()
        self._facts: dict[str, str] = {}
        if path is not None and path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                file.seek(-1, os.SEEK_END)
                if file.read() != b"\n":  # A kill has cut the last line short.
                    self._append("\n")

    def of_study(self, study: pb.Study) -> Logbook:
        """The same log, which names the study in each line, since earlier lines may be deleted."""
        logbook = copy.copy(self)
        if study.id:
            facts = {"study": study.id, "study_name": study.name, "analyst": study.analyst}
            logbook._facts = {key: text[:LONGEST_NAME] for key, text in facts.items()}
        return logbook

    def write(self, event: str, **facts: Any) -> None:
        """Record an event."""
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        line = json.dumps({"event": event, "time": now, **self._facts, **facts})
        self._append(line + "\n")
        _log.debug("Client %r: %s", self._client_id, line)

    def _append(self, text: str) -> None:
        if self._path is not None:
            with self._lock, open(self._path, "a", encoding="utf-8", opener=open_private) as file:
                restrict(self._path)  # Whatever rotates the log may have made this file.
                file.write(text)
