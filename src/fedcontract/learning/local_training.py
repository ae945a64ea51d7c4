"""One client's pass over its batches, as a fold in the IR, and the metrics that it counts."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators.norms import widened
from fedcontract.learning import trees
from fedcontract.learning.models.local import LocalModel
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.learning.optimizers import base as optimizers
from fedcontract.learning.optimizers.schedules import warm_up_steps
from fedcontract.tracing.intrinsics import sequence_reduce
from fedcontract.tracing.value import unpacked
from fedcontract.types import containers


class Tally(NamedTuple):
    """Running totals over batches, or over clients. `totals` are the model's own."""

    totals: Any
    loss: Any = np.float32(0)
    num_examples: Any = np.int64(0)
    num_batches: Any = np.int64(0)


class Trained(NamedTuple):
    """A client's weights and totals after training."""

    weights: ModelWeights
    tally: Tally


class Turn(NamedTuple):
    """What a client is told for one round: the round's number, from 0, and a seed of its own."""

    round_number: Any
    seed: Any


def train(
    model: LocalModel,
    optimizer: optimizers.Optimizer,
    weights: ModelWeights,
    data: Any,
    turn: Turn,
    epochs: int,
    correct: Callable[[Any, Any], Any] = lambda gradients, trainable: gradients,
) -> Trained:
    """Take one step for each batch. `correct(gradients, trainable)` may change the gradients."""
    if epochs < 1:
        raise ValueError(f"Clients must train for at least one epoch, not {epochs}.")
    _refuse(model.cannot_train)
    scaling = model.loss_scale and (optimizers.loss_scale(optimizer) or model.loss_scale)

    def train_on_batch(progress: Any, batch: Any) -> Any:
        before, state, scale, tally = unpacked(progress)
        optimizer_state, trainable = before
        current = with_state(model, weights, trainable, state)
        result = _run(model.train, current, tally, batch, turn.seed, *scale[:1])
        gradients = correct(unpacked(result.gradients), trainable)
        optimizer_state, stepped = optimizers.step(
            optimizer, optimizer_state, trainable, gradients, turn.round_number
        )
        if model.constrain is not None:
            stepped = model.constrain(stepped)
        # As in `fit`, neither decay nor a constraint moves a weight that has no gradient.
        stepped = trees.replaced(stepped, model.idle, trees.picked(trainable, model.idle))
        after = optimizer_state, stepped
        if scaling:
            scale, skip = scaling.next(scale, result.scale, turn.round_number)
            after = trees.choose(skip, before, after)
        return after, result.state, scale, _counted(tally, result)

    optimizer_state = optimizers.first_state(optimizer, weights.trainable)
    if warm_up := warm_up_steps(optimizer):
        # Started afresh in each round, a warm-up would never end on a small client.
        steps = epochs * sequence_reduce(data, np.int64(0), lambda count, _: count + 1)
        earlier = arrays.where(
            steps <= warm_up, arrays.cast(turn.round_number, np.int64) * steps, 0
        )
        optimizer_state = optimizers.counted_on(optimizer_state, earlier)
    progress: Any = (
        (optimizer_state, weights.trainable),
        trees.picked(weights.non_trainable, model.changing),
        scaling.first_state() if scaling else (),
        Tally(model.zero_totals),
    )
    for _ in range(epochs):
        progress = sequence_reduce(data, progress, train_on_batch)
    (_, trainable), state, _, tally = unpacked(progress)
    return Trained(with_state(model, weights, trainable, state), tally)


def mean_gradient(
    model: LocalModel, weights: ModelWeights, data: Any, turn: Turn
) -> tuple[Any, Trained]:
    """The gradient of the mean loss over all of a client's examples."""
    _refuse(model.cannot_train)
    scale = model.loss_scale.first_state()[:1] if model.loss_scale else ()

    def add_batch(progress: Any, batch: Any) -> Any:
        total, state, tally = unpacked(progress)
        current = with_state(model, weights, weights.trainable, state)
        result = _run(model.train, current, tally, batch, turn.seed, *scale)
        total = arrays.map_structure(
            lambda t, g: t + widened(g) * result.num_examples, total, result.gradients
        )
        return total, result.state, _counted(tally, result)

    zeros = [widened(arrays.full_like(x, 0)) for x in weights.trainable]
    start = zeros, trees.picked(weights.non_trainable, model.changing), Tally(model.zero_totals)
    total, state, tally = unpacked(sequence_reduce(data, start, add_batch))
    gradient = [
        arrays.cast(x / arrays.maximum(tally.num_examples, 1), arrays.type_of(weight).dtype)
        for x, weight in zip(total, weights.trainable, strict=True)
    ]
    return gradient, Trained(with_state(model, weights, weights.trainable, state), tally)


def evaluate(model: LocalModel, weights: Any, data: Any, seed: Any) -> Tally:
    """The totals of a model on a client's batches."""
    _refuse(model.cannot_evaluate)
    trainable, others = unpacked(weights)
    changing = model.changing_in_evaluation

    def evaluate_batch(progress: Any, batch: Any) -> Any:
        state, tally = unpacked(progress)
        current = ModelWeights(trainable, trees.replaced(others, changing, state))
        result = _run(model.evaluate, current, tally, batch, seed)
        return result.state, _counted(tally, result)

    start = trees.picked(others, changing), Tally(model.zero_totals)
    tally: Tally = unpacked(sequence_reduce(data, start, evaluate_batch))[1]
    return tally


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


def with_state(
    model: LocalModel, weights: ModelWeights, trainable: Any, state: Any
) -> ModelWeights:
    """Weights with new trainable ones, and new values for those that training changes."""
    return ModelWeights(
        list(trainable), trees.replaced(weights.non_trainable, model.changing, state)
    )


def _refuse(reason: str) -> None:
    if reason:
        raise TypeError(reason)


def _run(computation: Any, weights: Any, tally: Any, batch: Any, seed: Any, *scale: Any) -> Any:
    seed = arrays.mix_seed(seed, tally.num_batches)
    return computation(weights, tally.totals, batch, seed, *scale)


def _counted(tally: Any, result: Any) -> Tally:
    loss = tally.loss + result.loss * result.num_examples
    return Tally(
        result.totals, loss, tally.num_examples + result.num_examples, tally.num_batches + 1
    )
