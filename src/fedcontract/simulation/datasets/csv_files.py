"""Reading a CSV file with pandas, and refusing what pandas would misread in silence."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedcontract.extras import require
from fedcontract.simulation.datasets import csv_numbers
from fedcontract.types.source import explain

Reader = Callable[..., Any]

# These choose columns or give them types, so a reading of the cells as text leaves them out.
_TYPING_OPTIONS = {"converters", "dtype", "dtype_backend", "index_col", "parse_dates", "usecols"}
_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars", ",": "commas"}
_SLOW_PARSER = {"engine": "python", "low_memory": True}
_TITLE_LINES = 50
_TOTAL = r" *(?:(?:grand )?totals?|sum):? *"


def read_csv(path: Path, needed: Any, options: Mapping[str, Any], *, holds_ids: bool) -> Any:
    """The file as a DataFrame without its empty rows.

    The column `needed` shows where the header is. If it holds ids, it stays as it is written.
    """
    pandas = require("pandas", "tables")
    if unfit := sorted(options.keys() & {"chunksize", "iterator"}):
        raise ValueError(explain(f"A table is read whole, so leave out {unfit[0]}."))
    if options.get("engine") == "pyarrow":
        raise ValueError(explain("The pyarrow engine cannot check a file, so leave out engine."))
    options = {"sep" if name == "delimiter" else name: value for name, value in options.items()}
    # In one piece, so that a column has one type throughout. Only the fast parser has the choice.
    parser = {"low_memory": False} if _is_read_in_c(options) else {"engine": "python"}
    try:
        return _read(pandas, path, needed, holds_ids, {**parser, **options})
    except UnicodeError as error:
        raise _wrong_encoding(path, str(error)) from error
    except pandas.errors.EmptyDataError as error:
        raise ValueError(explain(f"{path} has no header and no rows.")) from error
    except pandas.errors.ParserError as error:
        way_out = "Look for a quote that is never closed, or pass sep, quotechar or quoting."
        raise ValueError(explain(f"{path} cannot be read: {error}".strip(), way_out)) from error


def _read(pandas: Any, path: Path, needed: Any, holds_ids: bool, options: dict[str, Any]) -> Any:
    layout = {name: value for name, value in options.items() if name not in _TYPING_OPTIONS}
    text = functools.partial(
        pandas.read_csv, path, **{**layout, "dtype": str, "na_filter": False, "index_col": None}
    )
    top = functools.partial(text, skipfooter=0, nrows=0)
    header = options.get("header", "infer")
    if header == "infer":
        header = None if "names" in options else _first_filled_row(top)
    columns = list(top(header=header).columns)
    if needed not in columns:
        raise _no_such_column(top, path, needed, columns, options)
    if "names" not in options and header is not None:
        _check_names(top, header)

    try:
        cells = text(header=header)
        # pandas makes an index of a first row's extra cells, and pads a short row.
        ragged = not isinstance(cells.index, pandas.RangeIndex) or (
            "on_bad_lines" not in options and (cells.iloc[:, -1] == "").any()
        )
    except pandas.errors.ParserError:
        ragged = True
    shape = {"header": header, "index_col": None}
    if ragged:
        _check_widths(text, header, len(columns), _widest(top, header), options)
    if ragged or "usecols" in options:
        shape |= {"index_col": False, "usecols": lambda _: True}
        cells = text(**shape)

    # Nullable types keep integers whole across an empty row, and a cell of spaces is a gap.
    defaults = {"dtype_backend": "numpy_nullable", "skipinitialspace": options.get("sep") != " "}
    frame = pandas.read_csv(path, **{**defaults, **shape, **options, "header": header})
    frame = frame.reset_index(drop=not any(frame.index.names))
    if len(frame) != len(cells):
        problem = "Spaces before a quote leave it unclear where the rows end."
        raise ValueError(explain(problem, "Pass skipinitialspace=True, or False."))
    unowned = cells[~_is_filled(cells[[needed]])[needed]]
    empty = unowned.index[~_is_filled(unowned).any(axis="columns")]
    frame, cells = frame.drop(index=empty), cells.drop(index=empty)
    if not holds_ids:
        _check_footer(cells, options)
        return _as_written(frame, cells, None, options)
    if _is_chosen(needed, options, "converters"):
        frame[needed] = cells[needed].map(options["converters"][needed])
    else:
        frame[needed] = cells[needed]
        _check_ids(cells[needed], options)
    return _as_written(frame, cells, needed, options)


def _as_written(frame: Any, cells: Any, client_column: Any, options: Mapping[str, Any]) -> Any:
    """The frame, checked against its cells. In a column of text, "NA" and "None" are words."""
    columns = {}
    for name, column in frame.items():
        written = cells.get(name)
        if written is None or name == client_column or _is_chosen(name, options, "converters"):
            columns[name] = column
        elif str(name).startswith("Unnamed: ") and (written == "").all():
            continue
        elif column.dtype.kind in "iuf":
            csv_numbers.check_marks(name, written, options)
            columns[name] = column
        elif column.dtype.kind == "O":
            if not _is_chosen(name, options, "dtype"):
                csv_numbers.check_is_text(name, column.dropna().astype(str))
            columns[name] = written.mask(column.isna() & _is_chosen(name, options, "na_values"))
        else:
            columns[name] = column
    return type(frame)(columns)


def _is_filled(cells: Any) -> Any:
    return cells.fillna("").apply(lambda column: column.astype(str).str.strip()) != ""


def _check_footer(cells: Any, options: Mapping[str, Any]) -> None:
    """Refuse a last row of totals, unless earlier rows show that its word is an ordinary value."""
    if "skipfooter" in options:
        return
    for name, column in cells.items():
        if column[-1:].str.fullmatch(_TOTAL, case=False).any():
            word = column.iloc[-1]
            if (column == word).sum() == 1:
                raise _footer_error(f"with {word!r} in column {name!r}")


def _footer_error(mark: str) -> ValueError:
    problem = f"The last row, {mark}, looks like a footer."
    return ValueError(explain(problem, "Pass skipfooter=1, or skipfooter=0 to keep it."))


def _check_ids(ids: Any, options: Mapping[str, Any]) -> None:
    """Refuse the clients that a spreadsheet makes by accident."""
    if "skipfooter" not in options and ids[-1:].str.fullmatch(_TOTAL, case=False).any():
        raise _footer_error(f"of the client {ids.iloc[-1]!r}")
    bare = ids.str.strip()
    padded = ids != bare
    if padded.any() and (twins := ids[padded & bare.isin([*ids[~padded].unique(), ""])]).size:
        raise ValueError(
            explain(
                f"Only spaces tell the client {twins.iloc[0]!r}, in row {twins.index[0] + 1}, "
                f"from {twins.iloc[0].strip()!r}.",
                f"Pass converters={{{ids.name!r}: str.strip}}, or str to keep them apart.",
            )
        )


def _is_chosen(name: Any, options: Mapping[str, Any], option: str) -> bool:
    choice = options.get(option)
    return name in choice if isinstance(choice, Mapping) else choice is not None


def _is_read_in_c(options: Mapping[str, Any]) -> bool:
    separator = options.get("sep", ",")
    simple = separator is not None and (len(separator) == 1 or separator == r"\s+")
    return simple and options.get("engine", "c") == "c" and not options.get("skipfooter")


def _first_filled_row(top: Reader) -> int:
    row = 0
    while all(name.startswith("Unnamed: ") for name in top(header=row).columns):
        row += 1
    return row


def _widest(top: Reader, header: int | None) -> int:
    """The most cells in the header, or in a row above it."""
    rows = [None] if header is None else range(header + 1)
    return max(len(top(header=row, names=None).columns) for row in rows)


def _check_names(top: Reader, header: int) -> None:
    names = top(header=None, names=range(_widest(top, header)), nrows=header + 1).iloc[-1]
    for name, count in collections.Counter(names).items():
        if name.startswith(" ") and name.strip():
            problem = f"A space stands before the column name {name!r}."
            raise ValueError(explain(problem, "Pass skipinitialspace=True."))
        if name and count > 1:
            way_out = "Rename them in the file, or pass header=0 and names=[...]."
            raise ValueError(explain(f"{count} columns are named {name!r}.", way_out))


def _check_widths(
    text: Reader, header: int | None, width: int, widest: int, options: Mapping[str, Any]
) -> None:
    """Refuse a row with too few cells, or with a value beyond the last column."""
    above, room = 0 if header is None else header + 1, max(width, widest)
    # Only the slow parser tells a cell that is absent from one that is empty.
    cells = text(
        header=None,
        names=range(room + 1),
        nrows=None if options.get("nrows") is None else options["nrows"] + above,
        dtype=object,
        **_SLOW_PARSER,
        on_bad_lines=lambda row: [*row[:room], "".join(row[room:])],
    ).iloc[above:]
    cells = cells[cells[width - 1].isna() | cells[width].notna()]
    filled = _is_filled(cells)
    short = cells[width - 1].isna() & filled.any(axis="columns")
    long = filled.iloc[:, width:].any(axis="columns")
    if (short | long).any():
        row = (short | long).idxmax()
        problem = (
            f"Row {row - above + 1} has {'more' if long[row] else 'fewer'} cells than the "
            f"{width} columns: {cells.loc[row].dropna().tolist()!r:.200}."
        )
        way_out = (
            "Quote each value that holds the separator, such as a decimal comma, or pass sep."
            if long[row]
            else 'For a footer pass skipfooter. To read absent cells as gaps, on_bad_lines="error".'
        )
        raise ValueError(explain(problem, way_out))


def _no_such_column(
    top: Reader, path: Path, needed: Any, columns: list[Any], options: Mapping[str, Any]
) -> ValueError:
    """The error for a header without the needed column, with the options that would find it."""
    whole_lines = {"sep": "\x1f", "quoting": 3, "skip_blank_lines": False}
    start = {"header": None, "names": [0], "skiprows": None, "nrows": _TITLE_LINES}
    lines = top(**whole_lines, **start, **_SLOW_PARSER, on_bad_lines="skip")[0].fillna("")
    if any("\0" in line for line in lines):
        return _wrong_encoding(path, "it has zero bytes")
    problem = f"There is no column {needed!r} among {columns!r:.300}."
    used = options.get("sep", ",")
    for number, line in enumerate(lines):
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            names = [name.strip(' "') for name in re.split(re.escape(separator), line)]
            if len(names) < 2 or str(needed) not in names:
                continue
            causes = []
            if any(above.strip(" ,;\t|") for above in lines[:number]):
                causes.append(f"A title stands above the header: pass skiprows={number}.")
            if separator != used:
                causes.append(
                    f"Its separators are {_SEPARATORS[separator]}: pass sep={separator!r}."
                )
            if f" {needed}" in columns:
                causes.append("Spaces follow its separators: pass skipinitialspace=True.")
            if causes:
                return ValueError(explain(problem, " ".join(causes)))
    way_out = "Check the name. If the file has no header, pass names=[...]."
    return ValueError(explain(problem, way_out))


def _wrong_encoding(path: Path, cause: str) -> ValueError:
    return ValueError(
        explain(
            f"{path} is not text in the expected encoding: {cause}.",
            'Pass its encoding, such as encoding="utf-16", "cp1252" or "latin-1".',
        )
    )
