"""Finding the table in a file's rows: its header, and the titles, gaps and footers around it."""

from __future__ import annotations

import collections
import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedcontract.data.spellings import MissingColumn, name_key
from fedcontract.data.tables.footers import ends_in_totals
from fedcontract.data.tables.formula_errors import without_errors
from fedcontract.data.tables.numbers import is_number
from fedcontract.extras import require
from fedcontract.types.parts import Array
from fedcontract.types.source import explain

# A row's number in its file, counted from 1, and its cells.
Row = tuple[int, list[str]]

_HEAD_ROWS = 100
_ROWS_AT_ONCE = 500
_TITLE_ROWS = 5


def skipped_by(options: Mapping[str, Any]) -> Callable[[int], bool]:
    """Whether `skiprows` leaves out a row, counted from 0."""
    chosen = options.get("skiprows")
    if callable(chosen):
        return lambda at: bool(chosen(at))
    return (set(chosen) if isinstance(chosen, Iterable) else range(chosen or 0)).__contains__


def head_of(rows: Iterator[Row], options: Mapping[str, Any]) -> list[Row]:
    """Take the first rows, in which the header is looked for."""
    header = options.get("header")
    return list(itertools.islice(rows, _HEAD_ROWS + (header if isinstance(header, int) else 0)))


def find_header(
    head: Sequence[Row], wanted: Sequence[str], options: Mapping[str, Any]
) -> tuple[int, list[str]] | None:
    """How many of the first rows precede the data, and the columns' names."""
    header, names = options.get("header", "infer"), options.get("names")
    if header is None or (header == "infer" and names is not None):
        widest = max((len(cells) for _, cells in head), default=0)
        return 0, [str(name) for name in (range(widest) if names is None else names)]
    if header == "infer" and not wanted:
        at = _first_full_row([cells for _, cells in head])
    elif header == "infer":
        at = _row_that_names(wanted, [cells for _, cells in head])
        at = None if at is None else _below_titles(wanted, head, at)
    else:
        written = [at for at, (_, cells) in enumerate(head) if cells[1:] or _filled(cells)]
        at = next(iter(written[header:]), None)
    if at is None:
        return None
    return at + 1, [str(name).strip() for name in (head[at][1] if names is None else names)]


def no_header(source: object, head: Sequence[Row], wanted: Sequence[str]) -> ValueError:
    """The error for a file in which `find_header` finds none."""
    fullest = max((cells for _, cells in head), key=_filled, default=[])
    if not _filled(fullest) or not wanted:
        return ValueError(explain(f"{source} has no header and no rows."))
    problem = f"There is no column {wanted[0]!r} among {fullest!r:.300}."
    way_out = (
        "Check the name. If the file has no header, pass names=[...]. "
        "If these are not its columns, pass skiprows=, sep= or encoding=."
    )
    return MissingColumn.named(wanted[0], explain(problem, way_out))


def columns_of(
    rows: Iterable[Row], names: list[str], unit: str, options: Mapping[str, Any]
) -> tuple[Array, list[Any]]:
    """The numbers of the rows below a header, and an Arrow array of text for each column."""
    arrow = require("pyarrow", "tables")
    if footer := options.get("skipfooter"):
        rows = list(rows)[:-footer]
    if options.get("nrows") is not None:
        rows = itertools.islice((row for row in rows if _filled(row[1])), options["nrows"])
    numbers: list[int] = []
    pieces, rest = [], iter(rows)
    # Few at a time, since a million lists would take much memory and keep the collector busy.
    while some := list(itertools.islice(rest, _ROWS_AT_ONCE)):
        numbers += [number for number, _ in some]
        cells = [cells for _, cells in some]
        if set(map(len, cells)) != {len(names)}:
            cells = [_fitted(row, names, unit, options) for row in some]
        pieces.append(arrow.array(list(itertools.chain.from_iterable(cells)), arrow.large_string()))
    flat = arrow.chunked_array(pieces, arrow.large_string()).combine_chunks()
    starts = np.arange(0, len(flat), len(names))
    return np.array(numbers, np.int64), [flat.take(starts + at) for at in range(len(names))]


