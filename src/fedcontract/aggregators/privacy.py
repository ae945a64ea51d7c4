"""The mean with differential privacy for each client: clip, add up, add Gaussian noise, divide.

McMahan, Ramage, Talwar and Zhang, arXiv 1710.06963. The adaptive clipping norm is that of Andrew,
Thakkar, McMahan and Ramaswamy, arXiv 1905.03871.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.aggregators.building import (
    aggregation_process,
    cast_to,
    check_number,
    checked_values,
    nothing,
    record,
)
from fedcontract.aggregators.factory import UnweightedAggregationFactory, declared_process
from fedcontract.aggregators.fixed_point import masking_is_simulated, secure_total_within
from fedcontract.aggregators.mechanism import GaussianMechanism, declared_without_noise
from fedcontract.aggregators.norms import clipped_by_norm, global_norm, widened
from fedcontract.aggregators.quantiles import updated_estimate
from fedcontract.ir.noise import STEPS_IN_A_DEVIATION
from fedcontract.templates import AggregationProcess, MeasuredProcessOutput
from fedcontract.tracing.intrinsics import (
    federated_broadcast,
    federated_map,
    federated_noise,
    federated_sum,
    federated_value,
)
from fedcontract.types.algebra import SERVER, Type
from fedcontract.types.source import type_error

# A norm is taken in float32. Outside this range, squares underflow or overflow and it is wrong.
_CLIP_RANGE = (1e-12, 1e18)

# Adds up the clients' floats, given a bound on their size.
_Add = Callable[[Any, Any], Any]


@attrs.frozen
class _FixedClip:
    norm: float

    def initial_state(self) -> Any:
        return ()

    def current(self, state: Any) -> Any:
        return np.float32(self.norm)

    def next_state(self, state: Any, votes: Any, add: _Add) -> Any:
        return state

    def metrics(self, state: Any) -> Any:
        return OrderedDict()


@attrs.frozen
class _AdaptiveClip:
    initial_norm: float
    target_quantile: float
    learning_rate: float
    count_stddev: float
    clients_per_round: float

    def initial_state(self) -> Any:
        return np.float32(self.initial_norm)

    def current(self, state: Any) -> Any:
        return state

    def next_state(self, state: Any, votes: Any, add: _Add) -> Any:
        def update(clip: Any, total: Any) -> Any:
            unclipped = arrays.clip(total / self.clients_per_round + 0.5, 0.0, 1.0)
            clip = updated_estimate(clip, unclipped, self.target_quantile, self.learning_rate)
            return arrays.clip(clip, *_CLIP_RANGE)

        total = add(votes, federated_value(np.float32(0.5), SERVER))
        if self.count_stddev:
            total = _with_noise(total, federated_value(np.float32(self.count_stddev), SERVER))
        return federated_map(update, (state, total))

    def metrics(self, state: Any) -> Any:
        return OrderedDict(clip=state)


@attrs.frozen
class _Settings:
    clip: _FixedClip | _AdaptiveClip
    clients_per_round: float
    noise_multiplier: float
    value_noise_multiplier: float
    is_secure: bool

    @property
    def mechanism(self) -> GaussianMechanism | None:
        if not self.noise_multiplier:
            return None
        clip = self.clip.norm if isinstance(self.clip, _FixedClip) else 0.0
        return GaussianMechanism(self.noise_multiplier, self.clients_per_round, clip)


class DifferentiallyPrivateFactory(UnweightedAggregationFactory):
    """A mean with differential privacy. Make one with `gaussian_fixed` or `gaussian_adaptive`.

    The sum is divided by `clients_per_round` whoever came, since their number is private too. A
    value whose norm is not finite in float32 counts as if its client had not come.

    With `secure`, all that a client gives goes through secure sums, and the server adds the noise
    to those. Elements are rounded towards zero, so the privacy spent is the same.
    """

    def __init__(self, settings: _Settings) -> None:
        if not isinstance(settings, _Settings):
            raise type_error(
                "DifferentiallyPrivateFactory takes no DPQuery.",
                "Use DifferentiallyPrivateFactory.gaussian_fixed or .gaussian_adaptive.",
            )
        self._settings, self.privacy = settings, settings.mechanism

    @classmethod
    def gaussian_fixed(
        cls, noise_multiplier: float, clients_per_round: float, clip: float, *, secure: bool = False
    ) -> DifferentiallyPrivateFactory:
        """`(sum of values clipped to clip + N(0, (noise_multiplier * clip)²)) / clients_per_round`.

        >>> factory = fc.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 100, clip=0.5)
        >>> factory.privacy
        GaussianMechanism(noise_multiplier=1.0, clients_per_round=100.0)
        """
        multiplier = _non_negative("noise_multiplier", noise_multiplier)
        clients = _expected_clients(clients_per_round)
        fixed = _FixedClip(_between("clip", clip, *_CLIP_RANGE))
        return cls(_Settings(fixed, clients, multiplier, multiplier, secure))

    @classmethod
    def gaussian_adaptive(
        cls,
        noise_multiplier: float,
        clients_per_round: float,
        initial_l2_norm_clip: float = 0.1,
        target_unclipped_quantile: float = 0.5,
        learning_rate: float = 0.2,
        clipped_count_stddev: float | None = None,
        *,
        secure: bool = False,
    ) -> DifferentiallyPrivateFactory:
        """A private mean whose clipping norm follows a quantile of the clients' norms.

        The count of unclipped clients gets noise of `clipped_count_stddev`, by default a twentieth
        of `clients_per_round`. `noise_multiplier` covers both, so the values get a little more:
        `(noise_multiplier⁻² - (2 * clipped_count_stddev)⁻²)^(-1/2)`. If it is 0, neither gets any.
        """
        multiplier = _non_negative("noise_multiplier", noise_multiplier)
        clients = _expected_clients(clients_per_round)
        count_stddev = clients / 20
        if clipped_count_stddev is not None:
            count_stddev = _non_negative("clipped_count_stddev", clipped_count_stddev)
        adaptive = _AdaptiveClip(
            _between("initial_l2_norm_clip", initial_l2_norm_clip, *_CLIP_RANGE),
            _between("target_unclipped_quantile", target_unclipped_quantile, 0, 1),
            _non_negative("learning_rate", learning_rate),
            count_stddev if multiplier else 0.0,
            clients,
        )
        for_values = multiplier_for_values(multiplier, count_stddev, "clients_per_round")
        return cls(_Settings(adaptive, clients, multiplier, for_values, secure))

    def create(self, value_type: Type) -> AggregationProcess:
        value_type = checked_values(value_type, "floating-point", "DifferentiallyPrivateFactory")
        settings = self._settings
        clip, multiplier = settings.clip, settings.value_noise_multiplier
        add: _Add = secure_total_within if settings.is_secure else lambda x, _: federated_sum(x)

        def initialize() -> Any:
            return federated_value(clip.initial_state(), SERVER)

        def contribute(state: Any, value: Any) -> Any:
            return _contribution(value, clip.current(state))

        def divide(total: Any) -> Any:
            means = (x / settings.clients_per_round for x in arrays.flatten(total))
            return cast_to(value_type, means)

        def private_mean(state: Any, value: Any) -> MeasuredProcessOutput:
            bounded, votes = federated_map(contribute, (federated_broadcast(state), value))
            total = add(bounded, federated_map(clip.current, state))
            if multiplier:
                stddev = federated_map(lambda state: multiplier * clip.current(state), state)
                total = _with_noise(total, stddev)
            state = clip.next_state(state, votes, add)
            measured = {"dp_query_metrics": federated_map(clip.metrics, state), "dp": nothing()}
            if settings.is_secure:
                measured["secure_masking_is_simulated"] = masking_is_simulated()
            return MeasuredProcessOutput(state, federated_map(divide, total), record(**measured))

        process = aggregation_process(initialize, private_mean, value_type)
        if settings.mechanism is None:
            next_fn = declared_without_noise(process.next, settings.clients_per_round)
            return AggregationProcess(process.initialize, next_fn)
        return declared_process(process, settings.mechanism)  # Whatever `privacy` was set to.


class _Contribution(NamedTuple):
    value: Any
    unclipped_vote: Any


def _contribution(value: Any, clip: Any) -> _Contribution:
    """A client's value clipped to the norm `clip`, and its vote on whether it was within that.

    A vote is plus or minus a half, which halves what one client can add to their sum.
    """
    value = arrays.map_structure(widened, value)  # Rounding back to float16 could pass the bound.
    norm = global_norm(value)
    bounded, was_clipped = clipped_by_norm(value, norm, clip)
    vote = arrays.where(arrays.isfinite(norm), arrays.where(was_clipped, -0.5, 0.5), 0.0)
    return _Contribution(bounded, vote)


def _with_noise(total: Any, stddev: Any) -> Any:
    """The noisy total, on a grid far coarser than the float64 in which it is added up.

    Otherwise its low bits would tell of the total (Mironov, CCS 2012).
    """

    def add(total: Any, noise: Any, stddev: Any) -> Any:
        step = arrays.cast(stddev, np.float64) / STEPS_IN_A_DEVIATION

        def noisy(x: Any, draw: Any) -> Any:
            steps = arrays.round(arrays.cast(x, np.float64) / step + draw * STEPS_IN_A_DEVIATION)
            return arrays.cast(steps * step, arrays.type_of(x).dtype)

        return arrays.map_structure(noisy, total, noise)

    def in_float64(total: Any) -> Any:
        return arrays.map_structure(lambda x: arrays.cast(x, np.float64), total)

    return federated_map(add, (total, federated_noise(federated_map(in_float64, total)), stddev))


def multiplier_for_values(multiplier: float, count_stddev: float, cohort: str) -> float:
    """The values' noise multiplier once the count has its share (Andrew et al., Theorem 1).

    `cohort` is the name of the caller's argument for a cohort's size.
    """
    if not multiplier:
        return 0.0
    if multiplier >= 2 * count_stddev:
        raise ValueError(
            f"clipped_count_stddev is {count_stddev:g}, but must be above half of noise_multiplier "
            f"({multiplier:g}), or the count of clipped clients alone would spend all the privacy. "
            f"It is {cohort} / 20 unless given. Raise either, or use a fixed clipping norm."
        )
    return multiplier / math.sqrt(1 - (multiplier / (2 * count_stddev)) ** 2)


def _non_negative(name: str, number: float) -> float:
    check_number(number, name, "zero or more", lambda x: x >= 0)
    return float(number)


def _between(name: str, number: float, low: float, high: float) -> float:
    check_number(number, name, f"from {low:g} to {high:g}", lambda x: low <= x <= high)
    return float(number)


def _expected_clients(number: float) -> float:
    check_number(number, "clients_per_round", "positive", lambda x: x > 0)
    return float(number)
