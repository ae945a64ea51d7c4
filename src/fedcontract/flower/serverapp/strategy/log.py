"""What the log says while `Strategy.start` runs."""

from __future__ import annotations

import itertools
import re
import time
from typing import Any

from fedcontract.flower.app import ArrayRecord
from fedcontract.flower.common.logger import logger
from fedcontract.flower.serverapp.strategy.exchange import Exchange
from fedcontract.flower.serverapp.strategy.result import Result, by_cause, counted, shown, sized
from fedcontract.simulation.history import Failure

_OUR_FRAME = re.compile(r'^  File ".*[/\\]fedcontract[/\\]flower[/\\].*\n(    .*\n)*', re.MULTILINE)
_NO_EVALUATE = "No evaluate function registered"


class RoundLog:
    """A line for each part of a round, and a traceback when a kind of failure is first seen."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._seen: set[tuple[bool, str]] = set()

    def begin(self, strategy: Any, num_rounds: int, arrays: ArrayRecord) -> None:
        """Say what is about to run."""
        name = type(strategy).__name__
        logger.info("%s runs %s on %s.", name, counted(num_rounds, "round"), sized(arrays))
        strategy.summary()

    def exchange(self, exchange: Exchange, metrics: Any) -> None:
        """Say how many nodes took part, and what they gave."""
        if exchange.asked or metrics is not None:
            logger.info(
                "  %s on %s%s in %.2f s%s",
                "Evaluated" if exchange.in_evaluation else "Trained",
                f"{exchange.usable} of " * bool(exchange.failures),
                counted(exchange.asked, "node"),
                time.perf_counter() - exchange.started,
                "." if metrics is None else f": {shown(metrics)}",
            )

    def central(self, number: int, metrics: Any) -> None:
        """Say what `evaluate_fn` gave."""
        where = "  Evaluated at the server" if number else "The first model, at the server"
        logger.info("%s: %s", where, shown(metrics))

    def failures(self, exchange: Exchange) -> None:
        """Add to the lines that have named each node as it failed."""
        for failure in itertools.filterfalse(_lacks_evaluate, exchange.failures):
            if failure.traceback and (failure.in_evaluation, failure.error_type) not in self._seen:
                self._seen.add((failure.in_evaluation, failure.error_type))
                logger.warning("  On node %s: %s", failure.client_id, _apps_part(failure.traceback))
        if any(map(_lacks_evaluate, exchange.failures)) and (True, "") not in self._seen:
            self._seen.add((True, ""))
            logger.warning(
                "  The ClientApp has no evaluate function. With fraction_evaluate=0.0, the "
                "strategy would not send it the model for one."
            )

    def end(self, result: Result, *, was_evaluated: bool) -> None:
        """Sum up. It is an error if the nodes were asked to evaluate, and none ever could."""
        logger.info(
            "The rounds are over after %.2f s.\n%s", time.perf_counter() - self._started, result
        )
        failures = [x for x in result.failures if x.in_evaluation and not _lacks_evaluate(x)]
        if failures and not was_evaluated:
            logger.error(
                "Evaluation has failed on every node in every round, so the model is trained but "
                "has no metrics from the nodes. It failed on %s",
                next(by_cause(failures)),
            )


def _apps_part(traceback: str) -> str:
    """A traceback without the runtime's frames, which lie between any two mods."""
    shorter = _OUR_FRAME.sub("", traceback)
    return (shorter if '  File "' in shorter else traceback).rstrip()


def _lacks_evaluate(failure: Failure) -> bool:
    return failure.in_evaluation and failure.message.startswith(_NO_EVALUATE)
