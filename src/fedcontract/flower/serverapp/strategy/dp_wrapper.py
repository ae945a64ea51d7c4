"""What the four wrappers for central differential privacy share.

The wrapper makes the noisy mean itself. The strategy inside then finds that mean in every reply, in
place of the node's arrays, so neither its step nor its state can hold an update without noise.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.aggregation.models import Model, model_in, record_of
from fedcontract.flower.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from fedcontract.flower.common.logger import logger
from fedcontract.flower.grid import Grid
from fedcontract.flower.overriding import is_built_in
from fedcontract.flower.privacy.arguments import non_negative, positive
from fedcontract.flower.privacy.clipping import KEY_CLIPPING_NORM, ClippedSum
from fedcontract.flower.serverapp.exception import AggregationError
from fedcontract.flower.serverapp.strategy.exchange import note_no_replies
from fedcontract.flower.serverapp.strategy.fedavg import FedAvg
from fedcontract.flower.serverapp.strategy.replies import Malformed, arrays_in
from fedcontract.flower.serverapp.strategy.strategy import Strategy


class PrivacyWrapper(Strategy):
    """Moves the model by `(sum of clipped updates + noise) / num_sampled_clients`.

    Every node has the same weight. One that fails or is refused adds nothing, and the round goes
    on. The server clips each update, even if a mod should have done so.
    """

    _nodes_clip = False

    def __init__(
        self,
        strategy: Strategy,
        noise_multiplier: float,
        clipping_norm: float,
        num_sampled_clients: int,
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise ValueError(f"Expected a strategy of the Message API but got {strategy!r:.100}.")
        self.strategy, self.current_arrays = strategy, ArrayRecord()
        self.noise_multiplier = non_negative("noise_multiplier", noise_multiplier)
        self.clipping_norm = positive("The clipping norm", clipping_norm)
        positive("num_sampled_clients", num_sampled_clients)
        self.num_sampled_clients, self._asked = num_sampled_clients, 0
        name = type(strategy).__name__
        if noise_multiplier and isinstance(strategy, FedAvg) and strategy._keeps_models:
            raise ValueError(
                f"{name} takes no mean, so one node can move its result by more than the noise "
                "hides. Wrap FedAvg, FedProx, FedAvgM, FedAdam, FedYogi or FedAdagrad."
            )
        if noise_multiplier and not self._wraps_a_mean():
            logger.warning("%s will find the noisy mean in place of each node's arrays.", name)

    def summary(self) -> None:
        logger.info(
            "Privacy: noise_multiplier=%g, clipping_norm=%g, num_sampled_clients=%g. "
            "The nodes' metrics get no noise.",
            self.noise_multiplier,
            self.clipping_norm,
            self.num_sampled_clients,
        )
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.current_arrays = arrays.copy()
        self._new_sum()  # A model that cannot be clipped is refused before any node trains.
        if self._nodes_clip:
            config[KEY_CLIPPING_NORM] = float(self.clipping_norm)
        messages = list(self.strategy.configure_train(server_round, arrays, config, grid))
        self._asked = len(messages)
        if self.noise_multiplier and len({x.metadata.dst_node_id for x in messages}) < self._asked:
            raise ValueError("A node is asked to train twice, but the noise hides one update.")
        if self._asked not in (0, self.num_sampled_clients):
            logger.warning(
                "Round %d asks %d nodes, but num_sampled_clients is %g. The sum of their updates "
                "is divided by the greater.",
                server_round,
                self._asked,
                self.num_sampled_clients,
            )
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        # Without noise nothing is hidden, so two of Flower's rules can stand: a strategy with a
        # rule of its own gets each node's clipped model, and an error skips the round.
        total = self._new_sum() if self.noise_multiplier or self._wraps_a_mean() else None
        errors: list[Message] = []
        usable, bits = self._clip(server_round, _with_content(replies, errors), total)
        if not usable:
            note_no_replies()
            return None, None
        if errors and not self.noise_multiplier:
            self._lose_round(server_round, f"{len(errors)} of its nodes failed")
            return None, None
        # Whether a node replies is as private as its update, so it must not change the divisor.
        # A greater divisor must not lessen the noise.
        divisor = max(self.num_sampled_clients, self._asked or len(usable))
        noise_scale = divisor / self.num_sampled_clients
        if total is not None:
            stddev = noise_scale * self.noise_multiplier * self.clipping_norm
            mean, total = total.applied(stddev=stddev, divisor=divisor), None
            usable = [_holding(reply, mean) for reply in usable]
        self._adapt(usable, bits, divisor, noise_scale)
        return self.strategy.aggregate_train(server_round, usable)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def state_dict(self) -> dict[str, Any]:
        return {"strategy": self.strategy.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.strategy.load_state_dict(state["strategy"])

    def _says_clipped(self, reply: Message) -> bool:
        """Whether the node says that it has clipped its update. It may raise `UpdateRefused`."""
        return False

    def _adapt(
        self, replies: list[Message], bits: list[bool], divisor: float, noise_scale: float
    ) -> None:
        """Take note of which updates were clipped, before the inner strategy sees the replies."""

    def _takes_a_stream(self) -> bool:
        return is_built_in(self, "aggregate_train")

    def _wraps_a_mean(self) -> bool:
        inner = self.strategy
        is_mean = isinstance(inner, FedAvg) and inner._takes_a_stream()
        return is_mean and is_built_in(inner, "_check_and_log_replies")

    def _new_sum(self) -> ClippedSum:
        if not self.current_arrays:
            raise AggregationError(
                "There is no model to measure the updates from. "
                "Give configure_train, or start, the model's real arrays."
            )
        try:
            return ClippedSum(model_in(self.current_arrays), self.clipping_norm)
        except UpdateRefused as error:
            raise AggregationError(f"The server's model cannot be made private. {error}") from None

    def _clip(
        self, server_round: int, replies: Iterable[Message], total: ClippedSum | None
    ) -> tuple[list[Message], list[bool]]:
        """The usable replies, and whether each update was clipped. None is judged by the others.

        An update goes into `total` if there is one, and otherwise stays in its reply.
        """
        weighed: Iterable[tuple[Message, float]] = ((reply, 1) for reply in replies)
        if isinstance(self.strategy, FedAvg):
            weighed = self.strategy._with_weights(server_round, replies, is_train=True)
        usable, bits, app_fault = [], [], ""
        for reply, weight in weighed:
            into = total or self._new_sum()
            try:
                if weight or total is None:  # A mean leaves out a node that has no examples.
                    says_clipped = self._says_clipped(reply)
                    bits.append(into.add(model_in(arrays_in(reply.content))) or says_clipped)
            except UpdateRefused as error:
                self._refuse(server_round, reply, str(error))
                app_fault = str(error) if isinstance(error, Malformed) else app_fault
            else:
                usable.append(_holding(reply, {} if total else into.applied()))
        if app_fault and not usable:
            raise AggregationError(f"No reply of round {server_round} is usable. {app_fault}")
        return usable, bits


def _with_content(replies: Iterable[Message], errors: list[Message]) -> Iterator[Message]:
    """The replies that have content. The others are put in `errors`."""
    for reply in replies:
        if reply._peek_error():
            errors.append(reply)
        else:
            yield reply


def _holding(reply: Message, model: Model) -> Message:
    """A copy of a reply, with this model in place of its own."""
    new = copy.copy(reply)
    new.content = reply.content.copy()
    for name in reply.content.array_records:
        new.content[name] = record_of(model)
    return new
