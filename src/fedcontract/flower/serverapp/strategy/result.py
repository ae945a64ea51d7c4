"""What a strategy's rounds have given."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fedcontract.flower.app import ArrayRecord, MetricRecord
from fedcontract.simulation.history import Failure

_SHOWN = 5
_LONGEST_CAUSE = 300


@dataclass(repr=False)
class Result:
    """The last model, the metrics of each round that gave any, and the nodes that failed.

    `failures` has an entry for each error reply, missing reply and refused reply. A large model's
    arrays lie in a temporary file, which lasts as long as they do.
    """

    arrays: ArrayRecord = field(default_factory=ArrayRecord)
    train_metrics_clientapp: dict[int, MetricRecord] = field(default_factory=dict)
    evaluate_metrics_clientapp: dict[int, MetricRecord] = field(default_factory=dict)
    evaluate_metrics_serverapp: dict[int, MetricRecord] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)

    def __repr__(self) -> str:
        lines = [f"Model: {sized(self.arrays)}"]
        for title, series in self._series().items():
            if series:
                lines += [f"{title}:", *(f"  round {at}: {shown(x)}" for at, x in series.items())]
        for title, in_evaluation in ("training", False), ("evaluation", True):
            if own := [x for x in self.failures if x.in_evaluation == in_evaluation]:
                causes = list(by_cause(own))
                lines += [f"Failures in {title}: {len(own)}", *(f"  {x}" for x in causes[:_SHOWN])]
                lines += ["  The others are in `failures`."] * (len(causes) > _SHOWN)
        return "\n".join(lines)

    def _series(self) -> dict[str, dict[int, MetricRecord]]:
        return {
            "Training on the nodes": self.train_metrics_clientapp,
            "Evaluation on the nodes": self.evaluate_metrics_clientapp,
            "Evaluation at the server": self.evaluate_metrics_serverapp,
        }


def sized(arrays: ArrayRecord) -> str:
    """How large a model is."""
    return f"{counted(len(arrays), 'array')} of {sum(len(x.blob) for x in arrays.values()):,} bytes"


def counted(count: int, noun: str) -> str:
    """A number of things."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shown(metrics: Any) -> str:
    """Metrics on one line. Flower lets a function give any value in place of a `MetricRecord`."""
    if isinstance(metrics, Mapping):
        return ", ".join(f"{name} = {shown(x)}" for name, x in metrics.items()) or "no metrics"
    if isinstance(metrics, list):
        return f"[{_listed(map(shown, metrics))}]"
    return f"{metrics:.5g}" if isinstance(metrics, float) else str(metrics)


def by_cause(failures: Iterable[Failure]) -> Iterator[str]:
    """A line for each cause, with the nodes and the rounds that it struck."""
    groups: dict[str, list[Failure]] = {}
    for failure in failures:
        groups.setdefault(f"{failure.error_type}: {failure.message}", []).append(failure)
    for cause, group in groups.items():
        nodes = _named("node", [x.client_id for x in group])
        line = f"{nodes} in {_named('round', [str(x.round) for x in group])}: {cause}"
        yield " ".join(line[:_LONGEST_CAUSE].split()) + "..." * (len(line) > _LONGEST_CAUSE)


def _named(noun: str, names: list[str]) -> str:
    distinct = dict.fromkeys(names)
    return f"{noun}{'s' * (len(distinct) > 1)} {_listed(distinct)}"


def _listed(items: Iterable[str]) -> str:
    every = list(items)
    more = len(every) - _SHOWN
    return ", ".join(every[:_SHOWN]) + f" and {more} more" * (more > 0)
