"""What one client does with its batches: train, take the mean gradient, or evaluate.

Each loop is a `sequence_reduce` around the model's pass over one batch. So it is the same for every
framework, and the executor fuses it with the rest of the client's step.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators.building import cast_to
from fedcontract.aggregators.norms import widened
from fedcontract.learning import trees
from fedcontract.learning.blocks.loss_terms import call_hook, gradient_function
from fedcontract.learning.blocks.tallies import Tally, counted
from fedcontract.learning.models.local import LocalModel, check_local
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.learning.optimizers import base as optimizers
from fedcontract.learning.optimizers.schedules import warm_up_steps
from fedcontract.tracing.intrinsics import (
    federated_broadcast,
    federated_map,
    federated_secret_seeds,
    sequence_range,
    sequence_reduce,
)
from fedcontract.tracing.value import to_value, unpacked
from fedcontract.types import containers
from fedcontract.types.mismatch import mismatch
from fedcontract.types.values import infer_type


class RoundInfo(NamedTuple):
    """The round's number, counted from 0, and an int64 seed for this client in this round."""

    number: Any
    seed: Any


class Client(NamedTuple):
    """What a client has at the start of a round.

    `weights` are the server's `ModelWeights`, and `data` is a sequence of batches, or of examples
    if the algorithm is `on_examples`. `state` is what this client kept from its last round. Of
    `server_state`, only the parts that are read are sent.
    """

    weights: Any
    data: Any
    round: RoundInfo
    server_state: Any = ()
    state: Any = ()


class Trained(NamedTuple):
    """A client's `ModelWeights` after training, and what it counted on the way."""

    weights: Any
    tally: Tally


def train_clients(client_step: Any, state: Any, weights: Any, data: Any, *own_states: Any) -> Any:
    """Run a client's step on each client. The outputs stay at the clients."""
    seeds = federated_secret_seeds(federated_map(arrays.mix_seed, (state.seed, state.round_number)))
    info = RoundInfo(federated_broadcast(state.round_number), seeds)
    clients = Client(weights, data, info, federated_broadcast(state.shared), *own_states)
    return federated_map(client_step, clients)


def train(
    model: LocalModel,
    optimizer: Any,
    client: Client,
    *,
    epochs: int = 1,
    weights: Any = None,
    loss_term: Callable[[Any], Any] | None = None,
    adjust_gradient: Callable[[Any, Any], Any] | None = None,
    fixed_optimizer_state: Any = None,
) -> Trained:
    """Take one step for each of a client's batches, from `weights` or else from the server's.

    - `loss_term(w)` gives a scalar that is added to the loss, where `w` are the trainable weights.
      It is written with operators, `fc.arrays` and `trees`, and the metrics leave it out.
    - `adjust_gradient(gradient, w)` gives what the optimizer gets in place of the gradient.
    - With `fixed_optimizer_state`, every step starts from that state of the optimizer.
    """
    if epochs < 1:
        raise ValueError(f"Clients must train for at least one epoch, not {epochs}.")
    optimizer, start = optimizers.to_optimizer(optimizer), _weights_of(model, client, weights)
    _refuse(model.cannot_train)
    term_gradient = loss_term and gradient_function(model, loss_term)
    scaling = model.loss_scale and (optimizers.loss_scale(optimizer) or model.loss_scale)
    groups = () if loss_term else model.occasional  # A term gives them a gradient in every step.

    def step(slots: Any, trainable: Any, gradient: Any) -> tuple[Any, Any]:
        state = slots if fixed_optimizer_state is None else fixed_optimizer_state
        state, stepped = optimizers.step(optimizer, state, trainable, gradient, client.round.number)
        return state if fixed_optimizer_state is None else (), stepped

    def train_on_batch(progress: Any, batch: Any) -> Any:
        before, statistics, scale, tally = unpacked(progress)
        slots, trainable, *group_slots = before
        current = _renewed(model, start, trainable, statistics)
        result = _run(model.train, current, tally, batch, client, *scale[:1])
        gradient = result.gradients
        if term_gradient:
            gradient = gradient + term_gradient(trainable)
        if adjust_gradient:
            gradient = call_hook(adjust_gradient, gradient, to_value(trainable))
        slots, stepped = step(slots, trainable, gradient)
        # As in PyTorch, weights that a batch does not use keep their moments and count of steps.
        for at, group in enumerate(groups):
            own, moved = step(kept := group_slots[at], trainable, gradient)
            if fixed_optimizer_state is None:
                kept = optimizers.passed_over(optimizer, kept)
            is_used = result.used[at]
            if adjust_gradient:  # It may have given them one.
                is_used = is_used | (trees.squared_norm(trees.picked(gradient, group)) > 0)
            taken, left = (own, trees.picked(moved, group)), (kept, trees.picked(trainable, group))
            group_slots[at], moved = trees.choose(is_used, taken, left)
            stepped = trees.replaced(stepped, group, moved)
        after = slots, _constrained(model, trainable, stepped), *group_slots
        if scaling:  # A step whose float16 gradient overflowed may be skipped.
            scale, skip = scaling.next(scale, result.scale, client.round.number)
            after = trees.choose(skip, before, after)
        return after, result.state, scale, counted(tally, result)

    def count_steps() -> Any:
        return epochs * sequence_reduce(client.data, np.int64(0), lambda count, _: count + 1)

    is_fixed = fixed_optimizer_state is not None
    slots = () if is_fixed else _first_state(optimizer, start, client, count_steps)
    progress: Any = (
        (slots, start.trainable, *[slots] * len(groups)),
        trees.picked(start.non_trainable, model.changing),
        scaling.first_state() if scaling else (),
        Tally(model.zero_totals),
    )
    for _ in range(epochs):
        progress = sequence_reduce(client.data, progress, train_on_batch)
    (_, trainable, *_), statistics, _, tally = unpacked(progress)
    return Trained(to_value(_renewed(model, start, trainable, statistics)), tally)


