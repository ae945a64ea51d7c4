"""The privacy that a run has spent, also across restores."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from fedcontract.aggregators.mechanism import GaussianMechanism
from fedcontract.learning.accounting import PrivacyAccountant
from fedcontract.simulation.checkpoints import Checkpoints

Ledger = Sequence[Mapping[str, Any]]


class Spending:
    """Counts the privacy cost of each round before the round runs.

    A round that is lost when the process is killed has drawn its noise, and may have been seen. So
    its cost is written to disk first, and is counted again when the round is run again. With a
    fixed noise key the rerun is identical, so there is no `journal`.
    """

    def __init__(
        self,
        mechanism: GaussianMechanism,
        delta: float,
        earlier: Sequence[Ledger],
        journal: Checkpoints | None,
    ) -> None:
        self.accountant = PrivacyAccountant(functools.reduce(including, earlier))
        self._mechanism, self._delta, self._journal = mechanism, delta, journal

    def epsilon_after(self, **sampling: Any) -> float:
        """What epsilon would be after one more round."""
        return self.accountant.epsilon_after(self._mechanism, self._delta, **sampling)

    def spend(self, **sampling: Any) -> float:
        """Count a round that is about to run, and return the epsilon with it."""
        self.accountant.record(self._mechanism, **sampling)
        if self._journal is not None:
            self._journal.note_privacy(self.accountant.ledger)
        return self.accountant.epsilon(self._delta)


def without_noise(rounds: int) -> list[dict[str, Any]]:
    """A ledger of rounds that had no noise, whose epsilon is infinite."""
    return [{"noise_multiplier": 0.0, "sampling_rate": None, "rounds": rounds}] if rounds else []


def without_credit(ledger: Ledger) -> Ledger:
    """The same ledger with no amplification by sampling, for cohorts that were not secret."""
    return [{**x, "sampling_rate": 1.0} if x["sampling_rate"] else x for x in ledger]


def covers(ledger: Ledger, earlier: Ledger) -> bool:
    """Whether a ledger has at least as many rounds of each kind as an earlier one."""
    return _by_kind(ledger) >= _by_kind(earlier)


def including(ledger: Ledger, earlier: Ledger) -> Ledger:
    """Add the rounds of an earlier ledger, unless this ledger already covers them."""
    return ledger if covers(ledger, earlier) else [*earlier, *ledger]


def _by_kind(ledger: Ledger) -> collections.Counter[str]:
    entries = PrivacyAccountant(ledger).ledger
    return collections.Counter({repr(x | {"rounds": 0}): x["rounds"] for x in entries})
