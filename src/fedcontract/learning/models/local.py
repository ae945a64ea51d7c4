"""A model as algorithms see it: a few local computations, whatever the model was written in."""

from __future__ import annotations

from typing import Any, NamedTuple

import attrs

from fedcontract.learning.models.weights import ModelWeights
from fedcontract.tracing.computation import Computation
from fedcontract.types.algebra import Type
from fedcontract.types.values import infer_type


class BatchResult(NamedTuple):
    """What a model gives for one batch.

    `loss` is the mean with no regulariser, and `totals` the model's own running metrics. In
    training there are `gradients`, and `state`: the new values of the weights in `changing`.
    """

    loss: Any
    num_examples: Any
    totals: Any
    gradients: Any = ()
    state: Any = ()


@attrs.frozen(kw_only=True, eq=False)
class LocalModel:
    """Pure computations over a model's weights.

    - `train` and `evaluate` map `(weights, totals, batch, seed)` to a `BatchResult`.
    - `report` turns a client's totals into what is added up, and `finalize` that sum into metrics.
      A model may aggregate its reports itself instead, with `aggregate`.
    - `changing` has the positions of the non-trainable weights that training changes.
    - `constrain` projects the trainable weights after each step.
    - `layers` has, for each weight, the names and class names of the layers that it belongs to.
    """

    initial_weights: ModelWeights
    batch_type: Type
    zero_totals: Any
    train: Computation
    evaluate: Computation
    finalize: Computation
    changing: tuple[int, ...] = ()
    report: Computation | None = None
    aggregate: Computation | None = None
    constrain: Computation | None = None
    layers: ModelWeights | None = None

    @property
    def weights_type(self) -> Type:
        """The type of the weights."""
        return infer_type(self.initial_weights)
