"""A client's output, checked and in the form in which it is aggregated."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators import norms
from fedcontract.learning import trees
from fedcontract.learning.blocks import tallies
from fedcontract.learning.blocks.algorithm import (
    Algorithm,
    ClientOutput,
    ClientWeighting,
    check_class,
)
from fedcontract.learning.blocks.guards.private_statistics import PrivateStatistics
from fedcontract.learning.blocks.training import Client
from fedcontract.tracing.intrinsics import (
    federated_broadcast,
    federated_map,
    federated_secure_sum,
    federated_sum,
    federated_which,
    federated_zip,
)
from fedcontract.tracing.value import to_value, unpacked
from fedcontract.types.dtypes import is_float
from fedcontract.types.mismatch import mismatch
from fedcontract.types.parts import in_containers
from fedcontract.types.source import type_error
from fedcontract.types.values import infer_type

_POWERS_OF_TWO = np.exp2(np.arange(-64, 64, dtype=np.float32))
_TIMES_THE_MEDIAN = 64


class Outcome(NamedTuple):
    """What a client has after its step. An audit shows what leaves it under these names."""

    model_update: Any
    update_weight: Any
    is_not_finite: Any
    metrics: Any
    non_trainable_change: Any
    extra_sum: Any
    extra_mean: Any
    client_state: Any


def outcome_of(
    algorithm: Algorithm,
    client: Client,
    weighting: ClientWeighting,
    averaged: list[int],
    private: PrivateStatistics | None,
) -> Outcome:
    """Run a client's step. If its output is not finite, it sends zeros and keeps its old state.

    `averaged` has the positions of the non-trainable weights whose changes are sent apart from the
    update. Those of `private` are appended to the update.
    """
    output = returned(algorithm.client_step(client), ClientOutput, "client_step")
    update = like(client.weights.trainable, output.update.gradient, "the update of client_step")
    update = trees.picked(update, algorithm.shared_positions)
    state = new_state("client", algorithm.client_state, client.state, output.state)
    before, after = client.weights.non_trainable, output.trained.weights.non_trainable
    changes = [
        _as_float(after[at], np.float64) - _as_float(before[at], np.float64) for at in averaged
    ]
    if private:
        update = private.appended(update, before, after)
    tally = tallies.reported(algorithm.model, output.trained.tally)
    weight = tally.num_examples if weighting is ClientWeighting.NUM_EXAMPLES else 1.0
    extra_sum, extra_mean = unpacked(to_value((output.extra_sum, output.extra_mean)))
    extra_sum = arrays.map_structure(_as_number, extra_sum)
    extra_mean = arrays.map_structure(_as_float, extra_mean)
    is_finite = trees.is_finite([update, changes, extra_sum, extra_mean, state, tally.loss])
    sent = functools.partial(trees.zero_unless, is_finite)
    return Outcome(
        model_update=sent(update),
        update_weight=sent(arrays.cast(weight, np.float32)),
        is_not_finite=~is_finite,
        metrics=sent(tally),
        non_trainable_change=sent(changes),
        extra_sum=sent(extra_sum),
        extra_mean=sent(extra_mean),
        client_state=trees.choose(is_finite, state, client.state),
    )


def without_outliers(
    outcome: Outcome, old_states: Any, *, is_secure: bool
) -> tuple[Outcome, dict[str, Any]]:
    """An outcome whose outliers add nothing beside their update, and a measurement of their ids.

    With `is_secure` the search has only secure sums, and the outliers are only counted.

    The aggregator's own bounds would not do: BatchNorm's statistics have another scale than the
    updates, and huge inputs, which ruin the first, leave the second as they were.
    """
    groups = (outcome.non_trainable_change, outcome.extra_sum), outcome.extra_mean
    batches = outcome.metrics.num_batches
    count = functools.partial(federated_secure_sum, max_input=1) if is_secure else federated_sum
    found = [_is_outlier(federated_zip([x]), batches, count) for x in groups if arrays.flatten(x)]
    if not found:
        return outcome, {}
    flags = found[0] if len(found) == 1 else federated_map(lambda x, y: x | y, found)
    names = ["update_weight", "non_trainable_change", "extra_sum", "extra_mean"]
    added = federated_zip([getattr(outcome, name) for name in names])
    added = federated_map(lambda is_out, added: trees.zero_unless(~is_out, added), (flags, added))
    outcome = outcome._replace(**dict(zip(names, added, strict=True)))
    if arrays.flatten(outcome.extra_sum) and arrays.flatten(old_states):
        # The server's state stays the sum of the clients' own only if both stay as they were.
        states = federated_map(trees.choose, (flags, old_states, outcome.client_state))
        outcome = outcome._replace(client_state=states)
    if is_secure:
        ones = federated_map(lambda flag: arrays.cast(flag, np.int32), flags)
        return outcome, {"outlier_count": count(ones)}
    return outcome, {"outlier_clients": federated_which(flags)}


def _is_outlier(value: Any, num_batches: Any, count: Callable[[Any], Any]) -> Any:
    """At each client, whether its largest element is over 64 times the clients' median one.

    That must hold in all and for each batch too, since more batches rightly change more. Clients
    with only zeros have no say. The server learns only how many clients are at or below each power
    of two, so the median is rounded up to one. Clients hear the bound in a second exchange.
    The search needs no state, and only sums of zeros and ones, which `count` takes.
    """

    def size_histogram(own: Any, batches: Any) -> tuple[Any, Any]:
        whole = norms.global_norm(own, np.inf)
        sizes = [whole, whole / arrays.cast(arrays.maximum(batches, 1), np.float32)]
        return sizes, [arrays.cast((x > 0) & (x <= _POWERS_OF_TWO), np.int32) for x in sizes]

    def bound(counts: Any) -> Any:
        is_past_half = counts >= arrays.max(counts) - counts
        return _TIMES_THE_MEDIAN * arrays.min(arrays.where(is_past_half, _POWERS_OF_TWO, np.inf))

    def is_outlier(sizes: Any, size_limits: Any) -> Any:
        return (sizes[0] > size_limits[0]) & (sizes[1] > size_limits[1])

    sizes, votes = federated_map(size_histogram, (value, num_batches))
    limits = federated_map(lambda counts: [bound(x) for x in counts], count(votes))
    return federated_map(is_outlier, (sizes, federated_broadcast(limits)))


def returned(output: Any, kind: type, step: str) -> Any:
    """What one of an algorithm's steps returned, if it is of the right class."""
    way_out = f"Return blocks.{kind.__name__}, with an Update.between(before=..., after=...) in it."
    check_class(output, kind, f"from {step}", way_out)
    return output


