"""The cells of a CSV file, in the dialect that CleverCSV finds."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedcontract.data.spellings import name_key
from fedcontract.data.tables import layout
from fedcontract.extras import require
from fedcontract.types.parts import Array
from fedcontract.types.source import explain

QUOTING_OPTIONS = ("doublequote", "escapechar", "quotechar", "quoting", "skipinitialspace")
_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 100
_SAMPLE_CHARACTERS = 100_000
_LONGEST_CELL = 2**31 - 1


def read_cells(path: Path, wanted: Sequence[str], options: Mapping[str, Any]) -> tuple[Any, str]:
    """A DataFrame of text, and the separator. The header is the row with the `wanted` names."""
    content = _text_of(path, options).encode()
    lines = _lines(content)
    first = next(_lines(content), "")
    # A title may hold a quote that is never closed, so the first skipped lines are not parsed.
    skipped = options["skiprows"] if isinstance(options.get("skiprows"), int) else 0
    sample = list(itertools.islice(lines, skipped, skipped + _SAMPLE_LINES))
    hint = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', first, re.IGNORECASE)
    separator, dialect = _dialect(sample, wanted, hint[1] if hint else None, options)
    # Other spaces are stripped later, but those before a quote would hide it.
    spaced = re.escape(separator).encode() + b' +"(?!"[^,;\t\r\n])'
    if separator != " " and b' "' in content and re.search(spaced, content):
        dialect.setdefault("skipinitialspace", True)
    rows = _rows(itertools.chain(sample, lines), skipped, separator, dialect, options)
    if not skipped and options.get("skiprows") is not None:
        is_skipped = layout.skipped_by(options)
        rows = (row for at, row in enumerate(rows) if not is_skipped(at))
    head = layout.head_of(rows, options)
    head = [row for row in head if not (hint and row[0] == 1)]
    if (header := layout.find_header(head, wanted, options)) is None:
        raise layout.no_header(path, head, wanted)
    start, names = header
    body = None
    if head[start:] and _is_plain(separator, dialect, options):
        body = _even_columns(content, head[start][0], len(names), separator)
    if body is None:
        body = layout.columns_of(itertools.chain(head[start:], rows), names, "line", options)
    return layout.cells_of(*body, names, wanted, "line", options), separator


def _text_of(path: Path, options: Mapping[str, Any]) -> str:
    try:
        with require("pandas.io.common", "tables").get_handle(
            path,
            "r",
            encoding=options.get("encoding") or "utf-8",
            errors=options.get("encoding_errors"),
            compression=options.get("compression", "infer"),
        ) as opened:
            text: str = opened.handle.read()
    except UnicodeError as error:
        way_out = 'Pass its encoding, such as encoding="utf-16", "cp1252" or "latin-1".'
        problem = f"{path} is not text in the expected encoding: {error}."
        raise ValueError(explain(problem, way_out)) from error
    return text.removeprefix("\ufeff").replace(options.get("lineterminator") or "\n", "\n")


def _lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")


def _dialect(
    sample: Sequence[str], wanted: Sequence[str], hint: str | None, options: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    """The separator, and the other arguments of `csv.reader`."""
    dialect = {name: options[name] for name in QUOTING_OPTIONS if name in options}
    separator = options.get("sep") or options.get("delimiter") or hint
    if "dialect" in options:
        dialect["dialect"] = options["dialect"]
        separator = separator or csv.reader([], options["dialect"]).dialect.delimiter
    if separator is None:
        separator, quote = _sniffed(sample, wanted)
        dialect = {"quotechar": quote, **dialect}
    # Cells get their types later, whatever their quotes.
    if dialect.get("quoting") != csv.QUOTE_NONE:
        dialect["quoting"] = csv.QUOTE_MINIMAL
    return separator, dialect


def _sniffed(sample: Sequence[str], wanted: Sequence[str]) -> tuple[str, str]:
    """Guess the separator and the quote. A separator must stand beside a wanted column's name."""
    keys = set(map(name_key, wanted))
    cells = {mark: [line.split(mark) for line in sample if mark in line] for mark in _SEPARATORS}
    marks = [
        mark
        for mark, rows in cells.items()
        if any(name_key(cell.strip(" \r\n\"'")) in keys for row in rows for cell in row)
    ] or [mark for mark, rows in cells.items() if len(rows) == len(sample) > 0]
    if not wanted:  # Titles and empty lines have no separator.
        written = sum(bool(line.strip()) for line in sample)
        marks = [mark for mark, rows in cells.items() if 2 * len(rows) > written]
    # CleverCSV takes no zero bytes, with which some exports pad their text.
    text = "".join(sample)[:_SAMPLE_CHARACTERS].replace("\0", "")
    if marks in ([], [","]) and not text.startswith("'"):
        return ",", '"'
    found = require("clevercsv", "tables").Detector().detect(text, delimiters=marks)
    quote = "'" if found and found.quotechar == "'" and text.startswith("'") else '"'
    return (found and found.delimiter) or next(iter(marks), ","), quote


