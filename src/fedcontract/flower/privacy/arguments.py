"""Checks of the numbers on which a guarantee depends. As in Flower, each fault is a ValueError."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from fedcontract.types.dtypes import is_real_number


def checked(name: str, value: Any, wanted: str, holds: Callable[[float], bool]) -> float:
    """A finite number for which a condition holds."""
    is_number = is_real_number(value) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and holds(value)):
        raise ValueError(f"{name} must be a finite number, {wanted}, but is {value!r:.50}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    """A finite number above zero."""
    return checked(name, value, "above 0", lambda x: x > 0)


def non_negative(name: str, value: Any) -> float:
    """A finite number that is not below zero."""
    return checked(name, value, "0 or more", lambda x: x >= 0)
