"""Whether a user's subclass of a strategy has put code of its own in a method."""

from __future__ import annotations


def is_built_in(strategy: object, method: str) -> bool:
    """Whether only this package defines the method, also where its own calls `super()`."""
    owners = (x.__module__ for x in type(strategy).__mro__ if method in vars(x))
    return method not in vars(strategy) and all(x.startswith(f"{__package__}.") for x in owners)
