"""How many clients a call may go on without."""

from __future__ import annotations

import math

import attrs

_QUORUM_OF_A_ROUND = 0.5


@attrs.frozen(kw_only=True)
class Terms:
    """The conditions on which a call goes on after some of its clients have failed.

    `quorum` is the share of the cohort that must be left. With None, the call needs every client.
    `min_clients` is how many connected clients a round needs, not counting those that refuse it.
    `min_cohort` is the fewest clients that a result may cover, by the server's policy.
    A private round `has_fixed_size` if one more client in the population can take another's place.
    """

    quorum: float | None
    min_clients: int | None = None
    min_cohort: int = 1
    is_simulated: bool = False
    is_round: bool = False
    is_private: bool = False
    has_fixed_size: bool = False

    @classmethod
    def chosen(cls, quorum: float | None, min_clients: int | None) -> Terms:
        """The terms that a user has asked for, or a `ValueError`."""
        if quorum is not None and not 0 < quorum <= 1:
            raise ValueError(f"quorum is a share of the cohort, above 0 and up to 1, not {quorum}.")
        if min_clients is not None and min_clients < 1:
            raise ValueError(f"min_clients must be positive, but is {min_clients}.")
        return cls(quorum=quorum, min_clients=min_clients)

    def of_a_round(
        self, *, is_private: bool = False, has_fixed_size: bool = False, may_be_empty: bool = False
    ) -> Terms:
        """The terms of a round of `train`, which records who is missing and so may go on.

        A private round that `may_be_empty` has no quorum. With one, a single client could decide
        whether all the others count.
        """
        terms = attrs.evolve(
            self, is_round=True, is_private=is_private, has_fixed_size=has_fixed_size
        )
        if is_private and may_be_empty:
            return attrs.evolve(terms, quorum=0, min_clients=None)
        return attrs.evolve(terms, quorum=_QUORUM_OF_A_ROUND) if self.quorum is None else terms

    def needed(self, invited: int) -> int:
        """How many of the invited clients must be left."""
        return max(1, math.ceil(round((1 if self.quorum is None else self.quorum) * invited, 9)))

    def shortfall(self, left: int, invited: int) -> str | None:
        """Why a call with `left` clients has no result, or None if they are enough."""
        if left >= (needed := self.needed(invited)):
            return None
        if not invited:
            return "No client is connected. Wait for them with wait_for."
        if self.quorum is not None:
            return (
                f"Only {left} of {invited} clients are left, and the quorum is {needed}. "
                "quorum (--quorum) sets the share that must be left."
            )
        return (
            f"The result would cover only {left} of {invited} clients. To go on without the "
            "others, name the rest with clients.of, or give a quorum to the Server or to connect."
        )


# A simulated round goes on while any client is left.
SIMULATED = Terms(quorum=0, is_simulated=True)
