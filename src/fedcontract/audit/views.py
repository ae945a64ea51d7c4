"""A report as text and as HTML. Both show all of it, and a name from a file stays text in both."""

from __future__ import annotations

import html
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import attrs

from fedcontract.audit.crossings import Crossing, Way
from fedcontract.escaping import printable

if TYPE_CHECKING:
    from fedcontract.audit.reports import Report

WAYS: dict[Way, str] = {
    "broadcast": "broadcast",
    "sum": "plain sum",
    "min": "plain min",
    "max": "plain max",
    "custom": "custom aggregate",
    "secure_sum": "secure sum",
    "flag": "one bit",
    "as_is": "as it is",
}
_REMARKS: dict[str, set[Way]] = {
    "The server sees each client's input to a plain sum, min or max.": {"sum", "min", "max"},
    "The server sees each client's input to a custom aggregate.": {"custom"},
    "The server learns each one-bit flag, with the id of its client.": {"flag"},
    "The server sees each value that leaves as it is.": {"as_is"},
    "A secure sum hides its inputs only where it is masked, and not in a simulation.": {
        "secure_sum"
    },
    "This report says how a value leaves, and not what it encodes.": set(WAYS),
}


@attrs.frozen
class _Section:
    title: str
    rows: Sequence[Sequence[str]]

    @property
    def heading(self) -> str:
        return self.title if self.rows else f"{self.title}: none"


def as_text(report: Report) -> str:
    """A report for a terminal."""
    lines = [f"Contract {printable(report.name)}", f"SHA-256 {report.sha256}", ""]
    for section in _sections(report):
        rows = [list(map(printable, row)) for row in section.rows]
        widths = [min(max(map(len, column)), 32) for column in zip(*rows, strict=True)]
        lines.append(section.heading)
        lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    remarks = remarks_on(report)
    return "\n".join([*lines, "", *remarks] if remarks else lines)


def as_html(report: Report) -> str:
    """A report for a notebook. The classes keep MathJax from reading `$...$` as a formula."""

    def tag(name: str, text: str, style: str = "text-align:left") -> str:
        return f'<{name} style="{style}">{html.escape(printable(text))}</{name}>'

    parts = [f"<p>{tag('b', report.name)}<br>SHA-256 <code>{report.sha256}</code></p>"]
    for section in _sections(report):
        rows = "".join(f"<tr>{''.join(tag('td', x) for x in row)}</tr>" for row in section.rows)
        summary = tag("summary", section.heading, "display:list-item;cursor:pointer")
        table = f"<details open>{summary}<table>{rows}</table></details>"
        parts.append(table if rows else tag("div", section.heading))
    parts += [tag("p", remark, "opacity:.7") for remark in remarks_on(report)]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _sections(report: Report) -> Iterator[_Section]:
    for number, stage in enumerate(report.stages, 1):
        yield _values(f"Stage {number}, values sent down", stage.down)
        yield _values(f"Stage {number}, values that leave each client", stage.up)
    yield _Section("Columns read", [[name] for name in report.columns])
    yield _Section("State that stays at each client", [[each] for each in report.client_state])
    yield _Section("Ops not known to be pure", [[x.name, x.reach, x.place] for x in report.ops])
    leaves = [[leaf.name, leaf.type, leaf.place] for leaf in report.python_leaves]
    yield _Section("Python leaves that clients run", leaves)


def _values(title: str, values: Sequence[Crossing]) -> _Section:
    if values:
        known = sum(value.bytes or 0 for value in values)
        is_exact = all(value.bytes is not None for value in values)
        title += f" ({'' if is_exact else 'at least '}{_size(known)})"
    return _Section(title, [[WAYS[x.how], x.type, _size(x.bytes), x.place] for x in values])


def _size(count: int | None) -> str:
    return "any size" if count is None else f"{count:,} B"


def remarks_on(report: Report) -> list[str]:
    """What the server learns by each way that is used, and what the report cannot know."""
    used = {value.how for value in report.uploads}
    return [remark for remark, ways in _REMARKS.items() if ways & used]
