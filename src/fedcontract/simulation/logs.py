"""A run's metrics as files for spreadsheets and for TensorBoard."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fedcontract.safe_files import replacing, writing
from fedcontract.simulation import tensorboard
from fedcontract.simulation.history import Round

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Logs:
    """Keeps `metrics.csv` and a TensorBoard event file in a folder in step with a run.

    Both are written afresh from the rounds so far, so a resumed run has each round once.
    """

    def __init__(self, folder: Path, rounds: Sequence[Round]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._table, self._columns = folder / "metrics.csv", ["round"]
        self._events = folder / "events.out.tfevents.fedcontract"
        self._rewrite_table(rounds)
        # In place, since a TensorBoard that has the file open would not notice a new one.
        with writing(self._events):
            self._events.write_bytes(tensorboard.header() + _events(rounds))

    def add(self, rounds: Sequence[Round]) -> None:
        """Log the newest round. `rounds` has all rounds so far."""
        if set(rounds[-1].metrics) <= set(self._columns):
            _append(self._table, self._lines(rounds[-1:]))
        else:
            self._rewrite_table(rounds)
        _append(self._events, _events(rounds[-1:]))

    def _rewrite_table(self, rounds: Sequence[Round]) -> None:
        self._columns = ["round", *dict.fromkeys(name for x in rounds for name in x.metrics)]
        with replacing(self._table) as file:
            file.write(_csv([self._columns]) + self._lines(rounds))

    def _lines(self, rounds: Sequence[Round]) -> bytes:
        return _csv([x.number, *map(x.metrics.get, self._columns[1:])] for x in rounds)


def _append(path: Path, data: bytes) -> None:
    with writing(path), path.open("ab") as file:
        file.write(data)


def _events(rounds: Sequence[Round]) -> bytes:
    return b"".join(tensorboard.scalars(x.number, x.metrics) for x in rounds)


def _csv(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode()


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    # A spreadsheet would run text that starts like a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
