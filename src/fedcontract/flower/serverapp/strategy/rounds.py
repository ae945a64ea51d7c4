"""The loop of rounds behind `Strategy.start`."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from fedcontract.flower.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from fedcontract.flower.checkpoints.folder import RunFolder
from fedcontract.flower.common.logger import logger
from fedcontract.flower.failures import ClientFailure
from fedcontract.flower.grid import Grid
from fedcontract.flower.server.progress import NOTHING_USABLE, Progress
from fedcontract.flower.serverapp.strategy.exchange import Exchange
from fedcontract.flower.serverapp.strategy.log import RoundLog
from fedcontract.flower.serverapp.strategy.result import Result
from fedcontract.flower.serverapp.strategy.saving import StartCheckpoints

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]


@attrs.define
class Rounds:
    """One call of `start`. The model of the moment is in `result.arrays`, and nowhere else."""

    strategy: Any
    grid: Grid
    result: Result
    num_rounds: int
    timeout: float | None
    train_config: ConfigRecord
    evaluate_config: ConfigRecord
    evaluate_fn: EvaluateFn | None
    _progress: Progress = attrs.field(factory=Progress)
    _log: RoundLog = attrs.field(factory=RoundLog)
    # The numbers of rounds whose "training" counted, and whose "evaluation" had a usable reply.
    _tally: collections.Counter[str] = attrs.field(factory=collections.Counter)

    def run(self) -> Result:
        """Run the rounds that no checkpoint has."""
        _check_model(self.result.arrays, "initial_arrays")
        self.num_rounds = _checked_rounds(self.num_rounds)
        self._log.begin(self.strategy, self.num_rounds, self.result.arrays)
        with self._checkpointing() as checkpoints:
            for number in range(self._begin(checkpoints) + 1, self.num_rounds + 1):
                logger.info("Round %d of %d", number, self.num_rounds)
                self._train(number)
                if checkpoints:
                    checkpoints.note_spent()
                self._evaluate(number)
                self._evaluate_centrally(number)
                # A checkpoint of an untrained model would let the next run end as if all were well.
                if checkpoints and self._progress.lost_round is None:
                    checkpoints.save(number, self.result, self._tally)
        self._progress.check()
        self._log.end(self.result, was_evaluated=bool(self._tally["evaluation"]))
        return self.result

    @contextlib.contextmanager
    def _checkpointing(self) -> Iterator[StartCheckpoints | None]:
        if not isinstance(run := getattr(self.grid, "checkpoints", None), RunFolder):
            yield None
            return
        names = "num_rounds", "train_config", "evaluate_config", "evaluate_fn"
        with run.next_call() as place:
            arguments = {name: getattr(self, name) for name in names}
            yield StartCheckpoints(run, place, self.strategy, self.result.arrays, arguments)

    def _begin(self, checkpoints: StartCheckpoints | None) -> int:
        """Resume, or else evaluate the first model. Returns the number of rounds that are done."""
        done = 0
        if checkpoints and (saved := checkpoints.resume()):
            done, self.result, tally = saved
            self._tally.update(tally)
            logger.info("Carrying on after round %d.", done)
        else:
            self._evaluate_centrally(0)
        # A main with its own loop runs one round at a time, and one such round may well be lost.
        if self._tally["training"] or (self.num_rounds == 1 and self.strategy._has_trained):
            self._count_training()
        return done

    def _train(self, number: int) -> None:
        strategy, result = self.strategy, self.result
        with self._exchange(number, in_evaluation=False) as exchange:
            aggregated = exchange.run(
                strategy.configure_train(number, result.arrays, self.train_config, self.grid),
                strategy.aggregate_train,
                as_stream=strategy._takes_a_stream(),
            )
        if not isinstance(aggregated, tuple | list) or len(aggregated) != 2:
            raise TypeError(
                "Expected a pair (ArrayRecord or None, MetricRecord or None) from aggregate_train "
                f"but got {type(aggregated).__name__}."
            )
        arrays, metrics = aggregated
        if arrays is not None:
            result.arrays = _check_model(arrays, "the model from aggregate_train")
        if metrics is not None:
            result.train_metrics_clientapp[number] = metrics
        self._log.exchange(exchange, metrics)
        # A strategy that has usable replies and gives no reason keeps the model on purpose.
        reason = exchange.lost_reason if arrays is None else None
        if exchange.asked and (reason or not exchange.usable):
            failures = list(map(ClientFailure, exchange.failures))
            self._progress.lose(number, (exchange.usable and reason) or NOTHING_USABLE, failures)
        elif exchange.asked:
            self._count_training()

    def _evaluate(self, number: int) -> None:
        strategy, result = self.strategy, self.result
        with self._exchange(number, in_evaluation=True) as exchange:
            metrics = exchange.run(
                strategy.configure_evaluate(number, result.arrays, self.evaluate_config, self.grid),
                strategy.aggregate_evaluate,
            )
        if metrics is not None:
            result.evaluate_metrics_clientapp[number] = metrics
        self._log.exchange(exchange, metrics)
        self._tally["evaluation"] += bool(exchange.usable)

    def _evaluate_centrally(self, number: int) -> None:
        if self.evaluate_fn and (found := self.evaluate_fn(number, self.result.arrays)) is not None:
            self.result.evaluate_metrics_serverapp[number] = found
            self._log.central(number, found)

    @contextlib.contextmanager
    def _exchange(self, number: int, *, in_evaluation: bool) -> Iterator[Exchange]:
        exchange = Exchange(self.grid, number, self.timeout, in_evaluation)
        try:
            yield exchange
        finally:  # The failures may be why the strategy has raised.
            self.result.failures += exchange.failures
            self._log.failures(exchange)

    def _count_training(self) -> None:
        self._progress.advance()
        self._tally["training"] += 1
        vars(self.strategy)["_has_trained"] = True  # The strategy may be a frozen dataclass.


def _checked_rounds(count: Any) -> int:
    if not hasattr(count, "__index__"):
        raise TypeError(f"Expected an int as num_rounds but got {count!r:.50}.")
    if count < 0:
        raise ValueError(f"num_rounds must be 0 or more, but is {count}.")
    return int(count)


def _check_model(arrays: ArrayRecord, what: str) -> ArrayRecord:
    if not isinstance(arrays, Mapping) or not all(isinstance(x, Array) for x in arrays.values()):
        raise TypeError(f"Expected an ArrayRecord as {what} but got {type(arrays).__name__}.")
    return arrays
