"""Why a client is missing from a round, in a few words."""

from __future__ import annotations

import collections
import re

from fedcontract.audit.policy import PolicyError
from fedcontract.simulation.history import Failure, History, Round

_WORDS = {"Disconnected": "left", "DeadlinePassed": "late"}


def rule_of(error: Exception) -> str | None:
    """The rule of its policy by which a client refused, if that is why it failed."""
    return error.__cause__.rule if isinstance(error.__cause__, PolicyError) else None


def reason_for(failure: Failure) -> str:
    """Of a failure as a history keeps it, so that it also serves for rounds before a restart."""
    if rule := re.match(r"Refused by the rule (\w+)", failure.message):
        return f"refused by the rule {rule[1]}"
    return _WORDS.get(failure.error_type, f"failed with {failure.error_type}")


def missing_from(record: Round) -> dict[str, str]:
    """Each site that could not be drawn, or was drawn and did not count."""
    return {x.client_id: reason_for(x) for x in record.failures} | record.absent


def summary_of(history: History) -> str:
    """A line for each site that any round lacks, with how many rounds for which reason."""
    missed: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for record in history:
        for client, why in missing_from(record).items():
            missed[client][why] += 1
    lines = [
        f"{client!r} is missing from {counts.total()} of {len(history)} rounds: "
        + ", ".join(f"{why} ({count})" for why, count in counts.items())
        for client, counts in sorted(missed.items())
    ]
    return "\n".join(lines) or "No round records a missing site."
