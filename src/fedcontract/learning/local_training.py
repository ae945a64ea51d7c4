"""One client's pass over its batches, as a fold in the IR, and the metrics that it counts."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fedcontract import arrays
from fedcontract.learning import trees
from fedcontract.learning.models.local import LocalModel
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.learning.optimizers import base as optimizers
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

    def train_on_batch(progress: Any, batch: Any) -> Any:
        trainable, state, optimizer_state, tally = unpacked(progress)
        result = _run(
            model.train, with_state(model, weights, trainable, state), tally, batch, turn.seed
        )
        gradients = correct(unpacked(result.gradients), trainable)
        optimizer_state, trainable = optimizers.step(
            optimizer, optimizer_state, trainable, gradients, turn.round_number
        )
        if model.constrain is not None:
            trainable = model.constrain(trainable)
        return trainable, result.state, optimizer_state, _counted(tally, result)

    state = trees.picked(weights.non_trainable, model.changing)
    progress: Any = (
        weights.trainable,
        state,
        optimizers.first_state(optimizer, weights.trainable),
        Tally(model.zero_totals),
    )
    for _ in range(epochs):
        progress = sequence_reduce(data, progress, train_on_batch)
    trainable, state, _, tally = unpacked(progress)
    return Trained(with_state(model, weights, trainable, state), tally)


def mean_gradient(
    model: LocalModel, weights: ModelWeights, data: Any, turn: Turn
) -> tuple[Any, Trained]:
    """The gradient of the mean loss over all of a client's examples."""

    def add_batch(progress: Any, batch: Any) -> Any:
        total, state, tally = unpacked(progress)
        result = _run(
            model.train,
            with_state(model, weights, weights.trainable, state),
            tally,
            batch,
            turn.seed,
        )
        total = arrays.map_structure(
            lambda t, g: t + g * result.num_examples, total, result.gradients
        )
        return total, result.state, _counted(tally, result)

    zeros = [arrays.full_like(x, 0) for x in weights.trainable]
    start = zeros, trees.picked(weights.non_trainable, model.changing), Tally(model.zero_totals)
    total, state, tally = unpacked(sequence_reduce(data, start, add_batch))
    gradient = [x / arrays.maximum(tally.num_examples, 1) for x in total]
    return gradient, Trained(with_state(model, weights, weights.trainable, state), tally)


def evaluate(model: LocalModel, weights: Any, data: Any, seed: Any) -> Tally:
    """The totals of a model on a client's batches."""

    def evaluate_batch(tally: Any, batch: Any) -> Tally:
        return _counted(tally, _run(model.evaluate, weights, tally, batch, seed))

    tally: Tally = unpacked(sequence_reduce(data, Tally(model.zero_totals), evaluate_batch))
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


def _run(computation: Any, weights: Any, tally: Any, batch: Any, seed: Any) -> Any:
    return computation(weights, tally.totals, batch, arrays.mix_seed(seed, tally.num_batches))


def _counted(tally: Any, result: Any) -> Tally:
    loss = tally.loss + result.loss * result.num_examples
    return Tally(
        result.totals, loss, tally.num_examples + result.num_examples, tally.num_batches + 1
    )
