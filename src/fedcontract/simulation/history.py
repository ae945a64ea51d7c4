"""What happened in each round of a run."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Sequence
from typing import Any, overload

import attrs
import numpy as np

from fedcontract.extras import require
from fedcontract.types import containers


@attrs.frozen
class Failure:
    """One client's failure in one round. `error_type` is the name of the exception's class.

    If `in_evaluation`, the client failed in the evaluation, and is missing from `eval/` metrics.
    """

    client_id: str
    round: int
    error_type: str
    message: str
    traceback: str = attrs.field(repr=False)
    in_evaluation: bool = False

    @classmethod
    def of(cls, client_id: str, round_number: int, error: BaseException) -> Failure:
        """Record an exception. The `error_type` is that of its cause, if it has one."""
        cause = error.__cause__ or error
        text = "".join(traceback.format_exception(error))
        return cls(client_id, round_number, type(cause).__name__, str(error), text)


@attrs.frozen
class Round:
    """One round, counted from 1.

    `clients` took part, and `dropped` were sampled but dropped out. `metrics` maps names such as
    `"train/loss"` to Python numbers, text, or lists of them. `evaluation_reports` has
    each client's report by its id, as plain data, if an evaluation that makes reports ran.
    `absent` says why each site of a federation could not be drawn.
    """

    number: int
    metrics: dict[str, Any]
    clients: tuple[str, ...] = attrs.field(default=(), converter=tuple[str, ...], repr=False)
    dropped: tuple[str, ...] = attrs.field(default=(), converter=tuple[str, ...], repr=False)
    failures: tuple[Failure, ...] = attrs.field(default=(), converter=tuple[Failure, ...])
    evaluation_reports: dict[str, Any] = attrs.field(factory=dict, repr=False)
    absent: dict[str, str] = attrs.field(factory=dict, repr=False)


@attrs.define(eq=False, repr=False)
class History(Sequence[Round]):
    """The rounds of a run, and its state after the last of them.

    `state` is the server's state, and `weights` its model's. `client_states` has the state of each
    client that has taken part, if clients keep any, and `client_reports` the last round's reports,
    if the process makes any. `stop_reason` is set if the run ended early. `device` is where
    the clients' leaves run, or None if the executor may run them on another machine.
    `privacy_spent` is the accountant's ledger, in which a round that is not private has no noise.
    """

    rounds: list[Round]
    state: Any = None
    weights: Any = None
    client_states: Any = None
    client_reports: Any = None
    stop_reason: str | None = None
    device: str | None = None
    privacy_spent: list[dict[str, Any]] = attrs.field(factory=list)

    def __len__(self) -> int:
        return len(self.rounds)

    @overload
    def __getitem__(self, index: int) -> Round: ...
    @overload
    def __getitem__(self, index: slice) -> list[Round]: ...
    def __getitem__(self, index: int | slice) -> Round | list[Round]:
        return self.rounds[index]

    def __repr__(self) -> str:
        last = f", the last with {self.rounds[-1].metrics}" if self.rounds else ""
        return f"<History of {len(self)} rounds{last}>"

    @property
    def failures(self) -> list[Failure]:
        """Every failure of every round."""
        return [failure for record in self.rounds for failure in record.failures]

    @property
    def evaluation_reports(self) -> dict[str, Any]:
        """Each client's report from the last evaluation that made any."""
        return next((x.evaluation_reports for x in self.rounds[::-1] if x.evaluation_reports), {})

    @property
    def metric_names(self) -> list[str]:
        """The name of every metric that any round has."""
        return list(dict.fromkeys(name for record in self.rounds for name in record.metrics))

    def series(self, name: str) -> dict[int, Any]:
        """A metric's value by round, for the rounds that have it."""
        values = {x.number: x.metrics[name] for x in self.rounds if name in x.metrics}
        if self.rounds and not values:
            raise KeyError(f"No round has the metric {name!r}. They have {self.metric_names}.")
        return values

    def to_dataframe(self) -> Any:
        """A pandas DataFrame with a row for each round and a column for each metric."""
        pandas = require("pandas", "tables")
        numbers = pandas.Index([record.number for record in self.rounds], name="round")
        return pandas.DataFrame([record.metrics for record in self.rounds], numbers)


def is_traffic(name: str) -> bool:
    """Whether a metric is a run's count of bytes."""
    return name.removeprefix("eval_") in ("bytes_down", "bytes_up")


def metrics_of(output: Any, withheld: Sequence[str] = ()) -> dict[str, Any]:
    """The metrics of a round's output, if it has one, under the names that a history uses."""
    return {
        path.removeprefix("metrics/").removeprefix("client_work/"): value
        for path, value in flat_metrics(output.metrics if output else {}, "metrics/")
        if not any(f"{hidden}/".startswith(f"{path}/") for hidden in withheld)
    }


def flat_metrics(metrics: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf of nested metrics as plain Python data, under its path."""
    fields = containers.fields_of(metrics)
    if fields is None or (isinstance(metrics, list) and metrics):
        yield prefix.removesuffix("/"), _plain(metrics, prefix.removesuffix("/"))
        return
    for index, (name, member) in enumerate(fields):
        yield from flat_metrics(member, f"{prefix}{index if name is None else name}/")


def plain_report(report: Any) -> Any:
    """A client's report as dicts, lists, numbers and text, which a checkpoint can hold."""
    fields = containers.fields_of(report)
    if fields is None:
        return _plain(report, "in a client's report")
    members = [(name, plain_report(member)) for name, member in fields]
    return dict(members) if all(name for name, _ in members) else [x for _, x in members]


def _plain(value: Any, name: str) -> Any:
    if hasattr(value, "numpy"):
        value = value.numpy()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item, name) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if not isinstance(value, bool | int | float | str | None):
        raise TypeError(
            f"The metric {name!r} is a {type(value).__name__}, but a metric must be a real number, "
            "text, or an array or list of them."
        )
    return value
