"""The errors of a spreadsheet's formulas, such as #N/A, which a CSV file holds as text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fedcontract.data.tables.options import (
    chosen_columns,
    has_usual_gaps,
    verbatim_columns,
)
from fedcontract.extras import require

# A list and not a pattern, since text such as "#WOW!" is a value.
FORMULA_ERRORS = [
    *("#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"),
    *("#BLOCKED!", "#CALC!", "#CONNECT!", "#ERROR!", "#FIELD!", "#SPILL!", "#UNKNOWN!"),
    # Excel exports them in its own language: here German, French and Spanish.
    *("#NV", "#BEZUG!", "#WERT!", "#ZAHL!", "#ÜBERLAUF!"),
    *("#NOM?", "#NOMBRE!", "#NUL!", "#PROPAGATION!", "#VALEUR!"),
    *("#N/D", "#¿NOMBRE?", "#¡DIV/0!", "#¡NULO!", "#¡NUM!", "#¡REF!", "#¡VALOR!"),
]


def without_errors(
    columns: Sequence[Any], names: Sequence[str], options: Mapping[str, Any]
) -> list[Any]:
    """Replace the errors in Arrow arrays of text by empty cells, as reading a workbook does."""
    arrow, compute = require("pyarrow", "tables"), require("pyarrow.compute", "tables")

    def cleared(cells: Any) -> Any:
        # Comparing each cell would slow reading by a third, and most columns have no "#".
        texts = (chunk.buffers()[2] for chunk in arrow.chunked_array(cells).chunks)
        if not any(text and b"#" in text.to_pybytes() for text in texts):
            return cells
        failed = compute.is_in(compute.utf8_trim_whitespace(cells), arrow.array(FORMULA_ERRORS))
        return compute.if_else(failed, "", cells)

    converters = options.get("converters") or {}
    if not has_usual_gaps(options) or not isinstance(converters, Mapping):
        return list(columns)
    as_written = {*chosen_columns(converters, names), *verbatim_columns(options, names)}
    return [x if name in as_written else cleared(x) for name, x in zip(names, columns, strict=True)]
