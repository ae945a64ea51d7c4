"""Finding the stored states that a client may delete. Only the server that made them can tell."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable
from typing import Any

from fedcontract.executors.remote import Remote

# A client keeps this many of a study's newest states, so that it can go back a few rounds.
_KEPT = 8
# The most obsolete tokens that are remembered for a client that stays away.
_MOST_OBSOLETE = 1000

# The tokens of one line of states, oldest first, each with a weak reference to its handle.
_Line = list[tuple[str, weakref.ref[Remote]]]


class Lineages:
    """The states that one server has had its clients store, and from which each was computed.

    A state is obsolete if its call failed, or if later rounds have gone on from it and nobody holds
    its handle. One that a checkpoint brought from another process never is: a study there may
    still need it.
    """

    def __init__(self) -> None:
        self._lines: dict[int, _Line] = {}  # By the id of the newest state's handle.
        self._begun: dict[str, _Line] = {}
        self._made: weakref.WeakValueDictionary[str, Remote] = weakref.WeakValueDictionary()
        self._obsolete: dict[str, collections.deque[str]] = collections.defaultdict(
            lambda: collections.deque(maxlen=_MOST_OBSOLETE)
        )

    def begin(self, client: str, token: str, given: Iterable[Any]) -> list[str]:
        """Record that a call starts from the `given` state. It returns the obsolete tokens."""
        line = next((self._lines[id(x)] for x in given if id(x) in self._lines), [])
        unheld = {old for old, handle in line[: 1 - _KEPT] if handle() is None}
        self._begun[client] = [entry for entry in line if entry[0] not in unheld]
        obsolete = self._obsolete[client]
        told = [*obsolete, *unheld]
        obsolete.append(token)  # Until the call succeeds.
        return told

    def handle(self, client: str, token: str) -> Remote:
        """The handle of the state that a client has stored in the call that began last."""
        if (known := self._made.get(client)) is not None and known.token == token:
            return known
        self._made[client] = handle = Remote(token)
        self._lines[id(handle)] = [*self._begun.pop(client), (token, weakref.ref(handle))]
        weakref.finalize(handle, self._lines.pop, id(handle))
        del self._obsolete[client]
        return handle
