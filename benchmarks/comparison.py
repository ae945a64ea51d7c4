"""The comparison's results as tables and a chart."""

import pathlib
import statistics
from collections.abc import Callable

from entrants import BASELINES, ENTRANTS, OURS, PEERS
from matplotlib import figure, rc_context
from races import Race

COLOURS = {"keras": "#1f6feb", "torch": "#e8833a"}


def tables(races: list[Race]) -> str:
    """Markdown: the ratios, and then each entrant's times, memory and test loss."""
    leads = {"The fastest peer": _fastest_peer}
    for name, label in OURS.items():
        leads[f"{label}: times its speed"] = lambda race, name=name: _spread(_lead(race, name))
    leads["PyTorch: times pfl's memory"] = _ratio("torch", "pfl", "peak_pss_mib")
    baselines = {
        "PyTorch: times the speed of `hand_looped.py`": _ratio("loop", "torch"),
        "Keras on `tf.data`: times TFF's speed": _ratio("tff", "tf-data"),
        "Keras with `metrics=[]`: times the speed of `hand_fused.py`": _ratio(
            "fused", "no-metrics"
        ),
    }
    everyone = [*OURS, *PEERS, *BASELINES]
    parts = [
        _by_workload(races, leads),
        _by_workload(races, baselines),
        _by_entrant(
            races, "Seconds a round (first round)", everyone, "{round_s:.3f} ({first_round_s:.1f})"
        ),
        _by_entrant(races, "Peak memory, in MiB", everyone, "{peak_pss_mib:,.0f}"),
        _by_entrant(races, "Test loss", [*OURS, "pfl"], "{test_loss:.4f}"),
    ]
    return "\n\n".join(filter(None, parts))


def draw(races: list[Race], path: pathlib.Path) -> None:
    """Bars about a line at 1, on a log scale, so that a loss is as long as a win of its size."""
    chart = figure.Figure(figsize=(7.5, 1.2 + 0.5 * len(races)), layout="constrained")
    axes, ends = chart.subplots(), [1 / 1.5, 2]
    for offset, (name, label) in zip((-0.2, 0.2), OURS.items(), strict=True):
        axes.barh(0, 0, left=1, color=COLOURS[name], label=f"fedcontract with {label}")
        for row, race in enumerate(races):
            if not (ratios := _lead(race, name)):
                _write(axes, "not measured", 1, row + offset, color="grey")
                continue
            lead, least, most = statistics.median(ratios), min(ratios), max(ratios)
            axes.barh(row + offset, lead - 1, 0.36, left=1, color=COLOURS[name])
            axes.plot([least, most], [row + offset] * 2, color="black", linewidth=0.8)
            _write(axes, f"{lead:.2f}", least if lead < 1 else most, row + offset)
            ends += [least, most]
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    ticks = [2.0**power for power in range(-6, 7)]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(
        range(len(races)), [f"{race.workload}\nagainst {_fastest_peer(race)}" for race in races]
    )
    axes.minorticks_off()
    axes.tick_params(left=False)
    axes.set(
        xlim=(min(ends) / 1.4, max(ends) * 1.25),
        ylim=(len(races) - 0.5, -0.5),
        xlabel="Times the speed of the fastest peer. Below 1, fedcontract is slower.",
    )
    axes.spines[["top", "right", "left"]].set_visible(False)
    chart.legend(loc="outside upper center", ncols=2, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        chart.savefig(path, metadata={"Date": None})


def _write(axes, text: str, x: float, y: float, **style) -> None:
    """Put a text beside a point, on the side away from the line at 1."""
    shift, side = (-4, "right") if x < 1 else (4, "left")
    axes.annotate(
        text, (x, y), (shift, 0), textcoords="offset points", ha=side, va="center", size=9, **style
    )


def _fastest_peer(race: Race) -> str:
    peer = race.fastest_peer()
    return ENTRANTS[peer].label if peer else ""


def _lead(race: Race, entrant: str) -> list[float]:
    return race.ratios(race.fastest_peer(), entrant)


def _ratio(above: str, below: str, key: str = "round_s") -> Callable[[Race], str]:
    return lambda race: _spread(race.ratios(above, below, key))


def _spread(ratios: list[float]) -> str:
    """The median, with the least and the greatest."""
    if not ratios:
        return ""
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"**{statistics.median(ratios):.2f}**{spread}"


def _by_workload(races: list[Race], columns: dict[str, Callable[[Race], str]]) -> str:
    kept = {title: cell for title, cell in columns.items() if any(map(cell, races))}
    rows = {f"`{race.workload}`": [cell(race) for cell in kept.values()] for race in races}
    return _table(["Workload", *kept], rows)


def _by_entrant(races: list[Race], title: str, entrants: list[str], template: str) -> str:
    def cell(race: Race, name: str) -> str:
        if name not in race.turns:
            return ""
        keys = [key for key in race.turns[name][0] if key in template]
        return template.format_map({key: race.median(name, key) for key in keys})

    rows = {ENTRANTS[name].label: [cell(race, name) for race in races] for name in entrants}
    return _table([title, *(f"`{race.workload}`" for race in races)], rows)


def _table(head: list[str], rows: dict[str, list[str]]) -> str:
    """A table without its empty rows, or nothing if all are empty."""
    body = [[label, *cells] for label, cells in rows.items() if any(cells)]
    lines = [head, ["---"] * len(head), *body] if body else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
