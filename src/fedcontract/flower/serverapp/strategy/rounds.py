"""The loop of rounds behind `Strategy.start`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from fedcontract.flower.app import ArrayRecord, ConfigRecord, MetricRecord
from fedcontract.flower.grid import Grid
from fedcontract.flower.server.progress import Progress
from fedcontract.flower.serverapp.strategy.exchange import Exchange
from fedcontract.flower.serverapp.strategy.result import Result

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]


@attrs.define
class Rounds:
    """One call of `start`. The model of the moment is in `result.arrays`, and nowhere else."""

    strategy: Any
    grid: Grid
    num_rounds: int
    timeout: float | None
    train_config: ConfigRecord
    evaluate_config: ConfigRecord
    evaluate_fn: EvaluateFn | None
    result: Result = attrs.field(factory=Result)
    _progress: Progress = attrs.field(factory=Progress)

    def run(self) -> Result:
        """Run the rounds."""
        self.strategy.summary()
        self._evaluate_centrally(0)
        for number in range(1, self.num_rounds + 1):
            self._train(number)
            self._evaluate(number)
            self._evaluate_centrally(number)
        self._progress.check()
        return self.result

    def _train(self, number: int) -> None:
        strategy, result = self.strategy, self.result
        exchange = Exchange(self.grid, number, self.timeout, in_evaluation=False)
        arrays, metrics = exchange.run(
            strategy.configure_train(number, result.arrays, self.train_config, self.grid),
            strategy.aggregate_train,
            as_stream=strategy._takes_a_stream(),
        )
        if arrays is not None:
            result.arrays = arrays
        if metrics is not None:
            result.train_metrics_clientapp[number] = metrics
        result.failures += exchange.failures

    def _evaluate(self, number: int) -> None:
        strategy, result = self.strategy, self.result
        exchange = Exchange(self.grid, number, self.timeout, in_evaluation=True)
        metrics = exchange.run(
            strategy.configure_evaluate(number, result.arrays, self.evaluate_config, self.grid),
            strategy.aggregate_evaluate,
        )
        if metrics is not None:
            result.evaluate_metrics_clientapp[number] = metrics
        result.failures += exchange.failures

    def _evaluate_centrally(self, number: int) -> None:
        if self.evaluate_fn and (found := self.evaluate_fn(number, self.result.arrays)) is not None:
            self.result.evaluate_metrics_serverapp[number] = found
