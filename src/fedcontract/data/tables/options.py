"""The reader options that several steps of reading a table consult."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fedcontract.data.spellings import column_named, find_name, listed


def has_usual_gaps(options: Mapping[str, Any]) -> bool:
    """Whether texts such as NA count as gaps even where `na_values` does not list them."""
    return all(options.get(option, True) for option in ("keep_default_na", "na_filter"))


def chosen_columns(chosen: Any, names: Sequence[str]) -> Collection[str | None]:
    """The columns that an option chooses, by name, by position or with a function."""
    if callable(chosen):
        return set(filter(chosen, names))
    at = dict(enumerate(names))
    return {at.get(key) or find_name(key, names) for key in chosen}


def verbatim_columns(options: Mapping[str, Any], names: Sequence[str]) -> set[str]:
    """The columns whose text is kept exactly as it is."""
    return {column_named(name, names) for name in listed(options.get("verbatim") or ())}
