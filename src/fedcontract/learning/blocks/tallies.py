"""The totals that a client counts over its batches, and the metrics that are made of them."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

import numpy as np

from fedcontract import arrays
from fedcontract.learning.models.local import LocalModel
from fedcontract.tracing.value import unpacked
from fedcontract.types import containers


class Tally(NamedTuple):
    """Sums over batches, or over clients.

    `totals` are those of the model's own metrics, and `loss` is the sum over all the examples.
    """

    totals: Any
    loss: Any = np.float32(0)
    num_examples: Any = np.int64(0)
    num_batches: Any = np.int64(0)


def counted(tally: Any, result: Any) -> Tally:
    """A tally with one more batch in it, given the model's `BatchResult` for that batch."""
    loss = tally.loss + result.loss * result.num_examples
    return Tally(
        result.totals, loss, tally.num_examples + result.num_examples, tally.num_batches + 1
    )


def reported(model: LocalModel, tally: Tally) -> Tally:
    """A client's totals in the form in which they are added to other clients'."""
    return tally if model.report is None else tally._replace(totals=model.report(tally.totals))


def metrics_of(tally: Any, own: Any) -> collections.OrderedDict[str, Any]:
    """A model's own metrics, followed by the loss and the counts unless it has those itself."""
    metrics = collections.OrderedDict(
        (str(name), x) for name, x in containers.to_elements(unpacked(own))
    )
    metrics.setdefault("loss", tally.loss / arrays.maximum(tally.num_examples, 1))
    metrics.setdefault("num_examples", tally.num_examples)
    metrics.setdefault("num_batches", tally.num_batches)
    return metrics


def finalized(model: LocalModel, tally: Any) -> collections.OrderedDict[str, Any]:
    """The metrics of reported totals."""
    return metrics_of(tally, model.finalize(tally.totals))
