"""The privacy that a run has spent, across restores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fedcontract.aggregators.mechanism import GaussianMechanism
from fedcontract.learning.accounting import PrivacyAccountant
from fedcontract.simulation.checkpoints import Checkpoints


class Spending:
    """Accounts each round before it runs.

    A round that is lost to a kill has drawn its noise, and may have been seen. So it is written
    down first, and counts again when it is run again. With a fixed key it is the very same round.
    """

    def __init__(
        self,
        mechanism: GaussianMechanism,
        delta: float,
        saved: Sequence[Mapping[str, Any]],
        journal: Checkpoints | None,
    ) -> None:
        noted = journal.noted_privacy() if journal else None
        ledger = max(saved, noted or [], key=lambda entries: sum(x["rounds"] for x in entries))
        self.accountant = PrivacyAccountant(ledger)
        self._mechanism, self._delta, self._journal = mechanism, delta, journal

    def epsilon_after(self, sampling_rate: float | None) -> float:
        """What epsilon would be after one more round."""
        return self.accountant.epsilon_after(
            self._mechanism, self._delta, sampling_rate=sampling_rate
        )

    def spend(self, sampling_rate: float | None) -> float:
        """Count a round that is about to run, and return the epsilon with it."""
        self.accountant.record(self._mechanism, sampling_rate=sampling_rate)
        if self._journal is not None:
            self._journal.note_privacy(self.accountant.ledger)
        return self.accountant.epsilon(self._delta)
