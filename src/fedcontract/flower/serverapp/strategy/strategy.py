"""What every strategy of the Message API offers."""

from __future__ import annotations

import abc
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from fedcontract.flower.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from fedcontract.flower.checkpoints.stateful import Stateful
from fedcontract.flower.common.logger import showing_progress
from fedcontract.flower.grid import Grid
from fedcontract.flower.overriding import is_built_in
from fedcontract.flower.serverapp.strategy import exchange
from fedcontract.flower.serverapp.strategy.result import Result
from fedcontract.flower.serverapp.strategy.rounds import EvaluateFn, Rounds
from fedcontract.flower.training import Training


class Strategy(Stateful, abc.ABC):
    """The server's part in each round. Rounds count from 1."""

    _has_trained = False

    @abc.abstractmethod
    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """The messages that ask nodes to train in this round."""

    @abc.abstractmethod
    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """The new model, or None to keep the old one, and the metrics of the training."""

    @abc.abstractmethod
    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """The messages that ask nodes to evaluate in this round."""

    @abc.abstractmethod
    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """The metrics of the evaluation, or None."""

    @abc.abstractmethod
    def summary(self) -> None:
        """Log the strategy's settings."""

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
    ) -> Result:
        """Run the rounds: each trains, evaluates on the nodes, and then calls `evaluate_fn`.

        `evaluate_fn` also sees the first model, as round 0. The nodes have `timeout` seconds for
        each exchange. Every round is handed the same two configs, so changes to them add up.

        A round in which all nodes fail keeps the model. If that happens in every round, this
        raises a `ClientError`. If the run has a `checkpoint_dir`, each round is saved, and the
        rounds that are already there are not run again.
        """
        rounds = Rounds(
            self,
            grid,
            Result(initial_arrays),
            num_rounds,
            timeout,
            ConfigRecord() if train_config is None else train_config,
            ConfigRecord() if evaluate_config is None else evaluate_config,
            evaluate_fn,
        )
        del initial_arrays  # Round 1 can then free it, unless the caller holds it.
        with showing_progress():
            return rounds.run()

    if not TYPE_CHECKING:  # A checker would take every name for an attribute.

        def __getattribute__(self, name: str) -> Any:
            # Wrapping the method in its class would miss mixins, and break `super()` under attrs.
            found = super().__getattribute__(name)
            is_own_loop = (
                name == "start" and inspect.ismethod(found) and not is_built_in(self, name)
            )
            return _checked(found) if is_own_loop else found

    def _takes_a_stream(self) -> bool:
        """Whether `aggregate_train` reads the replies once, in order, and so needs no list."""
        return False

    def _refuse(self, server_round: int, reply: Message, reason: str) -> None:
        """Say that a reply is left out, and why."""
        exchange.refuse(server_round, reply, reason)

    def _lose_round(self, server_round: int, reason: str) -> None:
        """Say that the usable replies give no model, and why, in a clause such as "2 are few"."""
        exchange.lose_round(server_round, reason)


def _checked(start: Callable[..., Any]) -> Callable[..., Any]:
    """A subclass's `start`, which raises in place of returning a model that nothing has trained."""

    @functools.wraps(start)
    def checked(*args: Any, **kwargs: Any) -> Any:
        result = start(*args, **kwargs)
        Training.current().check()
        return result

    return checked
