"""A first guess at a schema's columns, from a sample table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedcontract.data.spellings import column_named, usual_spellings
from fedcontract.data.tables.columns import Column
from fedcontract.data.tables.sources import TableSource


def drafted(source: Any, names: Sequence[str] | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """The type or the categories of each of these columns, or of all."""
    table = TableSource.read(source, names or [], options)
    own = {name: column_named(name, table.chosen_names) for name in names or table.chosen_names}
    return {name: _guess(table.column(found)) for name, found in own.items()}


def _guess(column: Column) -> Any:
    if column.values.dtype != object:
        is_whole = column.values.dtype.kind in "iu"
        return "flag" if column.is_flag else "integer" if is_whole else "number"
    distinct, counts = np.unique(column.values[column.values != b""], return_counts=True)
    texts = [text.decode(errors="backslashreplace") for text in distinct]
    if column.is_verbatim:
        return texts
    return [text for _, text in sorted(usual_spellings(texts, counts).items()) if text]
