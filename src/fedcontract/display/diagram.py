"""A computation as an SVG picture: the server's lane above, the clients' below, time to the right.

The picture paints its own background, so it is legible on any page. It has no style sheet and no
ids, because those would leak into the page and into the other pictures on it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Literal

import attrs

from fedcontract.compiler.disclosure.crossings import stages_of
from fedcontract.compiler.plan import Block, Plan
from fedcontract.compiler.staging import plan_of
from fedcontract.display import cards
from fedcontract.display.cards import Card, Row
from fedcontract.display.text import counted, escaped, fitted, width
from fedcontract.templates.processes import IterativeProcess
from fedcontract.tracing.computation import Computation, closed_body
from fedcontract.types.algebra import StructType

Lane = Literal["server", "between", "clients"]

_MAX_EXCHANGES = 8
_TEXT_COLUMNS, _NOTE_COLUMNS = 40, 30
# Lengths in pixels. The font is monospaced, so that the width of text is known without the font.
_FONT, _CHARACTER, _LINE = 12, 7.3, 17
_PAD, _GAP, _GUTTER, _TITLE, _ARROW = 9, 14, 44, 38, 24
_FAMILY = "Menlo, Consolas, 'DejaVu Sans Mono', monospace"
_PAPER, _INK, _FAINT = "#ffffff", "#1f2328", "#57606a"
_TINTS = {"server": "#e8f0fb", "between": "#fff8ec", "clients": "#e7f5ec"}
_COLOURS = {"server": "#1f5aa6", "between": "#9a5200", "clients": "#17693a"}


@attrs.frozen
class _Box:
    """A card in its lane, across the columns from `first` to `last`."""

    card: Card
    lane: Lane
    first: int
    last: int
    role: Literal["work", "values", "down", "up"] = "work"

    @property
    def width(self) -> float:
        rows = map(_clipped, self.card)
        columns = max(width(text) + width(note) + 2 * bool(text and note) for text, note in rows)
        return columns * _CHARACTER + 2 * _PAD

    @property
    def height(self) -> float:
        return len(self.card) * _LINE + 2 * _PAD - 4


def to_svg(computation: Computation | IterativeProcess) -> str:
    """The diagram of a computation, or of a process's round, as the text of an SVG file."""
    if isinstance(computation, IterativeProcess):
        computation = computation.next
    plan = plan_of(closed_body(computation))
    boxes = [box for box in _boxes(plan) if box.card]
    edges, lanes = _column_edges(boxes), _lane_edges(boxes)
    name, caption = fitted(plan.name, 60), _caption(len(plan.exchanges))
    title_width = (width(name) + len(caption) + 3) * _CHARACTER + 2 * _GAP
    right, bottom = round(max(edges[-1] + _GAP / 2, title_width)), lanes["clients"][1] + _GAP / 2
    shapes = [
        f"<title>{escaped(name)}: {caption}</title>",
        _rectangle(0.5, 0.5, right - 1, bottom - 1, _PAPER, "#d0d7de"),
        _text(_GAP, 24, name, _INK, 'font-weight="bold"'),
        _text(right - _GAP, 24, caption, _FAINT, 'text-anchor="end"'),
        *_lane("server", *lanes["server"], right),
        *_lane("clients", *lanes["clients"], right),
    ]
    for box in boxes:
        left, end = edges[box.first], edges[box.last + 1] - _GAP
        if box.lane == "between":
            above, below = (_landing(x, box.first, boxes, *lanes[x]) for x in ("server", "clients"))
            way = (above, below) if box.role == "down" else (below, above)
            shapes.append(_arrow((left + end) / 2, *way))
        shapes += ["<g>", *_drawn(box, left, end, *lanes[box.lane]), "</g>"]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{right}" '
            f'height="{bottom:g}" viewBox="0 0 {right} {bottom:g}" font-family="{_FAMILY}" '
            f'font-size="{_FONT}">',
            *shapes,
            "</svg>\n",
        ]
    )


def _caption(exchanges: int) -> str:
    if exchanges > _MAX_EXCHANGES:
        return f"the first {_MAX_EXCHANGES} of {exchanges:,} exchanges; traffic is per client"
    return (
        f"{counted(exchanges, 'exchange')}; traffic is per client" if exchanges else "no exchange"
    )


def _boxes(plan: Plan) -> Iterator[_Box]:
    """An exchange has a column for the way down, and one for the way up.

    The clients' work spans the two. The server's spans the way up and the next way down.
    """
    at_server, at_clients = cards.ends("takes", plan.signature.parameter or StructType([]))
    yield _Box(at_server, "server", 0, 0, "values")
    yield _Box(at_clients, "clients", 0, 0, "values")
    stages, up = stages_of(plan), 0
    end = max(2, 2 * min(len(stages), _MAX_EXCHANGES + 1) + 1)
    for phase in plan.schedule:
        if isinstance(phase, Block):
            # A step that only takes the clients' values in is drawn as their way up.
            own = [x for x in phase.steps if not any(slot.at_clients for slot in x.inputs)]
            yield _Box(cards.work(own), "server", max(up, 1), min(up + 1, end - 1))
            continue
        stage, down, up = stages[phase.index], up + 1, up + 2
        if phase.index == _MAX_EXCHANGES:
            rest = counted(len(stages) - _MAX_EXCHANGES, "more exchange")
            yield _Box((Row("not drawn", is_heading=True), Row(rest)), "clients", up, up)
            break
        sent = cards.crossings(stage.frozen, " once") + cards.crossings(stage.down)
        yield _Box(sent, "between", down, down, "down")
        yield _Box(cards.work(phase.stage.local), "clients", down if sent else up, up)
        yield _Box(cards.crossings(stage.up), "between", up, up, "up")
    at_server, at_clients = cards.ends("returns", plan.signature.result)
    yield _Box(at_server, "server", end, end, "values")
    yield _Box(at_clients, "clients", end, end, "values")


