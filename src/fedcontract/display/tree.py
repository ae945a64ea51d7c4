"""A type as an HTML tree whose branches fold."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from fedcontract.display.text import escaped, folded
from fedcontract.types.algebra import FederatedType, FunctionType, SequenceType, StructType, Type

_MAX_FIELDS = 50
_MAX_ROWS = 500
_OPEN_LEVELS = 6
# Translucent, so that the page's own text colour is legible on them in any theme.
_BADGES = {"SERVER": "rgba(56,132,244,.22)", "CLIENTS": "rgba(46,170,90,.25)"}
_BRANCH = "margin-left:.3em;padding-left:1.2em;border-left:1px solid rgba(128,128,128,.4)"


def tree(whole: Type) -> str:
    """A type with a line for each field. A very large one is cut short, and says so."""
    rows = _node(whole, "", 0, itertools.count())
    return f'<div style="font-family:monospace;line-height:1.6">{rows}</div>'


def _node(whole: Type, label: str, level: int, rows: Iterator[int]) -> str:
    line = (f"<b>{escaped(label)}</b>: " if label else "") + _heading(whole)
    branches = _branches(whole)
    if not branches:
        return f"<div>{line}</div>"
    shown = []
    for name, member in branches[:_MAX_FIELDS]:
        if next(rows) >= _MAX_ROWS:
            break
        shown.append(_node(member, name, level + 1, rows))
    if hidden := len(branches) - len(shown):
        shown.append(f"<div>and {hidden:,} more</div>")
    contents = f'<div style="{_BRANCH}">{"".join(shown)}</div>'
    return folded(line, contents, is_open=level < _OPEN_LEVELS)


def _heading(whole: Type) -> str:
    """A type's notation without the fields, which its branches show."""
    match whole:
        case FederatedType():
            member = _heading(whole.member)
            style = f"background:{_BADGES[whole.placement.name]};border-radius:3px;padding:0 3px"
            badge = f'<span style="{style}">@{whole.placement}</span>'
            return (member if whole.all_equal else f"{{{member}}}") + badge
        case SequenceType():
            return f"{_heading(whole.element)}*"
        case StructType():
            return escaped("<…>" if len(whole) else "<>")
        case FunctionType():
            return escaped("( -> …)" if whole.parameter is None else "(… -> …)")
    return escaped(str(whole))


def _branches(whole: Type) -> list[tuple[str, Type]]:
    match whole:
        case StructType():
            return [(name or f"[{at}]", member) for at, (name, member) in enumerate(whole.items())]
        case FunctionType():
            taken = [] if whole.parameter is None else [("takes", whole.parameter)]
            return [*taken, ("returns", whole.result)]
    return [branch for child in whole.children() for branch in _branches(child)]
