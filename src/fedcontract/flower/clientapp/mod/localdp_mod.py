"""A mod that clips a node's update and adds noise to it, so that the server need not be trusted."""

from __future__ import annotations

import math

from fedcontract.flower.app import Context, Message
from fedcontract.flower.clientapp.mod.centraldp_mods import clipped_reply, refusal
from fedcontract.flower.clientapp.typing import ClientAppCallable
from fedcontract.flower.common.logger import logger
from fedcontract.flower.privacy.arguments import checked, non_negative, positive


class LocalDpMod:
    """Clips an update to `clipping_norm`, and adds the noise for (`epsilon`, `delta`) each round.

    `sensitivity` is how far the data to be hidden can move the clipped update. All of a node's data
    can move it by twice the clipping norm.

    The deviation is `sensitivity * sqrt(2 * log(1.25 / delta)) / epsilon`, or more where that is
    too little, which is for an epsilon above 8.4 if delta is 1e-5.
    """

    def __init__(
        self, clipping_norm: float, sensitivity: float, epsilon: float, delta: float
    ) -> None:
        self.clipping_norm = positive("clipping_norm", clipping_norm)
        self.sensitivity = non_negative("sensitivity", sensitivity)
        self.epsilon = positive("epsilon", epsilon)
        self.delta = checked("delta", delta, "above 0 and below 1", lambda x: 0 < x < 1)
        if sensitivity < clipping_norm:
            logger.warning(
                "LocalDpMod's epsilon does not cover a node's whole data, which can move an update "
                "by %g. Its noise is for a sensitivity of %g.",
                2 * clipping_norm,
                sensitivity,
            )

    def __call__(self, msg: Message, ctxt: Context, call_next: ClientAppCallable) -> Message:
        """The reply with its update clipped and given noise."""
        if msg.metadata.message_type == "get_parameters":
            return refusal(
                "LocalDpMod",
                msg,
                "The client's own model would leave without noise. "
                "Give the strategy initial_parameters.",
            )
        stddev = self.sensitivity * _multiplier(self.epsilon, self.delta)
        return clipped_reply(
            "LocalDpMod", msg, ctxt, call_next, bound=self.clipping_norm, stddev=stddev
        )


def _multiplier(epsilon: float, delta: float) -> float:
    """The classic formula, which is proved for an epsilon up to 1, or else the least that holds."""
    low = high = math.sqrt(2 * math.log(1.25 / delta)) / epsilon
    while _delta(high, epsilon) > delta:
        low, high = high, 2 * high
    while high - low > 1e-12 * high:
        middle = (low + high) / 2
        low, high = (middle, high) if _delta(middle, epsilon) > delta else (low, middle)
    return high


def _delta(multiplier: float, epsilon: float) -> float:
    """The exact delta of Gaussian noise (Balle and Wang, arXiv 1805.06530, Theorem 8)."""
    a, b = 1 / (2 * multiplier), epsilon * multiplier
    above, far_above = (math.erfc(x / math.sqrt(2)) / 2 for x in (b - a, b + a))
    return above - (math.exp(epsilon + math.log(far_above)) if far_above else 0)