def cells_of(
    numbers: Array,
    columns: list[Any],
    names: list[str],
    wanted: Sequence[str],
    unit: str,
    options: Mapping[str, Any],
) -> Any:
    """A DataFrame of text without empty rows, further headers and totals, indexed by number."""
    pandas = require("pandas", "tables")
    for name, count in collections.Counter(filter(None, names)).items():
        if count > 1:
            way_out = "Rename them in the file, or pass header=0 and names=[...]."
            raise ValueError(explain(f"{count} columns are named {name!r}.", way_out))
    labels = [name or f"Unnamed: {at}" for at, name in enumerate(names)]
    columns = without_errors(columns, labels, options)
    frame = pandas.DataFrame(
        dict(enumerate(map(pandas.arrays.ArrowStringArray, columns))),
        pandas.Index(numbers, name=unit),
    )
    compute = require("pyarrow.compute", "tables")
    lengths = (compute.binary_length(compute.utf8_trim_whitespace(cells)) for cells in columns)
    filled = np.stack([np.array(length) > 0 for length in lengths]).T
    if _filled(names) > 1:
        headers = frame
        for at, name in enumerate(names):
            headers = headers[headers[at].str.strip(" \ufeff") == name]
        filled[frame.index.searchsorted(headers.index)] = False
    kept = filled.sum(axis=1) > 0
    if options.get("skipfooter") != 0 and kept.any():
        is_key = [name_key(name) in map(name_key, wanted[:1]) for name in names]
        # The option settles what is in doubt, but sure totals may be left above a skipped note.
        with contextlib.suppress(*[ValueError] if "skipfooter" in options else []):
            kept[np.flatnonzero(kept)[-1]] = not ends_in_totals(frame, filled, is_key)
    # A slice copies nothing, and usually only the last rows go.
    frame = frame.iloc[: kept.sum()] if kept[: kept.sum()].all() else frame[kept]
    return frame.set_axis(labels, axis="columns")


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _first_full_row(rows: Sequence[list[str]]) -> int | None:
    """The position of the header, if no name is known. A title fills few cells."""
    most = max(map(_filled, rows), default=0)
    return next((at for at, cells in enumerate(rows) if 2 * _filled(cells) > most), None)


def _row_that_names(wanted: Sequence[str], rows: Sequence[list[str]]) -> int | None:
    """The position of the header. A title or a value may also contain a column's name."""
    keys = set(map(name_key, wanted))
    best, found, widest = (0, 0), None, 0
    for at, cells in enumerate(rows):
        width, is_words = _filled(cells), not any(map(is_number, cells))
        below = next(filter(_filled, rows[at + 1 :]), [])
        # Under a row as wide as itself, only the numbers below show that it is no row of data.
        if (width > widest and (found is None or is_words)) or (
            is_words and any(map(is_number, below)) and width >= min(widest, _filled(below))
        ):
            score = len(keys.intersection(map(name_key, cells))), width
            if score[0] and score > best:
                best, found = score, at
        widest = max(widest, width)
    return found


def _below_titles(wanted: Sequence[str], head: Sequence[Row], found: int) -> int:
    """Move on to a lower header if the row `found` is only a title, such as "Site, North"."""
    for at, (number, cells) in enumerate(head[found + 1 :][:_TITLE_ROWS], found + 1):
        above, own = list(map(name_key, head[found][1])), list(map(name_key, cells))
        names = set(map(name_key, wanted)).intersection(above)
        if own == above or _filled(cells) < _filled(above) or any(map(is_number, cells)):
            continue
        if names.issubset(own):
            # No column holds its own name, but it may hold that of another.
            if not any(a == b and a in names for a, b in zip(above, own, strict=False)):
                problem = f"The header may be {head[found][1]!r:.150} or {cells!r:.150}."
                way_out = f"Pass header=0 with skiprows={head[found][0] - 1} or {number - 1}."
                raise ValueError(explain(problem, way_out))
            found = at
    return found


def _fitted(row: Row, names: list[str], unit: str, options: Mapping[str, Any]) -> list[str]:
    """A row with a cell for each column. Only empty cells may be added or dropped."""
    (number, cells), width = row, len(names)
    policy = options.get("on_bad_lines")
    is_long = bool(_filled(cells[width:]))
    is_short = any(names[len(cells) :]) and bool(_filled(cells))
    is_remark = is_short and cells[0].startswith(("# ", "```"))
    if is_long and policy == "warn":
        warnings.warn(f"{unit.title()} {number} has too many cells, and is left out.", stacklevel=1)
    if is_remark or (is_long and policy in ("skip", "warn")):
        return [""] * width
    if is_long and callable(policy):
        cells = policy(cells) or []
    elif is_long or (is_short and policy is None):
        problem = (
            f"{unit.title()} {number} has {'more' if is_long else 'fewer'} cells than the "
            f"{width} columns: {cells!r:.200}."
        )
        way_out = (
            "Quote each value that holds the separator, such as a decimal comma, or pass sep."
            if is_long
            else 'For a footer pass skipfooter. To read absent cells as gaps, on_bad_lines="error".'
        )
        raise ValueError(explain(problem, way_out))
    return cells[:width] + [""] * (width - len(cells))
