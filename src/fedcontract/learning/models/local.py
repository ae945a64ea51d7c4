"""A model as algorithms see it: a few local computations, whatever the model was written in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import attrs

from fedcontract.fingerprints.arrays import sealed_if_large
from fedcontract.learning.models.files import WeightNames
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.learning.optimizers.loss_scale import LossScale
from fedcontract.tracing.computation import Computation
from fedcontract.types.algebra import Type
from fedcontract.types.parts import tensor_types
from fedcontract.types.source import explain, type_error
from fedcontract.types.values import infer_type


class BatchResult(NamedTuple):
    """What a model gives for one batch.

    `loss` is the mean with no regulariser, and `totals` what the model carries from batch to batch,
    such as its running metrics. `state` has the new values of the non-trainable weights that the
    pass changes. In training there are `gradients`, which were finite at the loss's `scale`.
    `used` says, for each of the model's `occasional` groups, whether the batch gave it a gradient.
    """

    loss: Any
    num_examples: Any
    totals: Any
    gradients: Any = ()
    state: Any = ()
    scale: Any = ()
    used: Any = ()


@attrs.frozen(eq=False)
class OnDemand:
    """A computation that is traced only if it is needed, since few algorithms need it.

    `trace` holds the user's model, which may not pickle. So a pickle holds what came of it.
    """

    trace: Callable[[], Computation] | Computation | Exception

    def __call__(self) -> Computation:
        if isinstance(self.trace, Exception):
            raise self.trace
        return self.trace if isinstance(self.trace, Computation) else self.trace()

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return OnDemand, (self(),)
        except Exception as error:  # The model may be fit for every other algorithm.
            return OnDemand, (ValueError(str(error)),)


def _on_demand(trace: Callable[[], Computation]) -> OnDemand:
    return trace if isinstance(trace, OnDemand) else OnDemand(trace)


@attrs.frozen(kw_only=True, eq=False)
class LocalModel:
    """Pure computations over a model's weights.

    - `train` and `evaluate` map `(weights, totals, batch, seed)` to a `BatchResult`. If the model
      has a `loss_scale`, `train` also takes the highest scale to try.
    - `example_gradient()` traces the computation from `(weights, example)` to that one example's
      gradients. It raises for a layer that is known to mix examples.
    - `differentiate(term, *types)` is the computation of the gradient of `term(apply, w, inputs)`
      in `w`. It passes the framework's `apply(op, *operands)`, which does the IR's arithmetic.
    - `report` turns a client's totals into what is added up, and `finalize` that sum into metrics.
      A model may aggregate its reports itself instead, with `aggregate`.
    - `changing` has the positions of the non-trainable weights that training changes, and
      `changing_in_evaluation` of those that change for the length of an evaluation.
    - `statistics` names, by position, those of `changing` that training really writes to.
    - `idle` has the positions of the trainable weights that have no gradient.
    - `occasional` has groups of positions of those that have one for only some batches.
    - `constrain` projects the trainable weights after each step.
    - `layers` has, for each weight, the names and class names of the layers that it belongs to.
    - `weight_names` are those of the model's own file, if it has a framework that gives any.
    - `settings` describe the model, for a checkpoint to compare.
    - `cannot_train` and `cannot_evaluate` say why a pass would not give the right result.
    """

    initial_weights: ModelWeights
    batch_type: Type
    zero_totals: Any
    train: Computation
    evaluate: Computation
    finalize: Computation
    example_gradient: OnDemand = attrs.field(converter=_on_demand)
    differentiate: Callable[..., Computation]
    changing: tuple[int, ...] = ()
    changing_in_evaluation: tuple[int, ...] = ()
    statistics: Mapping[int, str] = attrs.field(factory=dict)
    idle: tuple[int, ...] = ()
    occasional: tuple[tuple[int, ...], ...] = ()
    loss_scale: LossScale | None = None
    report: Computation | None = None
    aggregate: Computation | None = None
    constrain: Computation | None = None
    layers: ModelWeights | None = None
    weight_names: WeightNames | None = None
    settings: Mapping[str, Any] = attrs.field(factory=dict)
    cannot_train: str = ""
    cannot_evaluate: str = ""

    def __attrs_post_init__(self) -> None:
        # Once sealed, frozen weights are shared by the model, its contracts and all states.
        trainable, others = self.initial_weights
        others = [x if at in self.changing else sealed_if_large(x) for at, x in enumerate(others)]
        object.__setattr__(self, "initial_weights", ModelWeights(trainable, others))

    @property
    def weights_type(self) -> Type:
        """The type of the weights."""
        return infer_type(self.initial_weights)


def check_batch_type(batch_type: Type) -> None:
    """Refuse a batch whose examples cannot be counted along its first tensor."""
    tensors = tensor_types(batch_type)
    if not (tensors and tensors[0].shape):
        raise type_error(
            f"The first tensor of a batch needs a row for each example, but it is {batch_type}.",
            "Give input_spec a leading None, as in TensorType(np.float32, [None, 784]).",
        )


def check_metric_names(names: Iterable[str]) -> None:
    """Refuse a metric that every algorithm reports by itself."""
    for name in names:
        if name in ("loss", "num_examples", "num_batches"):
            raise ValueError(explain(f"The metric {name!r} is counted for you.", "Leave it out."))


def check_local(model: Any) -> None:
    """Refuse a model that has not been through `local_model`."""
    if not isinstance(model, LocalModel):
        raise type_error(
            f"Expected type LocalModel as the model but got {type(model).__name__}.",
            "Pass blocks.local_model(model_fn), which you make once, outside the steps.",
        )