def new_state(side: str, first: Any, old: Any, given: Any) -> Any:
    """The state that the step of the "client" or the "server" returned, once it is checked."""
    what, keyword = f"the state of {side}_step", f"the Algorithm's {side}_state"
    is_left_out = isinstance(given, tuple) and not given
    # Arithmetic on an empty state gives an empty state, so the types alone would not show this.
    if first is None and not is_left_out and given is not old:
        raise type_error(
            f"Expected nothing as {what}, since {keyword} is not given.",
            f"Give the Algorithm the state's first value, such as {side}_state=0.",
        )
    if is_left_out and arrays.flatten(old):
        way_out = f"Return the next value of {keyword} with state=, also if it is unchanged."
        raise mismatch(infer_type(old), "no state", f"as {what}", way_out)
    return like(old, given, what, f"It must have the type of {keyword}.")


def like(example: Any, given: Any, what: str, way_out: str = "") -> Any:
    """A tree that a step returned, in the containers of an example whose type it must have."""
    wanted = infer_type(example)
    value = to_value(given, wanted)
    if not wanted.is_assignable_from(value.type_signature):
        raise mismatch(wanted, value.type_signature, f"as {what}", way_out)
    return in_containers(wanted, arrays.flatten(value))


def _as_number(x: Any) -> Any:
    return arrays.cast(x, np.int32) if arrays.type_of(x).dtype.kind == "b" else x


def _as_float(x: Any, dtype: Any = np.float32) -> Any:
    return x if is_float(arrays.type_of(x).dtype) else arrays.cast(x, dtype)