def take_steps(
    model: LocalModel, optimizer: Any, client: Client, steps: int, gradient_at: Callable[[Any], Any]
) -> Trained:
    """Take a number of steps from the server's weights, each against `gradient_at(weights)`.

    Only that function reads the client's data, so nothing is counted, and the tally stays empty.
    """
    if not isinstance(steps, numbers.Integral) or isinstance(steps, bool) or steps < 1:
        raise ValueError(f"Clients must take a whole number of steps, at least 1, not {steps!r}.")
    optimizer, start = optimizers.to_optimizer(optimizer), _weights_of(model, client, None)

    def step(progress: Any, _: Any) -> Any:
        slots, trainable = unpacked(progress)
        gradient = gradient_at(ModelWeights(trainable, start.non_trainable))
        gradient = cast_to(infer_type(trainable), arrays.flatten(gradient))
        slots, stepped = optimizers.step(optimizer, slots, trainable, gradient, client.round.number)
        return slots, _constrained(model, trainable, stepped)

    first = _first_state(optimizer, start, client, lambda: np.int64(steps)), start.trainable
    _, trainable = unpacked(sequence_reduce(sequence_range(int(steps)), first, step))
    return Trained(to_value(start._replace(trainable=trainable)), Tally(model.zero_totals))


def mean_gradient(model: LocalModel, client: Client, *, weights: Any = None) -> tuple[Any, Trained]:
    """The gradient of the mean loss over all of a client's examples, and the result of that pass.

    It is taken at `weights`, or else at the server's. The pass changes only non-trainable weights.
    """
    start = _weights_of(model, client, weights)
    _refuse(model.cannot_train)
    scale = model.loss_scale.first_state()[:1] if model.loss_scale else ()

    def add_batch(progress: Any, batch: Any) -> Any:
        total, statistics, tally = unpacked(progress)
        current = _renewed(model, start, start.trainable, statistics)
        result = _run(model.train, current, tally, batch, client, *scale)
        total = arrays.map_structure(
            lambda t, g: t + widened(g) * result.num_examples, total, result.gradients
        )
        return total, result.state, counted(tally, result)

    zeros = [widened(arrays.full_like(x, 0)) for x in start.trainable]
    first = zeros, trees.picked(start.non_trainable, model.changing), Tally(model.zero_totals)
    total, statistics, tally = unpacked(sequence_reduce(client.data, first, add_batch))
    gradient = [
        arrays.cast(x / arrays.maximum(tally.num_examples, 1), arrays.type_of(weight).dtype)
        for x, weight in zip(total, start.trainable, strict=True)
    ]
    after = _renewed(model, start, start.trainable, statistics)
    return to_value(gradient), Trained(to_value(after), tally)


def evaluate(model: LocalModel, client: Client, *, weights: Any = None) -> Tally:
    """The totals of a model on a client's batches, with `weights` or else with the server's."""
    trainable, others = _weights_of(model, client, weights)
    _refuse(model.cannot_evaluate)
    changing = model.changing_in_evaluation

    def evaluate_batch(progress: Any, batch: Any) -> Any:
        state, tally = unpacked(progress)
        current = ModelWeights(trainable, trees.replaced(others, changing, state))
        result = _run(model.evaluate, current, tally, batch, client)
        return result.state, counted(tally, result)

    first = trees.picked(others, changing), Tally(model.zero_totals)
    tally: Tally = unpacked(sequence_reduce(client.data, first, evaluate_batch))[1]
    return tally


def _weights_of(model: LocalModel, client: Client, given: Any) -> ModelWeights:
    """The weights to start from, once they and the model are checked."""
    check_local(model)
    weights = client.weights if given is None else given
    fields = containers.fields_of(unpacked(weights)) or []
    if [len(arrays.flatten(x)) for _, x in fields] != list(map(len, model.initial_weights)):
        way_out = "Pass both kinds, as in ModelWeights(trainable, client.weights.non_trainable)."
        raise mismatch(model.weights_type, infer_type(weights), "as weights", way_out)
    return ModelWeights(*(x for _, x in fields))


def _first_state(optimizer: Any, weights: ModelWeights, client: Client, count_steps: Any) -> Any:
    state = optimizers.first_state(optimizer, weights.trainable)
    if warm_up := warm_up_steps(optimizer):
        # Started afresh in each round, a warm-up would never end on a small client.
        steps, number = count_steps(), arrays.cast(client.round.number, np.int64)
        return optimizers.counted_on(state, arrays.where(steps <= warm_up, number * steps, 0))
    return state


def _constrained(model: LocalModel, before: Any, stepped: Any) -> list[Any]:
    """The trainable weights after a step, within the model's constraints."""
    if model.constrain is not None:
        stepped = model.constrain(stepped)
    # As in `fit`, neither decay nor a constraint moves a weight that has no gradient.
    return trees.replaced(stepped, model.idle, trees.picked(before, model.idle))


def _renewed(model: LocalModel, old: ModelWeights, trainable: Any, statistics: Any) -> ModelWeights:
    """Weights with new trainable ones, and new values for the others that training changes."""
    others = trees.replaced(old.non_trainable, model.changing, statistics)
    return ModelWeights(list(trainable), others)


def _run(model_pass: Any, weights: Any, tally: Any, batch: Any, client: Client, *scale: Any) -> Any:
    seed = arrays.mix_seed(client.round.seed, tally.num_batches)
    return model_pass(weights, tally.totals, batch, seed, *scale)


def _refuse(reason: str) -> None:
    if reason:
        raise TypeError(reason)
