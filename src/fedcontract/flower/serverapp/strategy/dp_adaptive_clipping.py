"""Central differential privacy with a norm that adapts (Andrew et al., arXiv 1905.03871)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedcontract.aggregators.privacy import multiplier_for_values
from fedcontract.aggregators.quantiles import updated_estimate
from fedcontract.flower.app import Message, MetricRecord
from fedcontract.flower.privacy.arguments import checked, non_negative, positive
from fedcontract.flower.privacy.clipping import KEY_NORM_BIT
from fedcontract.flower.serverapp.strategy.dp_wrapper import PrivacyWrapper
from fedcontract.flower.serverapp.strategy.replies import Malformed, metrics_in
from fedcontract.flower.serverapp.strategy.strategy import Strategy
from fedcontract.ir.noise import with_noise


class DifferentialPrivacyAdaptiveBase(PrivacyWrapper):
    """Moves `clipping_norm` towards the `target_clipped_quantile` of the updates' norms.

    At 0.9, nine updates in ten come to lie within the norm. Their count gets noise of
    `clipped_count_stddev`, by default a twentieth of `num_sampled_clients`. The argument
    `noise_multiplier` covers both the count and the updates, so the attribute, which is the
    updates' own multiplier, is a little more.
    """

    def __init__(
        self,
        strategy: Strategy,
        noise_multiplier: float,
        num_sampled_clients: int,
        initial_clipping_norm: float = 0.1,
        target_clipped_quantile: float = 0.5,
        clip_norm_lr: float = 0.2,
        clipped_count_stddev: float | None = None,
    ) -> None:
        super().__init__(strategy, noise_multiplier, initial_clipping_norm, num_sampled_clients)
        self.target_clipped_quantile = checked(
            "target_clipped_quantile", target_clipped_quantile, "from 0 to 1", lambda x: 0 <= x <= 1
        )
        self.clip_norm_lr = positive("clip_norm_lr", clip_norm_lr)
        if clipped_count_stddev is None:
            clipped_count_stddev = num_sampled_clients / 20 if noise_multiplier else 0.0
        self.clipped_count_stddev = non_negative("clipped_count_stddev", clipped_count_stddev)
        self.noise_multiplier = multiplier_for_values(
            self.noise_multiplier, self.clipped_count_stddev, "num_sampled_clients"
        )

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"clipping_norm": self.clipping_norm}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.clipping_norm = state["clipping_norm"]

    def _adapt(
        self, replies: list[Message], bits: list[bool], divisor: float, noise_scale: float
    ) -> None:
        # A vote is plus or minus a half, which halves what one node can add to their sum.
        votes = np.array(sum(bits) - len(bits) / 2)
        if self.clipped_count_stddev:
            votes = with_noise(votes, noise_scale * self.clipped_count_stddev)
        clipped = float(np.clip(0.5 + votes / divisor, 0, 1))
        norm, target = np.float64(self.clipping_norm), self.target_clipped_quantile
        self.clipping_norm = float(
            updated_estimate(norm, np.float64(1 - clipped), target, self.clip_norm_lr)
        )
        for reply in replies:  # The mean of the exact bits would undo the count's noise.
            for name, metrics in reply.content.metric_records.items():
                if KEY_NORM_BIT in metrics:
                    reply.content[name] = MetricRecord({**metrics, KEY_NORM_BIT: clipped})


class DifferentialPrivacyServerSideAdaptiveClipping(DifferentialPrivacyAdaptiveBase):
    """Clips each update at the server, and adds noise to their sum before the strategy's step."""


class DifferentialPrivacyClientSideAdaptiveClipping(DifferentialPrivacyAdaptiveBase):
    """The same, but it sends the norm to the nodes, whose `adaptiveclipping_mod` clips first."""

    _nodes_clip = True

    def _says_clipped(self, reply: Message) -> bool:
        if (bit := metrics_in(reply.content).get(KEY_NORM_BIT)) not in (0, 1):
            raise Malformed(
                f"Its metric {KEY_NORM_BIT!r} must be 0 or 1, but is {bit!r:.50}. "
                "Give the node's @app.train() the mod adaptiveclipping_mod."
            )
        return bool(bit)
