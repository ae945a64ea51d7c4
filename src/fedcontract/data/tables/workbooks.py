"""The cells of an Excel workbook, read by calamine."""

from __future__ import annotations

import collections
import datetime
import itertools
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree

from fedcontract.data.tables import layout
from fedcontract.extras import require
from fedcontract.types.source import explain

_MOST_BYTES = 2**30
_MOST_CELLS = 30_000_000
_AS_CSV = "Delete stray cells, or save the table as a CSV file."


def read_cells(
    path: Path, wanted: Sequence[str], options: Mapping[str, Any]
) -> tuple[Any, dict[str, set[str]]]:
    """The table as a DataFrame of text, from the one sheet that has the `wanted` columns.

    Also returns, for each column, the texts that came from numeric cells and not from text cells.
    """
    calamine = require("python_calamine", "tables")
    try:
        _check_size(path)
        with calamine.CalamineWorkbook.from_path(path) as book:
            return _read(path, book, wanted, options)
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, SyntaxError) as error:
        problem = f"{path} cannot be read as a workbook: {error}."
        raise ValueError(explain(problem, "Save it again, with no password.")) from error


def _read(
    path: Path, book: Any, wanted: Sequence[str], options: Mapping[str, Any]
) -> tuple[Any, dict[str, set[str]]]:
    tables, heads = {}, []
    for name in _sheet_names(book, options.get("sheet_name")):
        stored: dict[int, set[str]] = collections.defaultdict(set)
        rows = _rows(book.get_sheet_by_name(name, load_merged_cells=True), options, stored)
        head = layout.head_of(rows, options)
        heads += head
        header = layout.find_header(head, wanted, options)
        if header is not None and head[header[0] :]:
            tables[name] = itertools.chain(head[header[0] :], rows), header[1], stored
        if len(tables) > 1:
            problem = "The sheets {!r} and {!r} of {} both hold such a table.".format(*tables, path)
            way_out = f"Pass sheet_name={next(iter(tables))!r}, or join them with pandas.concat."
            raise ValueError(explain(problem, way_out))
    if not tables and layout.find_header(heads, wanted, options):
        raise ValueError(explain("The table has no rows."))
    if not tables:
        raise layout.no_header(path, heads, wanted)
    ((body, names, stored),) = tables.values()
    numbers, columns = layout.columns_of(body, names, "row", options)
    frame = layout.cells_of(numbers, columns, names, wanted, "row", options)
    return frame, {name: stored[at] for at, name in enumerate(frame)}


def _sheet_names(book: Any, chosen: str | int | None) -> list[str]:
    calamine = require("python_calamine", "tables")
    sheets = [x for x in book.sheets_metadata if x.typ == calamine.SheetTypeEnum.WorkSheet]
    names = [sheet.name for sheet in sheets]
    if chosen is None:
        return [x.name for x in sheets if x.visible == calamine.SheetVisibleEnum.Visible]
    if str(chosen) in names:
        return [str(chosen)]
    if isinstance(chosen, int) and 0 <= chosen < len(names):
        return [names[chosen]]
    raise ValueError(explain(f"There is no sheet {chosen!r} among {names!r:.300}."))


def _rows(
    sheet: Any, options: Mapping[str, Any], stored: Mapping[int, set[str]]
) -> Iterator[layout.Row]:
    rows = sheet.to_python(skip_empty_area=False)
    # A cell that is merged with those below it holds the value of each of their rows.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    is_skipped = layout.skipped_by(options)
    decimal = options.get("decimal") or ("," if options.get("thousands") == "." else ".")
    for at, row in enumerate(rows):
        if not is_skipped(at):
            texts = [_text(value, decimal) for value in row]
            for column, text in enumerate(texts):
                if decimal in text and not isinstance(row[column], str):
                    stored[column].add(text)
            yield at + 1, texts


def _text(value: Any, decimal: str) -> str:
    """A cell as a CSV file would hold it, with all its digits."""
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", decimal)
    return str(value).upper() if isinstance(value, bool) else str(value)


def _check_size(path: Path) -> None:
    """Refuse a file that would unpack to fill the memory, since calamine would then abort."""
    with zipfile.ZipFile(path) as archive:
        parts = archive.infolist()
        if (size := sum(part.file_size for part in parts)) > _MOST_BYTES:
            raise _too_large(path, f"It unpacks to {size:,} bytes, over {_MOST_BYTES:,}")
        lengths: list[int] = []
        # The sheets refer to the shared strings, so those come first.
        for part in sorted(parts, key=lambda part: "sharedstrings" not in part.filename.lower()):
            if part.filename.lower().endswith(".xml"):
                with archive.open(part) as file:
                    _check_part(path, file, lengths)


def _check_part(path: Path, file: IO[bytes], lengths: list[int]) -> None:
    """Refuse a huge sheet: calamine holds each cell from A1 to the last, with its own text."""
    row = height = width = characters = 0
    for _, element in ElementTree.iterparse(file):
        tag = element.tag.rpartition("}")[2]
        if tag == "si":
            lengths.append(sum(map(len, element.itertext())))
            element.clear()
        elif tag == "row":
            row, column = int(element.get("r", row + 1)), 0
            for cell in element:
                row, column = _place(cell.get("r", "")) or (row, column + 1)
                if not len(cell):
                    continue
                height, width = max(height, row), max(width, column)
                value = cell[-1].text
                if cell.get("t") == "s" and value and value.isdigit():
                    characters += sum(lengths[int(value) : int(value) + 1])
                elif cell.get("t", "n") == "n" and cell[0].tag.endswith("}f"):
                    if len(cell) == 1 or not value:
                        problem = f"The formula in cell {cell.get('r')} of {path} has no result."
                        raise ValueError(explain(problem, "Save the file from a spreadsheet."))
            element.clear()
            if height * width > _MOST_CELLS:
                extent = f"{height:,} rows and {width:,} columns"
                raise _too_large(path, f"A sheet spans {extent}, over {_MOST_CELLS:,} cells")
            if characters > _MOST_BYTES:
                raise _too_large(path, f"A sheet has over {_MOST_BYTES:,} characters")


def _place(reference: str) -> tuple[int, int] | None:
    """The row and the column of a cell such as AB12, counted from 1."""
    if not (match := re.fullmatch(r"([A-Z]+)(\d+)", reference.upper())):
        return None
    column = 0
    for letter in match[1]:
        column = column * 26 + ord(letter) - ord("A") + 1
    return int(match[2]), column


def _too_large(path: Path, cause: str) -> ValueError:
    return ValueError(explain(f"{path} is too large to hold in memory. {cause}.", _AS_CSV))
