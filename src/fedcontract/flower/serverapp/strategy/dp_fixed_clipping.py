"""Central differential privacy with a fixed clipping norm (McMahan et al., arXiv 1710.06963)."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from fedcontract.flower.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from fedcontract.flower.common.logger import logger
from fedcontract.flower.grid import Grid
from fedcontract.flower.privacy.accounting import (
    GaussianPrivacyEvent,
    PrivacyAccountant,
    PrivacySpent,
    SamplingMethod,
)
from fedcontract.flower.serverapp.exception import AggregationError, PrivacyBudgetExhausted
from fedcontract.flower.serverapp.strategy.dp_wrapper import PrivacyWrapper
from fedcontract.flower.serverapp.strategy.strategy import Strategy


class DifferentialPrivacyFixedClippingBase(PrivacyWrapper):
    """Noise of `noise_multiplier * clipping_norm` on the sum of the clipped updates.

    An `accountant` counts each round, and a round that would pass its `max_epsilon` raises
    `PrivacyBudgetExhausted` before any node trains. Epsilon covers the model, and not the metrics.
    """

    def __init__(
        self,
        strategy: Strategy,
        noise_multiplier: float,
        clipping_norm: float,
        num_sampled_clients: int,
        *,
        accountant: PrivacyAccountant | None = None,
    ) -> None:
        super().__init__(strategy, noise_multiplier, clipping_norm, num_sampled_clients)
        self.accountant = accountant
        self._event: GaussianPrivacyEvent | None = None
        if accountant is None:
            return
        if not noise_multiplier:
            raise ValueError("An accountant needs a noise_multiplier above 0.")
        if accountant.config.sampling_method != SamplingMethod.NO_AMPLIFICATION:
            raise ValueError(
                "The accountant's sampling_method must be 'no-amplification'. Sampling earns "
                "credit only if it is secret, and a strategy draws its nodes in the open."
            )
        if not self._wraps_a_mean():
            raise ValueError(
                f"No epsilon is known for {type(strategy).__name__}, whose own aggregation "
                "could move the model by the nodes' metrics. Use FedAvg's, or no accountant."
            )

    def privacy_spent(self) -> PrivacySpent | None:
        """The guarantee that holds for the rounds so far, or None without an accountant."""
        return None if self.accountant is None else self.accountant.get_privacy_spent()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages, self._event = super().configure_train(server_round, arrays, config, grid), None
        if self.accountant is not None and self._asked:
            self._event = self._allowed_event(self.accountant, len(list(grid.get_node_ids())))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self.accountant is None or not (self._asked or (replies := list(replies))):
            return super().aggregate_train(server_round, replies)
        event, self._event = self._event, None
        if event is None:
            raise ValueError(f"Round {server_round} needs a configure_train of its own, to count.")
        arrays, metrics = super().aggregate_train(server_round, replies)
        if arrays is None:
            raise AggregationError(
                f"Round {server_round} gives no model, so the run ends. To skip the round would "
                "show that no node's update was usable, which epsilon does not cover."
            )
        self.accountant.compose(event)
        spent = self.accountant.get_privacy_spent()
        logger.info("Privacy spent: epsilon %.4g at delta %g.", spent.epsilon, spent.delta)
        return arrays, metrics

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"spent": self._spent()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._restore_spent(state["spent"])
        super().load_state_dict(state)

    def _spent(self) -> dict[str, Any] | None:
        if self.accountant is None:
            return None
        return {"releases": self.accountant.num_releases, "state": self.accountant.state_dict()}

    def _restore_spent(self, spent: Mapping[str, Any] | None) -> None:
        if (self.accountant is None) != (spent is None):
            raise ValueError(
                "A run has an accountant in all of its rounds or in none, or epsilon would leave "
                f"some out. The saved rounds had {'none' if spent is None else 'one'}."
            )
        # To go back to an earlier state takes back nothing that has been released since.
        if self.accountant and spent and spent["releases"] > self.accountant.num_releases:
            self.accountant.load_state_dict(spent["state"])

    def _allowed_event(self, accountant: PrivacyAccountant, connected: int) -> GaussianPrivacyEvent:
        config = accountant.config
        if self._asked != self.num_sampled_clients:
            raise ValueError(
                f"The strategy asks {self._asked} nodes, but num_sampled_clients is "
                f"{self.num_sampled_clients}. With an accountant, the two must be equal."
            )
        # Unless all take part, a node that joins takes another's place, and moves the sum twice.
        reach = 1 if self._asked >= max(connected, config.population_size) else 2
        multiplier = self.noise_multiplier / reach
        event = GaussianPrivacyEvent(multiplier, self._asked, config.population_size)
        if config.max_epsilon is not None and accountant.would_exceed(event):
            raise PrivacyBudgetExhausted(
                f"Another round would pass max_epsilon, which is {config.max_epsilon:g}. "
                f"Epsilon is now {accountant.get_privacy_spent().epsilon:.4g}."
            )
        return event


class DifferentialPrivacyServerSideFixedClipping(DifferentialPrivacyFixedClippingBase):
    """Clips each update at the server, and adds noise to their sum before the strategy's step."""


class DifferentialPrivacyClientSideFixedClipping(DifferentialPrivacyFixedClippingBase):
    """The same, but it also sends the norm to the nodes, whose `fixedclipping_mod` clips first."""

    _nodes_clip = True
