"""Plots, drawn with matplotlib."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fedcontract.data.client_data import ClientData
from fedcontract.data.tables.codes import Examples
from fedcontract.display import figures
from fedcontract.display.labels import label_counts, label_position
from fedcontract.display.text import counted, fitted
from fedcontract.extras import require
from fedcontract.simulation.history import History, is_traffic
from fedcontract.types.parts import Array
from fedcontract.types.source import explain, type_error

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANELS_IN_A_ROW = 3
_DEFAULT_CLIENTS, _MAX_CLIENTS = 30, 200
_MAX_COLOURS, _MAX_LABELS = 20, 1000


def plot_learning_curves(
    history: History | Mapping[str, History], metrics: str | Sequence[str] | None = None
) -> Figure:
    """Plot metrics by round, for one history or for a mapping from names to histories.

    Metrics whose names end alike, such as `train/loss` and `eval/loss`, share a panel. The default
    is the model's metrics, and epsilon.
    """
    runs = history if isinstance(history, Mapping) else {"": history}
    if not all(isinstance(run, History) for run in runs.values()):
        raise type_error(f"Expected a History, or a mapping of them, but got {history!r:.100}.")
    panels = collections.defaultdict(list)
    for name in _chosen(list(runs.values()), metrics):
        panels[name.rpartition("/")[2]].append(name)

    columns = min(len(panels), _PANELS_IN_A_ROW)
    rows = math.ceil(len(panels) / columns)
    figure, colours = figures.new(4.2 * columns, 3.1 * rows), dict[str, str]()
    for index, (title, names) in enumerate(panels.items(), 1):
        axes, labels = figure.add_subplot(rows, columns, index), []
        for run_name, run in runs.items():
            for name in (name for name in names if name in run.metric_names):
                label = f"{run_name} {name.rpartition('/')[0]}".strip()
                series, colour = run.series(name), colours.setdefault(label, f"C{len(colours)}")
                marker = "." if len(series) <= 30 else ""
                axes.plot(list(series), list(series.values()), marker=marker, color=colour)
                labels.append(label)
        axes.set_title(fitted(title, 40), **figures.AS_TEXT)
        axes.set_xlabel("round")
        axes.locator_params("x", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if any(labels):
            figures.legend(axes, axes.lines, labels)
    return figure


def _chosen(runs: Sequence[History], metrics: str | Sequence[str] | None) -> list[str]:
    kinds = collections.defaultdict(set)
    for record in (record for run in runs for record in run):
        for name, value in record.metrics.items():
            kinds[name].add(type(value))
    numeric = [name for name in kinds if all(issubclass(x, int | float) for x in kinds[name])]
    if metrics is None:
        real = [name for name in numeric if any(issubclass(x, float) for x in kinds[name])]
        usual = [x for x in real if x.startswith(("train/", "eval/", "central/", "epsilon"))]
        metrics = usual or [x for x in real if x != "seconds" and not is_traffic(x)]
    chosen = [metrics] if isinstance(metrics, str) else list(metrics)
    unknown = [name for name in chosen if name not in numeric]
    if unknown or not chosen:
        problem = f"{unknown[0]!r} is not a number in the history." if unknown else "No curve."
        raise ValueError(explain(problem, f"The metrics that can be plotted are {numeric}."))
    return chosen


def plot_labels_by_client(
    client_data: ClientData,
    label: str | int | None = None,
    *,
    client_ids: Sequence[str] | None = None,
) -> Figure:
    """Plot each client's examples by label, as stacked bars or, for many labels, a heat map.

    `label` is the name or position of a field: by default `y`, `label`, or the second of a pair.
    Only the `client_ids` are read, by default the first 30.
    """
    if not isinstance(client_data, ClientData):
        raise type_error(f"Expected ClientData but got {client_data!r:.100}.")
    ids = client_data.client_ids[:_DEFAULT_CLIENTS] if client_ids is None else client_ids
    if isinstance(ids, str) or not 0 < len(ids) <= _MAX_CLIENTS:
        raise ValueError(explain(f"The plot needs a list of 1 to {_MAX_CLIENTS} client ids."))
    position = label_position(client_data, label)
    counts = [label_counts(client_data, client, position) for client in ids]
    labels = sorted({x for own in counts for x in own}, key=lambda x: (x is None, x))
    if len(labels) > _MAX_LABELS:
        problem = f"The field has {len(labels):,} values, but the limit is {_MAX_LABELS:,} labels."
        raise ValueError(explain(problem, "Pass the field that holds the class as label."))
    table = np.array([[own.get(x, 0) for x in labels] for own in counts])

    figure = figures.new(7, 1.6 + 0.22 * max(len(ids), min(len(labels), 10)))
    axes = figure.add_subplot()
    draw = _stacked_bars if len(labels) <= _MAX_COLOURS else _heat_map
    if isinstance(client_data, Examples) and client_data.class_names is not None and position == 1:
        labels = [client_data.class_names[code] for code in labels]
    draw(axes, table, [_label_text(x) for x in labels])
    axes.set_yticks(range(len(ids)), [fitted(client, 30) for client in ids], **figures.AS_TEXT)
    axes.set_ylim(len(ids) - 0.5, -0.5)
    axes.set_ylabel("client")
    everyone = len(client_data.client_ids)
    some = f"{len(ids)} of " if len(ids) < everyone else ""
    axes.set_title(f"Labels of {some}{counted(everyone, 'client')}")
    return figure


def _stacked_bars(axes: Axes, table: Array, labels: Sequence[str]) -> None:
    palette = require("matplotlib", "plots").colormaps["tab10" if len(labels) <= 10 else "tab20"]
    starts = table.cumsum(axis=1) - table
    bars = [
        axes.barh(range(len(table)), table[:, at], left=starts[:, at], color=palette(at))
        for at in range(len(labels))
    ]
    axes.set_xlabel("examples")
    axes.locator_params("x", integer=True, steps=[1, 2, 5, 10])
    axes.spines[["top", "right"]].set_visible(False)
    if labels:
        beside = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
        figures.legend(
            axes, bars, labels, title="label", ncols=math.ceil(len(labels) / 10), **beside
        )


def _heat_map(axes: Axes, table: Array, labels: Sequence[str]) -> None:
    image = axes.imshow(table, aspect="auto", cmap="Blues", vmin=0, interpolation="nearest")
    axes.figure.colorbar(image, ax=axes, label="examples")
    marked = range(0, len(labels), math.ceil(len(labels) / 25))
    axes.set_xticks(marked, [labels[at] for at in marked], rotation=90, **figures.AS_TEXT)
    axes.set_xlabel("label")


def _label_text(label: Any) -> str:
    if isinstance(label, bytes):
        label = label.decode(errors="backslashreplace")
    return "(missing)" if label is None else fitted(str(label), 30)
