"""The HTML that a notebook shows for each kind of object. Colours come from the page's theme."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from fedcontract.data.client_data import ClientData
from fedcontract.data.in_memory import ArrayClientData
from fedcontract.display.diagram import to_svg
from fedcontract.display.text import counted, escaped, folded, in_units
from fedcontract.display.tree import tree
from fedcontract.simulation.history import History, is_traffic
from fedcontract.templates.processes import IterativeProcess
from fedcontract.tracing.computation import Computation
from fedcontract.types.algebra import FederatedType, FunctionType, Type, contains

T = TypeVar("T")

_AT_EACH_END = 5
_MAX_METRICS = 16
_MAX_FAILURES = 10


def attach() -> None:
    """Give each class that has a view the method `_repr_html_`, which notebooks look for.

    The classes lie in lower layers, so they cannot import their views.
    """
    views: dict[Any, Callable[[Any], str]] = {
        Type: tree,
        Computation: _computation,
        IterativeProcess: _process,
        ClientData: _client_data,
        History: _history,
    }
    for kind, view in views.items():
        kind._repr_html_ = _framed(view)


def _framed(view: Callable[[T], str]) -> Callable[[T], str]:
    """The CSS classes of the frame keep MathJax from reading users' `$...$` as a formula."""
    return lambda value: f'<div class="tex2jax_ignore mathjax_ignore">{view(value)}</div>'


def _computation(value: Computation) -> str:
    signature = value.type_signature
    if value.captured:
        remark = "uses values of the computation around it"
    elif any(contains(side, FunctionType) for side in signature.children()):
        remark = "takes or returns a function, so it has no plan of its own"
    elif not contains(signature, FederatedType):
        remark = "is local: it runs where it is called"
    else:
        try:
            picture = f'<div style="overflow-x:auto">{to_svg(value)}</div>'
        except ValueError as error:  # Inlining can take a program past the compiler's limit.
            remark = f"cannot be drawn. {escaped(str(error))}"
        else:
            return picture + folded("type signature", tree(signature))
    return _title(value.body.name, remark) + tree(signature)


def _process(value: IterativeProcess) -> str:
    title = _title(type(value).__name__, "runs this in each round")
    return title + _computation(value.next) + folded("state", tree(value.state_type))


def _client_data(value: ClientData) -> str:
    ids = value.client_ids
    shown = ", ".join("…" if x is None else f"<code>{escaped(x, 40)}</code>" for x in _ends(ids))
    element = tree(value._element_type())
    remark = f"of {counted(len(ids), 'client')}"
    if isinstance(value, ArrayClientData):  # Any other kind would have to be read to be counted.
        sizes = np.diff(value._offsets)
        remark += f" and {counted(sizes.sum(), 'example')}, {sizes.min():,} to {sizes.max():,} each"
    title = _title("ClientData", remark)
    return f"{title}<p>{shown}</p>{folded('each element', element, is_open=True)}"


def _history(value: History) -> str:
    parts = [_title("History", f"of {counted(len(value), 'round')}")]
    if value.stop_reason is not None:
        parts.append(f"<p>Stopped early: {escaped(value.stop_reason)}.</p>")
    if value.rounds:
        parts.append(_rounds(value))
    if failures := value.failures:
        rows = [
            [str(x.round), x.client_id, x.error_type, " ".join(x.message.split())]
            for x in failures[:_MAX_FAILURES]
        ]
        table = _table(["round", "client", "error", "message"], rows, "left")
        first = f", the first {len(rows)}" if len(rows) < len(failures) else ""
        parts.append(folded(counted(len(failures), "failure") + first, table, is_open=True))
    return "".join(parts)


def _rounds(history: History) -> str:
    """The first and last rounds, without the metrics that are zero or empty throughout."""
    every = history.metric_names
    names = [name for name in every if any(history.series(name).values()) or _is_score(name)]
    names = sorted(names, key=lambda name: not _is_score(name))[:_MAX_METRICS]
    rows = [
        ["…"] * (len(names) + 1)
        if record is None
        else [str(record.number), *(_cell(name, record.metrics.get(name)) for name in names)]
        for record in _ends(history.rounds)
    ]
    table = _table(["round", *names], rows, "right")
    if len(names) == len(every):
        return table
    hidden = counted(len(every) - len(names), "more metric")
    return f'{table}<p style="opacity:.7">{hidden} in <code>to_dataframe()</code></p>'


def _is_score(name: str) -> bool:
    return name.endswith(("loss", "accuracy", "epsilon"))


def _cell(name: str, value: Any) -> str:
    if is_traffic(name) and isinstance(value, int | float):
        return "varies" if math.isnan(value) else in_units(value)
    if isinstance(value, list):
        items = [_cell("", item) for item in value[:3]] + ["…"] * (len(value) > 3)
        return f"[{', '.join(items)}]"
    if isinstance(value, float):
        return f"{value:#.4g}".removesuffix(".")
    return "" if value is None else str(value)


def _ends(items: Sequence[T]) -> list[T | None]:
    """The first and the last few items, with None for those between."""
    if len(items) <= 2 * _AT_EACH_END + 1:
        return list(items)
    return [*items[:_AT_EACH_END], None, *items[-_AT_EACH_END:]]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        return "".join(f'<{tag} style="text-align:{align}">{cell}</{tag}>' for cell in cells)

    head = line("th", (escaped(name).replace("/", "/<wbr>") for name in header))
    body = "".join(f"<tr>{line('td', (escaped(x, 300) for x in row))}</tr>" for row in rows)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div style="overflow-x:auto">{table}</div>'


def _title(name: str, remark: str) -> str:
    return f"<p><b>{escaped(name)}</b> {remark}</p>"
