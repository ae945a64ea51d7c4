"""A run's config as nested dicts, and as one dict whose keys have dots."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fedcontract.flower.app import UserConfig, UserConfigValue

__all__ = ["flatten_dict", "unflatten_dict"]


def flatten_dict(raw_dict: Mapping[str, Any] | None, parent_key: str = "") -> UserConfig:
    """Join the keys of nested dicts with dots. Each value must be a bool, a number or a str.

    >>> flatten_dict({"model": {"layers": 2}, "rounds": 3})
    {'model.layers': 2, 'rounds': 3}
    """
    flat: UserConfig = {}
    for name, value in (raw_dict or {}).items():
        key = f"{parent_key}.{name}" if parent_key else name
        if not isinstance(value, Mapping | UserConfigValue):
            raise ValueError(
                f"Expected a bool, an int, a float or a str as {key!r} but got "
                f"{type(value).__name__}."
            )
        entries = flatten_dict(value, key) if isinstance(value, Mapping) else {key: value}
        if twice := flat.keys() & entries.keys():
            raise ValueError(f"The key {min(twice)!r} is given twice.")
        flat |= entries
    return flat


def unflatten_dict(flat_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Nest a dict at the dots of its keys.

    >>> unflatten_dict({"model.layers": 2, "rounds": 3})
    {'model': {'layers': 2}, 'rounds': 3}
    """
    nested: dict[str, Any] = {}
    for key, value in flat_dict.items():
        *path, name = key.split(".")
        table = nested
        for depth, part in enumerate(path, start=1):
            if (outer := ".".join(path[:depth])) in flat_dict:
                raise ValueError(f"{outer!r} has a value, so it cannot also hold {key!r}.")
            table = table.setdefault(part, {})
        table[name] = value
    return nested
