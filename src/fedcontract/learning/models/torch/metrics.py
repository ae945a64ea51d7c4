"""Metrics of a PyTorch model. Each is a sum over all examples, divided by a count."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from fedcontract.learning.models.local import check_metric_names
from fedcontract.learning.models.torch.watching import LossCall, is_classifying
from fedcontract.types.source import explain, type_error

Metric = str | Callable[[Any, Any], Any]

_OWN = "Write it as a function, as in metrics={'accuracy': lambda output, y: ...}."
_IGNORED = -100


def named_metrics(metrics: Any) -> dict[str, Metric]:
    """The metrics by their names, given one of them, a list or a mapping."""
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        listed = metrics if isinstance(metrics, list | tuple) else [metrics] * (metrics is not None)
        pairs = [(x if isinstance(x, str) else getattr(x, "__name__", ""), x) for x in listed]
    for name, metric in pairs:
        if isinstance(metric, type) or not (callable(metric) or metric == "accuracy"):
            raise ValueError(
                explain(
                    f"Expected 'accuracy' or a function as a metric, but got {metric!r:.100}.",
                    "A function gets (output, y), and returns a mean or a pair (sum, count).",
                )
            )
        if not isinstance(name, str) or name in ("", "<lambda>"):
            raise ValueError(explain("A metric has no name.", "Pass metrics={name: function}."))
    if len(named := dict(pairs)) < len(pairs):
        raise ValueError(explain("Two metrics have one name.", "Pass metrics={name: function}."))
    check_metric_names(named)
    return named


def measured(
    name: str, metric: Metric, output: Any, y: Any, losses: Sequence[LossCall], rows: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """A metric's sum and count for one batch. `losses` are the calls that gave the batch's loss."""
    value = _accuracy(output, y, losses) if isinstance(metric, str) else metric(output, y)
    if isinstance(value, torch.Tensor):
        return value.float().mean() * rows, rows.float()
    numbers = torch.Tensor | int | float | torch.SymInt
    if not (isinstance(value, tuple) and [isinstance(x, numbers) for x in value] == [True, True]):
        raise type_error(
            f"The metric {name!r} returns {type(value).__name__}.",
            "Return a tensor, whose mean is taken, or a pair (sum, count). Do not call .item().",
        )
    total, count = (x if isinstance(x, torch.Tensor) else rows.new_full((), x) for x in value)
    return total.float().sum(), count.float().sum()


def _accuracy(output: Any, y: Any, losses: Sequence[LossCall]) -> Any:
    """The share of right answers among what the loss compares.

    Only the loss knows which axis has the classes, whether labels are shifted or ignored, and
    whether a single score is a logit or a probability.
    """
    calls = list(filter(is_classifying, losses))
    if len(calls) != 1:
        return _accuracy_by_shapes(output, y)
    function, arguments, _ = calls[0]
    scores, labels = arguments["input"], arguments["target"]
    if function is functional.binary_cross_entropy:
        return (scores > 0.5) == (labels > 0.5)
    if function is functional.binary_cross_entropy_with_logits:
        return (scores > 0) == (labels > 0.5)
    axis = min(scores.ndim - 1, 1)
    if labels.is_floating_point():
        return scores.argmax(axis) == labels.argmax(axis)
    return _right_and_counted(scores.argmax(axis), labels, arguments["ignore_index"])


def _accuracy_by_shapes(output: Any, y: Any) -> Any:
    scores: Any = output.get("logits") if isinstance(output, Mapping) else output
    are_tensors = isinstance(scores, torch.Tensor) and isinstance(y, torch.Tensor)
    if are_tensors and (scores.ndim, y.ndim, y.dtype) == (2, 1, torch.int64):
        if scores.shape[1] > 1:
            return _right_and_counted(scores.argmax(1), y, _IGNORED)
    raise type_error(
        "Cannot tell what 'accuracy' is for this model. It needs a loss with one call of PyTorch's "
        "cross-entropy, or else a score for each class and one class index for each example.",
        _OWN,
    )


def _right_and_counted(predicted: Any, labels: Any, ignored: int) -> tuple[Any, Any]:
    counts = labels != ignored
    return (predicted == labels) & counts, counts
