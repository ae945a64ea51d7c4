"""Comparing and joining the accountant's ledgers, which say what privacy runs have spent."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from fedcontract.learning.accounting import PrivacyAccountant

Ledger = Sequence[Mapping[str, Any]]


def without_noise(rounds: int) -> list[dict[str, Any]]:
    """A ledger of rounds that had no noise, whose epsilon is infinite."""
    return [{"noise_multiplier": 0.0, "sampling_rate": None, "rounds": rounds}] if rounds else []


def without_credit(ledger: Ledger) -> Ledger:
    """The same ledger with no amplification by sampling, for cohorts that were not secret."""
    return [{**x, "sampling_rate": 1.0} if x["sampling_rate"] else x for x in ledger]


def covers(ledger: Ledger, earlier: Ledger) -> bool:
    """Whether a ledger has at least as many rounds of each kind as an earlier one."""
    return _by_kind(ledger) >= _by_kind(earlier)


def including(ledger: Ledger, earlier: Ledger) -> Ledger:
    """Add the rounds of an earlier ledger, unless this ledger already covers them."""
    return ledger if covers(ledger, earlier) else [*earlier, *ledger]


def _by_kind(ledger: Ledger) -> collections.Counter[str]:
    entries = PrivacyAccountant(ledger).ledger
    return collections.Counter({repr(x | {"rounds": 0}): x["rounds"] for x in entries})