def _is_plain(separator: str, dialect: Mapping[str, Any], options: Mapping[str, Any]) -> bool:
    """Whether all lines below the header are data, with the usual quotes."""
    return (
        len(separator.encode()) == 1
        and dialect.items() <= {"quotechar": '"', "quoting": csv.QUOTE_MINIMAL}.items()
        and not options.keys() & {"comment", "nrows", "skipfooter"}
        and isinstance(options.get("skiprows", 0), int)
    )


def _even_columns(
    content: bytes, first_line: int, width: int, separator: str
) -> tuple[Array, list[Any]] | None:
    """A fast path for `columns_of`. Returns None if the rows are irregular."""
    arrow, reader = require("pyarrow", "tables"), require("pyarrow.csv", "tables")
    above = sum(len(line.encode()) for line in itertools.islice(_lines(content), first_line - 1))
    names = list(map(str, range(width)))
    try:
        table = reader.read_csv(
            arrow.BufferReader(b"".join([memoryview(content)[above:], b"\n\n"])),
            reader.ReadOptions(column_names=names, use_threads=False),
            reader.ParseOptions(
                delimiter=separator, newlines_in_values=True, ignore_empty_lines=False
            ),
            reader.ConvertOptions(column_types=dict.fromkeys(names, arrow.large_string())),
        )
    except arrow.ArrowInvalid:
        return None
    if any(cells[-1].as_py() for cells in table.columns):
        return None
    rows = len(table) - 1 - content.endswith(b"\n")
    columns = table.slice(0, rows).columns
    numbers = first_line + np.arange(rows)
    if content.count(b"\n", above, -1) >= rows:
        count = require("pyarrow.compute", "tables").count_substring
        numbers[1:] += np.cumsum(sum(np.array(count(cells, "\n")) for cells in columns))[:-1]
    return numbers, columns


def _rows(
    lines: Iterable[str],
    skipped: int,
    separator: str,
    dialect: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Iterator[layout.Row]:
    if comment := options.get("comment"):
        code = re.compile(rf'(?:"[^"]*"?|[^"{re.escape(comment)}])*')
        lines = (match[0] for match in map(code.match, lines) if match)
    if separator == r"\s+":
        lines = (line.replace("\t", " ").strip() for line in lines)
        separator, dialect = " ", {**dialect, "skipinitialspace": True}
    elif len(separator) > 1:
        for number, line in enumerate(lines, skipped + 1):
            yield number, re.split(separator, line.strip())
        return
    csv.field_size_limit(_LONGEST_CELL)
    # The blank line at the end is a row of its own, unless an open quote takes it in.
    reader = csv.reader(itertools.chain(lines, ["\n"]), delimiter=separator, **dialect)
    row, start = (skipped + 1, next(reader)), reader.line_num
    for cells in reader:
        yield row
        row, start = (skipped + start + 1, cells), reader.line_num
    if row[1]:
        problem = f"Line {row[0]} opens a quote that is never closed: {row[1][-1]!r:.60}."
        raise ValueError(explain(problem, "Close it, or pass quotechar or quoting."))
