"""The privacy that a run has spent, across restores and from one run to the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedcontract.aggregators.mechanism import GaussianMechanism
from fedcontract.learning.accounting import PrivacyAccountant
from fedcontract.learning.templates import LearningProcess
from fedcontract.simulation.checkpoints import Checkpoints
from fedcontract.simulation.history import History
from fedcontract.simulation.settings import digest
from fedcontract.types import containers
from fedcontract.types.source import explain

Ledger = Sequence[Mapping[str, Any]]

# A state is plain arrays, which users copy and take apart, so it is recognised by its content.
_spent_on: dict[tuple[str, bool], Ledger] = {}


class Spending:
    """Accounts each round before it runs.

    A round that is lost to a kill has drawn its noise, and may have been seen. So it is written
    down first, and counts again when it is run again. With a fixed key it is the very same round.
    """

    def __init__(
        self, mechanism: GaussianMechanism, delta: float, saved: Ledger, journal: Checkpoints | None
    ) -> None:
        noted = journal.noted_privacy() if journal else None
        self.accountant = PrivacyAccountant(_longer(saved, noted or []))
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


def remember(history: History, *, has_fixed_noise: bool) -> None:
    """Note what a run's last state and weights have cost, for a run that starts from them."""
    for value in history.state, history.weights:
        key = _fingerprint(value), has_fixed_noise
        _spent_on[key] = _longer(
            PrivacyAccountant(history.privacy_spent).ledger, _spent_on.get(key, [])
        )


def spent_on(process: LearningProcess, state: Any, *, has_fixed_noise: bool) -> Ledger:
    """What a given first state has cost. One whose past is unknown is refused."""
    fresh, weights = process.initialize(), process.get_model_weights(state)
    fingerprints = [_fingerprint(state)]
    if fingerprints == [_fingerprint(fresh)]:
        return []
    if fingerprints == [_fingerprint(process.set_model_weights(fresh, weights))]:
        fingerprints.append(_fingerprint(weights))
    # Rounds with a fixed key have no privacy that a run with secret noise could build on.
    for key in ((x, is_fixed) for x in fingerprints for is_fixed in (has_fixed_noise, False)):
        if key in _spent_on:
            return _spent_on[key]
    raise ValueError(
        explain(
            "This run is private, but the privacy that its initial_state has cost is unknown, so "
            "epsilon cannot start from zero.",
            "Pass privacy_spent=history.privacy_spent of the run that made it, or privacy_spent=[] "
            "if it has never seen these clients' data.",
        )
    )


def _longer(one: Ledger, other: Ledger) -> Ledger:
    return max(one, other, key=lambda ledger: sum(entry["rounds"] for entry in ledger))


def _fingerprint(value: Any) -> str:
    arrays = map(np.asarray, containers.flatten(value))
    return digest(repr(x.tolist()) if x.dtype == object else x.tobytes() for x in arrays)
