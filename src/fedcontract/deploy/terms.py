"""How many clients a call may go on without."""

from __future__ import annotations

import math

import attrs

_QUORUM_OF_A_ROUND = 0.5


@attrs.frozen(kw_only=True)
class Terms:
    """`quorum` is the share of a cohort that must be left. With None, the call needs them all.

    `min_clients` is how many connected clients, not counting those that refuse, a round needs.
    """

    quorum: float | None
    min_clients: int | None
    is_round: bool = False
    is_private: bool = False

    def of_a_round(self, *, is_private: bool = False, needs_quorum: bool = True) -> Terms:
        """The terms for a round of `train`, which records who is missing and so may go on."""
        if not needs_quorum:
            return Terms(quorum=0, min_clients=None, is_round=True, is_private=is_private)
        quorum = self.quorum or _QUORUM_OF_A_ROUND
        return attrs.evolve(self, quorum=quorum, is_round=True, is_private=is_private)

    def needed(self, invited: int) -> int:
        """How many of so many clients must be left."""
        return max(1, math.ceil(round((1 if self.quorum is None else self.quorum) * invited, 9)))

    def shortfall(self, left: int, invited: int) -> str | None:
        """Why a call with so many clients left has no result, if it has none."""
        if left >= (needed := self.needed(invited)):
            return None
        if not invited:
            return "No client is connected. Wait for them with server.wait_for."
        if self.quorum is not None:
            return f"Only {left} of {invited} clients are left, and the quorum is {needed}."
        return (
            f"The result would cover only {left} of {invited} clients. To go on without the "
            "others, name the clients with server.clients.of, or give the Server a quorum."
        )
