"""A run's metrics as files for spreadsheets and for TensorBoard."""

from __future__ import annotations

import csv
import io
import json
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fedcontract.safe_files import replacing, writing
from fedcontract.simulation.history import Round

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Logs:
    """Keeps `metrics.csv` and a TensorBoard event file in a folder in step with a run.

    Both are written afresh from the rounds so far, so a resumed run has each round once.
    """

    def __init__(self, folder: Path, rounds: Sequence[Round]) -> None:
        import tensorflow as tf

        folder.mkdir(parents=True, exist_ok=True)
        self._table, self._columns = folder / "metrics.csv", ["round"]
        self._events = tf.io.TFRecordWriter(str(folder / "events.out.tfevents.fedcontract"))
        self._event = tf.compat.v1.Event
        self._events.write(
            self._event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()
        )
        self._rewrite_table(rounds)
        self._add_events(rounds)

    def add(self, rounds: Sequence[Round]) -> None:
        """Write the last of these rounds."""
        if set(rounds[-1].metrics) <= set(self._columns):
            with writing(self._table), self._table.open("ab") as file:
                file.write(self._lines(rounds[-1:]))
        else:
            self._rewrite_table(rounds)
        self._add_events(rounds[-1:])

    def close(self) -> None:
        """Release the event file."""
        self._events.close()

    def _rewrite_table(self, rounds: Sequence[Round]) -> None:
        self._columns = ["round", *dict.fromkeys(name for x in rounds for name in x.metrics)]
        with replacing(self._table) as file:
            file.write(_csv([self._columns]) + self._lines(rounds))

    def _lines(self, rounds: Sequence[Round]) -> bytes:
        return _csv([x.number, *map(x.metrics.get, self._columns[1:])] for x in rounds)

    def _add_events(self, rounds: Sequence[Round]) -> None:
        for record in rounds:
            event = self._event(wall_time=time.time(), step=record.number)
            for name, value in record.metrics.items():
                if isinstance(value, int | float):
                    event.summary.value.add(tag=name, simple_value=value)
            self._events.write(event.SerializeToString())
        self._events.flush()


def _csv(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode()


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    # A spreadsheet would run text that starts like a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
