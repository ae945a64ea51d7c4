"""The privacy already spent on a private run's first state, if this process made that state.

A state is plain arrays, which users copy, take apart and load into other models. So it is
recognised by its content: as a whole, by its weights in any order, or by any one of them.
"""

from __future__ import annotations

import copy
from typing import Any

import attrs
import numpy as np

from fedcontract.fingerprints.arrays import content_hash, is_sealed
from fedcontract.fingerprints.settings import digest
from fedcontract.learning.accounting import PrivacyAccountant
from fedcontract.learning.templates import LearningProcess
from fedcontract.simulation.history import History
from fedcontract.simulation.ledgers import Ledger, covers, including, without_noise
from fedcontract.types import containers
from fedcontract.types.dtypes import is_float
from fedcontract.types.parts import Array
from fedcontract.types.source import explain

_ELEMENTS_LOOKED_AT = 64


@attrs.frozen(eq=False)
class _Cost:
    """All the rounds that went into a state, and whether the last had a fixed `noise_key`."""

    ledger: Ledger
    has_fixed_noise: bool


_costs: dict[str, _Cost] = {}
_digests_by_hash: dict[str, str] = {}


class Provenance:
    """Tracks the privacy cost of the states of one run, which starts from `first_weights`."""

    def __init__(self, first_weights: Any, *, has_fixed_noise: bool) -> None:
        self._arrays, self._has_fixed_noise = _digests(first_weights), has_fixed_noise

    def remember(self, history: History) -> None:
        """Record the cost of the run's present state, since a user may keep that of any round."""
        arrays = _digests(history.weights)
        if arrays == self._arrays:
            return
        pairs = zip(containers.flatten(history.weights), arrays, self._arrays, strict=True)
        learnt = [now for weight, now, first in pairs if now != first and _is_distinctive(weight)]
        keys = [_key_of_state(history.state), digest(sorted(arrays)), *learnt]
        cost = _Cost(copy.deepcopy(history.privacy_spent), self._has_fixed_noise)
        _costs.update(dict.fromkeys(keys, cost))

    def spent(
        self, process: LearningProcess, first: History, stated: Ledger | None, *, is_given: bool
    ) -> Ledger:
        """The ledger of the privacy already spent on the first state.

        A state that `is_given` but is not recognised needs a `stated` ledger. The weights are
        looked up even if no state is given, since the model may have loaded them.
        """
        state = _key_of_state(first.state)
        whole = _costs.get(state) or _costs.get(digest(sorted(self._arrays)))
        costs = [whole] if whole else [*dict.fromkeys(filter(None, map(_costs.get, self._arrays)))]
        known: Ledger = [entry for cost in costs for entry in cost.ledger]
        # Rounds with a fixed key have no privacy that a run with secret noise could build on.
        is_void = not self._has_fixed_noise and any(cost.has_fixed_noise for cost in costs)
        if is_void:
            known = without_noise(sum(entry["rounds"] for entry in known))
        if stated is not None:
            stated = PrivacyAccountant(stated).ledger
            if not stated:  # The state has never seen these clients, whoever else it has.
                return []
            return known if covers(known, stated) else including(stated, known)
        fresh = process.initialize() if is_given else first.state
        if whole:
            fresh = process.set_model_weights(fresh, first.weights)
        if is_void or not (state in _costs or state == _key_of_state(fresh)):
            raise ValueError(
                explain(
                    "This run is private, but the privacy that its first state has cost is "
                    "unknown, so epsilon cannot start from zero.",
                    "Pass privacy_spent=history.privacy_spent of the run that made it, or "
                    "privacy_spent=[] if it has never seen these clients' data.",
                )
            )
        return known


def _is_distinctive(weight: Any) -> bool:
    """Whether a weight looks noisy. Counters and round numbers occur in other models too."""
    some = np.asarray(weight).flat[:_ELEMENTS_LOOKED_AT]
    return is_float(some.dtype) and not np.array_equal(some, some.round(2), equal_nan=True)


def _key_of_state(state: Any) -> str:
    return digest(["state", *_digests(state)])


def _digests(value: Any) -> list[str]:
    return [_digest(np.asarray(x)) for x in containers.flatten(value)]


def _digest(array: Array) -> str:
    """A digest that ignores the shape, as a content hash does not. A sealed array is read once."""
    known, key = (_digests_by_hash, content_hash(array)) if is_sealed(array) else ({}, "")
    if key not in known:
        known[key] = digest([repr(array.tolist()) if array.dtype == object else array.tobytes()])
    return known[key]
