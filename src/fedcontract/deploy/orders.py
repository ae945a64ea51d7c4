"""Noticing sites that list the same columns or classes in different orders.

A model's input has no names, so its type cannot show that. Only digests of the names are sent.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Sequence

from fedcontract.simulation.datasets.spellings import name_key

_LISTS = ("x", "y", "classes")


def digest_of(*lists: Iterable[str]) -> str:
    """For each of x, y and classes, a digest of the sorted names and one of the names in order."""
    keys = [list(map(name_key, names)) for names in lists]
    return ",".join(f"{_digest(sorted(names))}:{_digest(names)}" for names in keys)


def clash(one: str, other: str) -> str | None:
    """The list that two clients give in different orders, if there is one."""
    for name, own, theirs in zip(_LISTS, one.split(","), other.split(","), strict=False):
        if own != theirs and own.partition(":")[0] == theirs.partition(":")[0]:
            return name
    return None


def _digest(names: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]
