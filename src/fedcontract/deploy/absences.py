"""Why a client is missing from a round, in a few words."""

from __future__ import annotations

import re

from fedcontract.audit.policy import PolicyError
from fedcontract.simulation.history import Failure

_WORDS = {"Disconnected": "left", "DeadlinePassed": "late"}


def rule_of(error: Exception) -> str | None:
    """The rule of its policy by which a client refused, if that is why it failed."""
    return error.__cause__.rule if isinstance(error.__cause__, PolicyError) else None


def reason_for(failure: Failure) -> str:
    """Of a failure as a history keeps it, so that it also serves for rounds before a restart."""
    if rule := re.match(r"Refused by the rule (\w+)", failure.message):
        return f"refused by the rule {rule[1]}"
    return _WORDS.get(failure.error_type, f"failed with {failure.error_type}")
