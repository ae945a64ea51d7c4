"""The privacy that a run has spent, across restores and from one run to the next."""

from __future__ import annotations

import collections
import copy
import functools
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
# Beside each ledger stands whether its noise had a fixed key.
_spent_on: dict[str, tuple[Ledger, bool]] = {}


class Spending:
    """Accounts each round before it runs.

    A round that is lost to a kill has drawn its noise, and may have been seen. So it is written
    down first, and counts again when it is run again. With a fixed key it is the very same round.
    """

    def __init__(
        self,
        mechanism: GaussianMechanism,
        delta: float,
        earlier: Sequence[Ledger],
        journal: Checkpoints | None,
    ) -> None:
        noted = journal.noted_privacy() if journal else None
        self.accountant = PrivacyAccountant(functools.reduce(_including, earlier, noted or []))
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


def remember(history: History, first_weights: Any, *, has_fixed_noise: bool) -> None:
    """Note what a run's last state and weights have cost, for a run that starts from them."""
    if (weights := _fingerprint(history.weights)) != _fingerprint(first_weights):
        for key in _fingerprint(history.state), weights:
            _spent_on[key] = copy.deepcopy(history.privacy_spent), has_fixed_noise


def spent_on(
    process: LearningProcess, given: Any, first: History, *, has_fixed_noise: bool
) -> Ledger:
    """What a run's first state has cost. A `given` one whose past is unknown is refused.

    The weights count also if none is given, since the model may have loaded them.
    """
    state, fresh = _fingerprint(first.state), first.state if given is None else process.initialize()
    known = _spent_on.get(state)
    if not known and state == _fingerprint(process.set_model_weights(fresh, first.weights)):
        known = _spent_on.get(_fingerprint(first.weights))
    if not known and state == _fingerprint(fresh):
        return []
    # Rounds with a fixed key have no privacy that a run with secret noise could build on.
    if known and (has_fixed_noise or not known[1]):
        return known[0]
    raise ValueError(
        explain(
            "This run is private, but the privacy that its first state has cost is unknown, so "
            "epsilon cannot start from zero.",
            "Pass privacy_spent=history.privacy_spent of the run that made it, or privacy_spent=[] "
            "if it has never seen these clients' data.",
        )
    )


def _including(ledger: Ledger, earlier: Ledger) -> Ledger:
    """A ledger with the rounds of an earlier one, which are added unless it has them all."""
    return ledger if _by_kind(ledger) >= _by_kind(earlier) else [*earlier, *ledger]


def _by_kind(ledger: Ledger) -> collections.Counter[str]:
    entries = PrivacyAccountant(ledger).ledger
    return collections.Counter({repr(x | {"rounds": 0}): x["rounds"] for x in entries})


def _fingerprint(value: Any) -> str:
    arrays = map(np.asarray, containers.flatten(value))
    return digest(repr(x.tolist()) if x.dtype == object else x.tobytes() for x in arrays)
