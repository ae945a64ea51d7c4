"""What all plots share: a figure that shows in a notebook, and labels that stay text."""

from __future__ import annotations

import functools
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fedcontract.display.text import fitted
from fedcontract.extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Without these, matplotlib reads users' text between dollar signs as a formula.
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def legend(axes: Axes, handles: Sequence[Any], labels: Sequence[str], **options: Any) -> None:
    """Add a legend whose labels stay as they are written."""
    # The labels are set afterwards, because a legend drops any that starts with an underscore.
    box = axes.legend(handles, ["-"] * len(labels), frameon=False, **options)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=fitted(label, 40), **AS_TEXT)


def new(across: float, down: float) -> Figure:
    """A figure made outside pyplot, which would show it a second time and keep it alive."""
    figure = require("matplotlib.figure", "plots").Figure((across, down), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.1, h_pad=0.1)
    figure._repr_png_ = functools.partial(_png, figure)
    return figure  # type: ignore[no-any-return]


def _png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()
