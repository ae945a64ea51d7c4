"""Checking that all sites of a study use the same columns and classes, in the same order.

A model's input has no names, so its type cannot show that two sites fill it differently.
"""

from __future__ import annotations

import hashlib
import json
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fedcontract.data.spellings import name_key
from fedcontract.escaping import printable

_LISTS = ("x", "y", "classes")
# gRPC limits the metadata of a call, and the text of a refusal, to 8 KiB.
_LONGEST_TEXT = 1500


class Order(NamedTuple):
    """One list of names. The digest is compared, and the text is only shown."""

    digest: str
    text: str


Orders = Mapping[str, Order]


class OutOfOrder(Exception):
    """A client gives a model other columns or classes than the study's, or in another order."""


class Disputed(OutOfOrder):
    """A client's lists differ from those of one other client, and either may be the wrong one."""

    @classmethod
    def for_operator(cls, own: Orders, rival: str, theirs: Orders) -> Disputed:
        """The error for the server's log, which names both clients' lists."""
        return cls(
            f"It has {_shown(own)}. But {rival!r} has {_shown(theirs)}. "
            "Stop the site that is wrong, and start it again with the right lists."
        )

    @classmethod
    def for_client(cls, theirs: Orders) -> Disputed:
        """The error for the client that came second. It does not name the first client."""
        return cls(
            "The server holds this client back, since its lists differ from those of the only "
            f"site so far, which has {_shown(theirs)}. If this client is wrong, start it again "
            "with those. If it is right, tell the server's operator and leave it running."
        )


class Agreement:
    """The study's lists. A list is settled once two clients, a round or a checkpoint use it."""

    def __init__(self) -> None:
        self.settled: dict[str, Order] = {}

    def among(self, connected: Iterable[Orders]) -> Orders:
        """The settled lists, with those of the connected clients where none is settled yet."""
        return {name: order for own in connected for name, order in own.items()} | self.settled

    def unsettled(self, orders: Orders) -> Orders:
        """The lists of a client that are not settled yet."""
        return {name: order for name, order in orders.items() if name not in self.settled}

    def rival(self, orders: Orders, others: Mapping[str, Orders]) -> str | None:
        """Another client that disagrees with these lists on one that is not settled, if any."""
        own = self.unsettled(orders)
        return next((other for other, theirs in others.items() if clash(own, theirs)), None)

    def settle(self, orders: Orders, witnesses: Iterable[Orders]) -> None:
        """Settle each of a client's lists that one of the `witnesses` has declared too."""
        own = self.unsettled(orders)
        for theirs in witnesses:
            self.settled |= {name: theirs[name] for name in own if name in theirs}


def declared(*lists: Iterable[str]) -> str:
    """Encode a client's x, y and classes as the metadata that `federation.proto` defines."""
    digests, texts = [], []
    for names in map(list, lists):
        keys = list(map(name_key, names))
        keys = keys if len(set(keys)) == len(keys) else names  # They differ in spelling alone.
        digests.append(f"{_digest(sorted(keys))}:{_digest(keys)}")
        text = urllib.parse.quote(", ".join(names), safe="= ", errors="replace").replace(" ", "+")
        texts.append(text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}...")
    return ",".join(digests + texts)


def orders_in(metadata: str) -> Orders:
    """Decode a client's lists. Empty classes count too: they mean that y is not recoded."""
    fields = [*metadata.split(","), *[""] * 2 * len(_LISTS)]
    return {
        name: Order(digest[:64], printable(urllib.parse.unquote_plus(text[: _LONGEST_TEXT + 3])))
        for name, digest, text in zip(_LISTS, fields, fields[len(_LISTS) :], strict=False)
        if digest and (name == "classes" or not _is_empty(digest))
    }


def clash(own: Orders, agreed: Orders) -> OutOfOrder | None:
    """The error that says what a client must change to match the agreed lists, or None."""
    for name, order in own.items():
        if (wanted := agreed.get(name, order)).digest == order.digest:
            continue
        if order.digest.partition(":")[0] == wanted.digest.partition(":")[0]:
            problem, way_out = f"lists {name} in another order", "List them as the study does."
        elif _is_empty(order.digest):
            problem = "lists no classes, and so has other ones"
            way_out = "Say which number is which, as in --classes 0 1 --alias 0 no --alias 1 yes."
        elif _is_empty(wanted.digest):
            problem = "lists classes, and so has other labels"
            way_out = "The study's are numbers. Give each class its own, as in --alias no 0."
        else:
            problem = f"has other names in {name}"
            way_out = (
                "List the same. If the file calls one otherwise, keep the file's name in its place "
                "and add --alias OWN AGREED, or aliases={OWN: AGREED}."
            )
        theirs = f" The study's {name} is: {wanted.text}." if wanted.text else ""
        return OutOfOrder(f"The client {problem} than the study.{theirs} {way_out}")
    return None


def _shown(orders: Orders) -> str:
    return "; ".join(
        f"{name}: {order.text or ('none' if _is_empty(order.digest) else 'not sent')}"
        for name, order in orders.items()
    )


def _is_empty(digest: str) -> bool:
    return digest.endswith(_digest([]))


def _digest(names: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]
