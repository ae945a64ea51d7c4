"""The two forms in which a model can be written by hand."""

from __future__ import annotations

import abc
import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedcontract.types import containers
from fedcontract.types.source import type_error


class BatchOutput(NamedTuple):
    """What `forward_pass` returns. `loss` is the mean over the batch, and is what is minimised."""

    loss: Any = None
    predictions: Any = None
    num_examples: Any = None


class VariableModel(abc.ABC):
    """A model that holds its weights, and the running totals of its metrics, in `tf.Variable`s.

    Give it `input_spec` and `trainable_variables`, as attributes or properties, and `forward_pass`.
    `loss`, `num_examples` and `num_batches` are counted for it. For more metrics, keep totals in
    `local_variables`, which start afresh for each client in each round, and return them from
    `report_local_outputs`. They are added up over the clients, and go through `metric_finalizers`.
    """

    input_spec: Any
    trainable_variables: Sequence[Any]
    non_trainable_variables: Sequence[Any] = ()
    local_variables: Sequence[Any] = ()

    @abc.abstractmethod
    def forward_pass(self, batch_input: Any, training: bool = True) -> BatchOutput:
        """The loss on one batch."""

    def report_local_outputs(self) -> Mapping[str, Any]:
        """One client's totals, by the name of their metric."""
        return collections.OrderedDict()

    def report_local_unfinalized_metrics(self) -> Mapping[str, Any]:
        """The newer name of `report_local_outputs`. Override either."""
        return self.report_local_outputs()

    def metric_finalizers(self) -> Mapping[str, Callable[[Any], Any]]:
        """For each metric that needs it, the function from its summed totals to its value."""
        return collections.OrderedDict()

    def reset_metrics(self) -> None:
        """Set the totals to zero."""
        for variable in self.local_variables:
            variable.assign(np.zeros(variable.shape))


# A `tf.function` takes an argument apart if it is an attrs class, but leaves a dataclass whole.
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class FunctionalModel:
    """A model as TensorFlow functions of its weights. Algorithms take it in place of `model_fn`.

    - `initial_weights` is a pair of sequences of arrays: the trainable and the non-trainable.
    - `predict_on_batch_fn(weights, x, training)` gives the output.
    - `loss_fn(output, label, sample_weight)` gives the mean loss over the batch.
    - `metrics_fns` is `(initialize(), update(totals, labels, batch_output, sample_weight),
      finalize(totals))`. The clients' totals are added up before `finalize`.
    """

    initial_weights: tuple[Sequence[Any], Sequence[Any]]
    predict_on_batch_fn: Callable[..., Any]
    loss_fn: Callable[..., Any]
    metrics_fns: tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]] = (
        collections.OrderedDict,
        lambda totals, *_: totals,
        lambda totals: totals,
    )
    input_spec: Any

    def predict_on_batch(self, model_weights: Any, x: Any, training: bool = True) -> Any:
        """The model's output."""
        return self.predict_on_batch_fn(model_weights, x, training)

    def loss(self, output: Any, label: Any, sample_weight: Any = None) -> Any:
        """The mean loss over a batch."""
        return self.loss_fn(output, label, sample_weight)

    def initialize_metrics_state(self) -> Any:
        """The totals before any batch."""
        return self.metrics_fns[0]()

    def update_metrics_state(
        self, state: Any, labels: Any, batch_output: BatchOutput, sample_weight: Any = None
    ) -> Any:
        """The totals after one more batch."""
        return self.metrics_fns[1](state, labels, batch_output, sample_weight)

    def finalize_metrics(self, state: Any) -> Any:
        """The metrics of some totals."""
        return self.metrics_fns[2](state)


def split_batch(batch: Any) -> tuple[Any, Any, Any]:
    """The inputs, labels and sample weights of a batch. A part that is missing is None."""
    fields = containers.fields_of(batch) or [(None, batch)]
    named = {name: member for name, member in fields if name is not None}
    if "x" in named and ("y" in named or len(named) == 1):
        return named["x"], named.get("y"), named.get("sample_weight")
    if len(fields) <= 3 and not isinstance(batch, Mapping):
        x, y, weight, *_ = *(member for _, member in fields), None, None
        return x, y, weight
    raise type_error(
        f"Cannot find x and y in a batch with the fields {list(named) or len(fields)}.",
        "Make input_spec and the batches (x, y) or (x, y, sample_weight), or use those as keys.",
    )
