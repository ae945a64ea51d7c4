"""A model on one example at a time, and the refusal of a model that needs the rest of its batch.

Such a model would leak nothing, since it is only ever given one example. But it would silently
compute something other than what its author wrote.
"""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from fedcontract.executors.context import ExecutionContext
from fedcontract.executors.reference import ReferenceExecutor
from fedcontract.learning.models.local import LocalModel, check_local
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.tracing.computation import Computation
from fedcontract.types.algebra import TensorType, Type, to_type
from fedcontract.types.dtypes import is_float
from fedcontract.types.parts import Array, in_containers, tensor_types
from fedcontract.types.source import explain, type_error

_NORMALISE_ALONE = (
    "Use group or layer normalisation, which look at one example. "
    "A layer with statistics from public data can stay if it is frozen."
)


class MixingError(ValueError):
    """A layer makes an example's gradient depend on the rest of its batch."""


def example_gradient(model: LocalModel) -> Computation:
    """The computation from `(weights, example)` to the gradient of that one example's loss.

    A model that mixes the examples of a batch, as batch normalisation does, is refused.
    """
    check_local(model)
    if model.cannot_train:
        raise TypeError(model.cannot_train)
    gradient = model.example_gradient()
    for name in model.statistics.values():
        problem = f"Training writes to the model's state {name}, which would get no noise."
        raise ValueError(explain(problem, _NORMALISE_ALONE))
    if _mixes_examples(model):
        raise ValueError(
            explain(
                "The model mixes examples: its loss on a batch is no sum of a term for each one.",
                "Look for a layer that works along the first axis, or for a loss that is no mean, "
                "such as a contrastive one or an RMSE.",
            )
        )
    return gradient


def example_type(batch_type: Type) -> Type:
    """The type of one example of a batch."""
    tensors = tensor_types(batch_type)
    shapes = [x.shape or () for x in tensors]
    if len({x[:1] for x in shapes}) > 1 or any(not x or None in x[1:] for x in shapes):
        raise type_error(
            f"Training on single examples needs a row for each example in every tensor, and no "
            f"other unknown size, but a batch is {batch_type}.",
            "Pad the examples to one size, and declare it in input_spec.",
        )
    rows = [TensorType(x.dtype, shape[1:]) for x, shape in zip(tensors, shapes, strict=True)]
    return to_type(in_containers(batch_type, rows))


def refuse_layer(layer: object, name: str, way_out: str = _NORMALISE_ALONE) -> NoReturn:
    """Refuse a layer through which the examples of a batch affect each other."""
    problem = (
        f"The layer {name!r} ({type(layer).__name__}) mixes examples, "
        "so an example has no gradient of its own."
    )
    raise MixingError(explain(problem, way_out))


def refuse_weighted_mean(loss: str, reduction: str) -> NoReturn:
    """Refuse a loss that divides by the total of its batch's weights."""
    problem = (
        f"The loss {loss} divides by the sum of its weights, so on one example they would cancel."
    )
    raise ValueError(explain(problem, f"Give it reduction={reduction!r}."))


def _mixes_examples(model: LocalModel) -> bool:
    """Whether, on made-up batches, what one example adds to the loss depends on another.

    Only the first tensor varies, so that a mean over labels that are not masked stays a sum.
    """
    random = np.random.default_rng(0)
    first, *others = tensor_types(model.batch_type)
    rows = 2 if first.shape is None or first.shape[0] is None else first.shape[0]
    if rows < 2 or any(x.dtype.kind == "U" for x in (first, *others)):
        return False
    # A layer that starts from zeros would hide all that comes before it.
    trainable = [
        x if x.any() else random.normal(0, 0.1, x.shape).astype(x.dtype)
        for x in model.initial_weights.trainable
    ]
    weights = ModelWeights(trainable, model.initial_weights.non_trainable)
    inputs = [_made_up(first, rows, random) for _ in range(2)]
    rest = [np.ones(_shape(x, rows), x.dtype) for x in others]
    scale = [np.float32(1)] if model.loss_scale else []

    def loss(head: Array, tail: Array) -> float:
        batch = in_containers(model.batch_type, [np.concatenate([head[:1], tail[1:]]), *rest])
        context = ExecutionContext(ReferenceExecutor(), seed=0)  # The same dropout each time.
        argument = weights, model.zero_totals, batch, np.int64(0), *scale
        return float(context.invoke(model.train, argument).loss)

    try:
        losses = np.array([loss(head, tail) for head in inputs for tail in inputs])
    except Exception:  # A model may refuse made-up values in any way, which shows nothing.
        return False
    is_half = np.array_equal(losses, losses.astype(np.float16))
    rounding = (2**-5 if is_half else 2**-15) * np.abs(losses).max() + 0.01 * np.ptp(losses)
    return bool(abs(losses @ [1, -1, -1, 1]) > rounding)


def _made_up(tensor: TensorType, rows: int, random: np.random.Generator) -> Array:
    shape = _shape(tensor, rows)
    # Integers must be tokens of any vocabulary, apart from 0, which often stands for padding.
    values = random.uniform(0, 1, shape) if is_float(tensor.dtype) else random.integers(1, 3, shape)
    return np.asarray(values, tensor.dtype)


def _shape(tensor: TensorType, rows: int) -> list[int]:
    return [rows, *(size or 0 for size in (tensor.shape or ())[1:])]
