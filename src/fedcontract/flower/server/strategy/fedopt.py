"""Strategies whose server optimizer steps from the model towards the clients' mean.

The formulas are Flower's, which are not quite those of `learning.optimizers`. In them, `d` is the
mean minus the model, and `m` and `v` start at zero. Integer arrays are counters and not weights, so
they take the mean. So does an entry that is not finite, such as a mask's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedcontract.flower.aggregation.updates import narrowed, widened
from fedcontract.flower.common.parameter import parameters_to_ndarrays
from fedcontract.flower.common.typing import NDArray, NDArrays, Parameters
from fedcontract.flower.server.strategy.fedavg import FedAvg
from fedcontract.types.dtypes import kind_of


class _WithServerOptimizer(FedAvg):
    """Keeps its own copy of the model, and a list of arrays under each name in `_MOMENTS`."""

    _MOMENTS: Sequence[str] = ()
    current_weights: NDArrays

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) or [] for name in ("current_weights", *self._MOMENTS)}

    def _start(self, parameters: Parameters | None) -> None:
        if parameters is None:
            raise ValueError(f"{type(self).__name__} needs initial_parameters to step from.")
        self.current_weights = parameters_to_ndarrays(parameters)

    def _move(self, mean: NDArrays, rule: Callable[..., Sequence[NDArray]]) -> NDArrays | None:
        """Apply `rule(d, *moments)`, which gives a change and the new moments, to each array."""
        is_new = len(self.current_weights) != len(mean)
        old = [getattr(self, name) for name in self._MOMENTS]
        rows = []
        for at, target in enumerate(mean):
            moments = [_moment(arrays, at, mean) for arrays in old]
            if is_new or not _steps(weights := self.current_weights[at], target):
                rows.append([target, *moments])
                continue
            is_free = np.isfinite(weights) & np.isfinite(target)
            with np.errstate(all="ignore"):
                change, *moments = rule(np.where(is_free, widened(target) - weights, 0), *moments)
                moved = narrowed(np.where(is_free, weights + change, target), target.dtype)
            if not all(np.isfinite(x).all(where=is_free) for x in (moved, *moments)):
                return None
            rows.append([moved, *map(np.asarray, moments)])
        for column, name in enumerate(("current_weights", *self._MOMENTS)):
            setattr(self, name, [row[column] for row in rows])
        return self.current_weights


def _steps(weights: NDArray, target: NDArray) -> bool:
    """Whether the optimizer applies to an array. As in Flower, one that broadcasts will do."""
    sizes = zip(reversed(weights.shape), reversed(target.shape), strict=False)
    fits = weights.ndim <= target.ndim and all(own in (1, wanted) for own, wanted in sizes)
    return fits and kind_of(weights.dtype) in "biufc" and kind_of(target.dtype) in "fc"


def _moment(arrays: NDArrays | None, position: int, mean: NDArrays) -> NDArray:
    """An array's moment so far, or zeros if the array is new."""
    if arrays and len(arrays) == len(mean) and arrays[position].shape == mean[position].shape:
        return arrays[position]
    return np.zeros(mean[position].shape)


class FedAvgM(_WithServerOptimizer):
    """Server momentum (Hsu et al., 2019): `m = server_momentum * m + d`, and a step along `m`."""

    _MOMENTS = ("momentum_vector",)

    def __init__(
        self, *, server_learning_rate: float = 1.0, server_momentum: float = 0.0, **options: Any
    ) -> None:
        super().__init__(**options)
        self.server_learning_rate, self.server_momentum = server_learning_rate, server_momentum
        self.server_opt = (server_learning_rate, server_momentum) != (1, 0)
        self.momentum_vector: NDArrays | None = None
        self.current_weights = []
        if self.server_opt:
            self._start(self.initial_parameters)

    def _step(self, server_round: int, combined: NDArrays) -> NDArrays | None:
        def rule(d: NDArray, m: NDArray) -> tuple[NDArray, NDArray]:
            m = self.server_momentum * m + d
            return self.server_learning_rate * m, m

        if not self.server_opt:
            return super()._step(server_round, combined)
        return self._move(combined, rule)


class FedOpt(_WithServerOptimizer):
    """The base of the adaptive strategies (Reddi et al., 2021). By itself, it is FedAvg.

    `eta` is the server's learning rate. As in Flower, `eta_l` is neither used nor sent.
    """

    _MOMENTS = ("m_t", "v_t")

    def __init__(
        self,
        *,
        initial_parameters: Parameters,
        eta: float = 0.1,
        eta_l: float = 0.1,
        beta_1: float = 0.0,
        beta_2: float = 0.0,
        tau: float = 1e-9,
        **options: Any,
    ) -> None:
        super().__init__(initial_parameters=initial_parameters, **options)
        self._start(initial_parameters)
        self.eta, self.eta_l, self.tau = eta, eta_l, tau
        self.beta_1, self.beta_2 = beta_1, beta_2
        self.m_t: NDArrays | None = None
        self.v_t: NDArrays | None = None

    def _adapt(
        self, mean: NDArrays, rate: float, next_v: Callable[[NDArray, NDArray], NDArray]
    ) -> NDArrays | None:
        def rule(d: NDArray, m: NDArray, v: NDArray) -> tuple[NDArray, NDArray, NDArray]:
            m, v = self.beta_1 * m + (1 - self.beta_1) * d, next_v(v, d * d)
            return rate * m / (np.sqrt(v) + self.tau), m, v

        return self._move(mean, rule)


class FedAdagrad(FedOpt):
    """Adagrad on the server: `v` is the sum of the squared updates."""

    def _step(self, server_round: int, combined: NDArrays) -> NDArrays | None:
        return self._adapt(combined, self.eta, np.add)


class FedAdam(FedOpt):
    """Adam on the server. As in Flower, round t corrects the bias with the exponent t + 1."""

    def __init__(self, *, beta_1: float = 0.9, beta_2: float = 0.99, **options: Any) -> None:
        super().__init__(beta_1=beta_1, beta_2=beta_2, **options)

    def _step(self, server_round: int, combined: NDArrays) -> NDArrays | None:
        beta, t = self.beta_2, server_round + 1
        rate = self.eta * math.sqrt(1 - beta**t) / (1 - self.beta_1**t)
        return self._adapt(combined, rate, lambda v, square: beta * v + (1 - beta) * square)


class FedYogi(FedOpt):
    """Yogi on the server: `v` moves towards the squared update by additive steps."""

    def __init__(
        self,
        *,
        eta: float = 0.01,
        eta_l: float = 0.0316,
        beta_1: float = 0.9,
        beta_2: float = 0.99,
        tau: float = 1e-3,
        **options: Any,
    ) -> None:
        super().__init__(eta=eta, eta_l=eta_l, beta_1=beta_1, beta_2=beta_2, tau=tau, **options)

    def _step(self, server_round: int, combined: NDArrays) -> NDArrays | None:
        def next_v(v: NDArray, square: NDArray) -> NDArray:
            moved: NDArray = v - (1 - self.beta_2) * square * np.sign(v - square)
            return moved

        return self._adapt(combined, self.eta, next_v)
