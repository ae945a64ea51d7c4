"""How a frozen array reaches a worker once, and the cache in which it then stays.

The sender `split`s the frozen arrays off a stage's values, and names them by hash in a `Claim`.
It sends an array only where the claim finds none.
"""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from fedcontract.fingerprints.arrays import content_hash, is_shared, seal
from fedcontract.ir import forks
from fedcontract.types.parts import Array

Kept = TypeVar("Kept")

_MOST_CLAIMS = 4


class Claim(NamedTuple):
    """The hashes of the frozen arrays among the values of a stage or block, by position."""

    claimant: str
    hashes: Mapping[int, str]

    def joined(self, others: Sequence[Any], found: Mapping[str, Any]) -> list[Any]:
        """The values again, with what was `found` for each hash in its place."""
        hashes = self.hashes
        return [found[hashes[at]] if at in hashes else x for at, x in enumerate(others)]


class Split(NamedTuple):
    """Values as a claim, the `others` with None for each frozen array, and those arrays by hash."""

    claim: Claim
    others: Sequence[Any]
    arrays: Mapping[str, Array]


class FrozenCache(Generic[Kept]):
    """Keeps something for each hash in the latest claim of each of the last few claimants.

    So a stage whose weights change gives up the old ones, while training and evaluation take turns
    without loss.
    """

    def __init__(self) -> None:
        self._claims: dict[str, dict[str, Kept]] = {}
        self._lock = forks.Lock()

    def renew(self, claim: Claim) -> dict[str, Kept]:
        """What is kept already for the claim's hashes. The caller adds the rest to this mapping."""
        with self._lock:
            earlier = self._claims.values()
            found = {x: kept[x] for x in claim.hashes.values() for kept in earlier if x in kept}
            self._claims.pop(claim.claimant, None)
            if claim.hashes:
                self._claims[claim.claimant] = found
            if len(self._claims) > _MOST_CLAIMS:
                del self._claims[next(iter(self._claims))]
        return found

    def clear(self) -> None:
        """Let go of everything."""
        with self._lock:
            self._claims.clear()


_claimants = weakref.WeakKeyDictionary[Any, str]()
_in_worker = FrozenCache[Array]()


def split(code: object, values: Sequence[Any]) -> Split:
    """The values that a stage or block is given, with the frozen arrays taken out."""
    hashes = {at: content_hash(x) for at, x in enumerate(values) if is_shared(x)}
    return Split(
        Claim(_claimants.setdefault(code, secrets.token_hex()), hashes),
        [None if at in hashes else x for at, x in enumerate(values)],
        {name: values[at] for at, name in hashes.items()},
    )


def keep(claim: Claim, sent: Mapping[str, Array]) -> Mapping[str, Array]:
    """In a worker: keep the arrays that were sent, and return all of the claim's that are here."""
    found = _in_worker.renew(claim)
    found.update({name: seal(array) for name, array in sent.items() if name not in found})
    return found
