"""The rule that keeps a call's arguments from singling out one site's input."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from fedcontract.audit.policy import PolicyError
from fedcontract.deploy import payloads
from fedcontract.executors.remote import Remote
from fedcontract.types.algebra import Type
from fedcontract.types.parts import PerClient, part_types


def check_alike(declared: Type, parts: Sequence[Any]) -> None:
    """Refuse an argument that reads sites' own values, unless it treats all its sites alike.

    With the weights 1 and 0, or with a 0 in the place of one site's data, an aggregate of two sites
    is the other's input. Only a state may be sent to some sites, as it is to those that are new.
    """
    pairs = zip(parts, part_types(declared), strict=True)
    columns = [(part.fetch(), own) for part, own in pairs if isinstance(part, PerClient)]
    by_site = zip(*(members for members, _ in columns), strict=True)
    is_read = [any(isinstance(x, Remote) for x in own) for own in by_site]
    if any(is_read) and not (all(is_read) and all(_is_alike(*column) for column in columns)):
        reason = (
            "It reads the sites' own values and gives the sites different arguments, which could "
            "single one site out. Give each the same, and choose the sites with clients.of."
        )
        raise PolicyError("allow_as_is", "the call", reason)


def _is_alike(members: Sequence[Any], declared: Type) -> bool:
    if any(is_data := [isinstance(x, Remote) and x.token is None for x in members]):
        return all(is_data)
    sent = (x for x in members if not isinstance(x, Remote))
    encoded = (bytes(payloads.encode([x], [declared], sys.maxsize)) for x in sent)
    first = next(encoded, None)
    return all(x == first for x in encoded)