def _column_edges(boxes: list[_Box]) -> list[float]:
    """The left edge of each column, and then the right edge of the last."""
    widths = [0.0] * (max((box.last for box in boxes), default=0) + 1)
    for box in sorted(boxes, key=lambda box: box.last - box.first):
        columns = range(box.first, box.last + 1)
        missing = max(0, box.width + _GAP - sum(widths[column] for column in columns))
        for column in columns:
            widths[column] += missing / len(columns)
    return [round(edge) for edge in itertools.accumulate(widths, initial=_GUTTER)]


def _lane_edges(boxes: list[_Box]) -> dict[str, tuple[float, float]]:
    """The top and bottom of each lane."""
    edges: dict[str, tuple[float, float]] = {}
    top: float = _TITLE
    lane: Lane
    for lane in ("server", "between", "clients"):
        heights = [box.height for box in boxes if box.lane == lane]
        if lane == "between":
            height = max(heights) + 2 * _ARROW if heights else _GAP
        else:
            height = max([3 * _LINE, *heights]) + 2 * _PAD
        edges[lane], top = (top, top + height), top + height
    return edges


def _lane(lane: Lane, top: float, bottom: float, right: float) -> Iterator[str]:
    yield _rectangle(_GAP / 2, top, right - _GAP, bottom - top, _TINTS[lane], "none")
    x, y = _GUTTER - _GAP - 1, (top + bottom) / 2
    turned = f'transform="rotate(-90 {x:g} {y:g})" text-anchor="middle" font-weight="bold"'
    yield _text(x, y, lane.upper(), _COLOURS[lane], turned)
    line = f"M{_GUTTER} {y:g}H{right - 1.5 * _GAP:g}"
    yield f'<path d="{line}" stroke="{_COLOURS[lane]}" stroke-opacity=".45"/>'


def _landing(lane: str, column: int, boxes: list[_Box], top: float, bottom: float) -> float:
    """Where an arrow meets a lane: at the edge of a card, or else on the lane's line."""
    if not any(box.lane == lane and box.first <= column <= box.last for box in boxes):
        return (top + bottom) / 2
    return bottom - _PAD if lane == "server" else top + _PAD


def _drawn(box: _Box, left: float, right: float, top: float, bottom: float) -> Iterator[str]:
    colour = _COLOURS[box.lane]
    height = bottom - top - 2 * _PAD if box.role == "work" else box.height
    y = (top + bottom - height) / 2
    fill = _PAPER if box.role == "work" else _TINTS[box.lane]
    yield _rectangle(left, y, right - left, height, fill, colour, is_dashed=box.role == "values")
    for index, row in enumerate(box.card):
        text, note = _clipped(row)
        baseline = y + _PAD + _FONT - 1 + index * _LINE
        ink, weight = (colour, 'font-weight="bold"') if row.is_heading else (_INK, "")
        if text:
            yield _text(left + _PAD, baseline, text, ink, weight)
        if note and not text:
            yield _text(left + _PAD, baseline, note, _FAINT, "")
        elif note:
            ink = colour if row.is_heading else _FAINT
            yield _text(right - _PAD, baseline, note, ink, 'text-anchor="end"')


def _clipped(row: Row) -> tuple[str, str]:
    return fitted(row.text, _TEXT_COLUMNS), fitted(row.note, _NOTE_COLUMNS)


def _arrow(x: float, start: float, tip: float) -> str:
    back, colour = -11 if tip > start else 11, _COLOURS["between"]
    return (
        f'<path d="M{x:g} {start:g}V{tip + back:g}" stroke="{colour}" stroke-width="2"/>'
        f'<path d="M{x:g} {tip:g}l-6 {back}h12z" fill="{colour}"/>'
    )


def _rectangle(
    x: float,
    y: float,
    across: float,
    down: float,
    fill: str,
    stroke: str,
    *,
    is_dashed: bool = False,
) -> str:
    dashes = ' stroke-dasharray="3 3"' if is_dashed else ""
    return (
        f'<rect x="{x:g}" y="{y:g}" width="{across:g}" height="{down:g}" rx="6" '
        f'fill="{fill}" stroke="{stroke}"{dashes}/>'
    )


def _text(x: float, y: float, text: str, colour: str, attributes: str) -> str:
    opening = f'text x="{x:g}" y="{y:g}" fill="{colour}" {attributes}'.rstrip()
    return f"<{opening}>{escaped(text)}</text>"
