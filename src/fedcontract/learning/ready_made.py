"""Aggregators for model updates, put together and tuned."""

from __future__ import annotations

import math
from collections.abc import Callable

from fedcontract.aggregators import (
    AggregationFactory,
    DifferentiallyPrivateFactory,
    EncodedSumFactory,
    MeanFactory,
    PrivateQuantileEstimationProcess,
    UnweightedAggregationFactory,
    UnweightedMeanFactory,
    clipping_factory,
    zeroing_factory,
)
from fedcontract.aggregators.unclipped import SecureTerms, SecureWeights

_Wrapper = Callable[[AggregationFactory], AggregationFactory]

_quantile = PrivateQuantileEstimationProcess.no_noise

_TENFOLD = math.log(10)
_PRIVATE_ZEROING_NORM = 1000.0
_SECURE_UNTOUCHED_SIZE = 50.0


def robust_aggregator(
    *,
    zeroing: bool = True,
    clipping: bool = True,
    weighted: bool = True,
    debug_measurements_fn: _Wrapper | None = None,
) -> AggregationFactory:
    """The mean, after zeroing corrupt updates and clipping the longest fifth. Both bounds adapt.

    `debug_measurements_fn` wraps the mean, so its factory sees the zeroed and clipped updates.
    """
    mean = _mean(weighted=weighted)
    mean = debug_measurements_fn(mean) if debug_measurements_fn else mean
    return _guarded(mean, zeroing=zeroing, clipping=clipping)


def compression_aggregator(
    *,
    zeroing: bool = True,
    clipping: bool = True,
    weighted: bool = True,
    debug_measurements_fn: _Wrapper | None = None,
) -> AggregationFactory:
    """As `robust_aggregator`, with 8 bits for each element of a tensor of more than 20,000."""
    mean = _mean(EncodedSumFactory.quantize_above_threshold(), weighted=weighted)
    mean = debug_measurements_fn(mean) if debug_measurements_fn else mean
    return _guarded(mean, zeroing=zeroing, clipping=clipping)


def dp_aggregator(
    noise_multiplier: float, clients_per_round: float, zeroing: bool = True, *, secure: bool = False
) -> AggregationFactory:
    """The differentially private mean, with a clipping norm that adapts within the budget.

    A zeroing bound could adapt only from counts with no noise. So under privacy it is fixed, at
    1000 for any element, and the zeroed clients are not counted. With `secure`, all that a client
    gives goes through secure sums, and the privacy spent is the same.
    """
    mean = DifferentiallyPrivateFactory.gaussian_adaptive(
        noise_multiplier, clients_per_round, secure=secure
    )
    if mean.privacy is None:
        return _guarded(mean, zeroing=zeroing, clipping=False, secure=secure)
    return zeroing_factory(_PRIVATE_ZEROING_NORM, mean) if zeroing else mean


def secure_aggregator(
    *, zeroing: bool = True, clipping: bool = True, weighted: bool = True
) -> AggregationFactory:
    """The mean, for which everything that a client sends goes through secure sums.

    An algorithm that is given it adds its metrics and non-trainable weights by secure sums too. A
    deployment masks them and a simulation does not, and the measurements say which it was.

    The bounds for zeroing and clipping adapt, and never fall below 50. Updates up to that norm
    have the plain mean, to rounding, in every round. The sums clip nothing: a client fails if an
    element times its weight is beyond ±2**39.
    """
    mean = _mean(SecureTerms(), SecureWeights(), weighted=weighted)
    floor = _SECURE_UNTOUCHED_SIZE
    if clipping:
        # The norm grows with the model, so the bound starts high and comes down to meet it.
        bound = _quantile(1e4, 0.8, _TENFOLD, 2.0, floor, secure_estimation=True)
        mean = clipping_factory(bound, mean)
    if zeroing:
        bound = _quantile(10.0, 0.98, _TENFOLD, 2.0, floor, secure_estimation=True)
        mean = zeroing_factory(bound, mean)
    return mean


def _mean(
    values: UnweightedAggregationFactory | None = None,
    divisors: UnweightedAggregationFactory | None = None,
    *,
    weighted: bool,
) -> AggregationFactory:
    return MeanFactory(values, divisors) if weighted else UnweightedMeanFactory(values, divisors)


def _guarded(
    factory: AggregationFactory, *, zeroing: bool, clipping: bool, secure: bool = False
) -> AggregationFactory:
    if clipping:
        factory = clipping_factory(_quantile(1.0, 0.8, 0.2, secure_estimation=secure), factory)
    if zeroing:
        bound = _quantile(10.0, 0.98, _TENFOLD, 2.0, 1.0, secure_estimation=secure)
        factory = zeroing_factory(bound, factory)
    return factory
