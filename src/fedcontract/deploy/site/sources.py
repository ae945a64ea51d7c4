"""Opening what a site's file names: its data sets, and the site's own code."""

from __future__ import annotations

import pkgutil
import sys
import threading
from pathlib import Path
from typing import Any

from fedcontract.deploy.file_versions import stamp_of, wait_until_quiet
from fedcontract.deploy.site.settings import Source
from fedcontract.deploy.site_data.data_files import DataFile
from fedcontract.deploy.site_data.data_sets import DataSet

# A copy that stalls between two rows looks like a shorter table, so a new file must have settled.
_QUIET_SECONDS = 15.0


class LatestVersion:
    """A function that gives a data set as it is now. A file is not opened until the first call."""

    def __init__(self, source: Source, folder: Path) -> None:
        self.source, self._lock = source, threading.Lock()
        self._stamp: tuple[int, ...] | None = None
        self._first_stamp = stamp_of(source.path) if source.path else None
        self._latest = DataSet(imported(source.loader, folder) if source.loader else None)
        if source.loader and not callable(self._latest.source):
            raise ValueError(f"The loader {source.loader} is no function. Write MODULE:FUNCTION.")

    def __call__(self) -> DataSet:
        """The data set. It is the same object until the file changes."""
        source = self.source
        with self._lock:
            if source.path and ((stamp := stamp_of(source.path)) is None or stamp != self._stamp):
                if stamp != self._first_stamp:
                    wait_until_quiet(source.path, _QUIET_SECONDS)
                    stamp = stamp_of(source.path)
                file = DataFile(source.path, aliases=source.aliases, **source.reader)
                self._latest, self._stamp = DataSet(file), stamp
            return self._latest


def imported(name: str, folder: Path) -> Any:
    """A module, or `module:attribute`, looked for in the folder of the site's file first."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:  # The module's own code may raise anything.
        raise ValueError(
            f"Cannot import {name}: {error}. For `load` in wards.py beside the site's file, "
            "write wards:load."
        ) from error
