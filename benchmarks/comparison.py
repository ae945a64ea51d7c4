"""A comparison's results as tables and a chart. Results are by workload, entrant and turn."""

import pathlib
import statistics

from matplotlib import figure, rc_context

OURS = "fedcontract"
UNCHANGED = "fedcontract, on `tf.data`"
BARE = "fedcontract, `metrics=[]`"
BY_HAND = "`hand_fused.py`"
LOOP = "A plain loop on one thread"
PEERS = ("FedJAX", "pfl", "Flower", "TFF")


def tables(results: dict) -> str:
    """Markdown: the ratios, and then each entrant's times and memory."""
    ratios = {
        "Times faster than the fastest peer": lambda own: _ratio(own, _fastest_peer(own), OURS),
        "Times faster than TFF, with only the import changed": lambda own: _ratio(
            own, "TFF", UNCHANGED
        ),
        f"Times the time of {BY_HAND}, with `metrics=[]`": lambda own: _ratio(own, BARE, BY_HAND),
    }
    return _both_tables(results, ratios)


def everyday_tables(results: dict) -> str:
    """The same for the everyday models, with the test losses."""
    rows = {
        "Times faster than pfl": lambda own: _ratio(own, "pfl", OURS),
        "Times faster than a plain loop on one thread": lambda own: _ratio(own, LOOP, OURS),
        "Test loss in fedcontract": lambda own: f"{_median(own[OURS], 'test_loss'):.4f}",
        "Test loss in pfl": lambda own: f"{_median(own['pfl'], 'test_loss'):.4f}",
    }
    return _both_tables(results, rows)


def draw(results: dict, path: pathlib.Path) -> None:
    """A bar for each library's rounds an hour, in a panel for each workload."""
    chart = figure.Figure(figsize=(3.2 * len(results), 2.2), layout="constrained")
    panels = chart.subplots(1, len(results), squeeze=False)[0]
    for panel, (workload, own) in zip(panels, results.items(), strict=True):
        names = [name for name in (OURS, *PEERS) if name in own]
        rates = [3600 / _median(own[name], "round_s") for name in names]
        bars = panel.barh(names, rates, color=["#1f6feb", *["#9aa4af"] * (len(names) - 1)])
        panel.bar_label(bars, [f"{rate:,.0f}" for rate in rates], padding=3)
        panel.set(title=f"{workload}: rounds an hour", xticks=[], xlim=(0, 1.3 * max(rates)))
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        chart.savefig(path, metadata={"Date": None})


def _both_tables(results: dict, ratios: dict) -> str:
    names = dict.fromkeys(name for own in results.values() for name in own)
    parts = [
        _table("", results, {label: map(cell, results.values()) for label, cell in ratios.items()}),
        _table(
            "Round (first round), in seconds; peak MiB",
            results,
            {name: [_figures(own.get(name)) for own in results.values()] for name in names},
        ),
    ]
    return "\n\n".join(parts)


def _table(corner: str, results: dict, rows: dict) -> str:
    head = [corner, *(f"`{workload}`" for workload in results)]
    lines = [head, ["---"] * len(head), *([label, *cells] for label, cells in rows.items())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _median(turns: list[dict], key: str) -> float:
    return statistics.median(turn[key] for turn in turns)


def _fastest_peer(own: dict) -> str | None:
    present = [name for name in PEERS if name in own]
    return min(present, key=lambda name: _median(own[name], "round_s"), default=None)


def _ratio(own: dict, above: str | None, below: str) -> str:
    """The median over the turns that both took, with the least and the greatest."""
    if above not in own:
        return ""
    ratios = [x["round_s"] / y["round_s"] for x, y in zip(own[above], own[below], strict=False)]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"**{statistics.median(ratios):.2f}**{spread}"


def _figures(turns: list[dict] | None) -> str:
    if not turns:
        return ""
    seconds, first, peak = (
        _median(turns, key) for key in ("round_s", "first_round_s", "with_workers_mib")
    )
    return f"{seconds:.3f} ({first:.1f}); {peak:,.0f}"
