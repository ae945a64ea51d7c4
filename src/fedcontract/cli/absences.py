"""What the commands print about rounds, and about the sites that are missing from them."""

from __future__ import annotations

import collections
import re

from fedcontract.deploy.failures import reason_for
from fedcontract.escaping import printable
from fedcontract.executors.remote import listed
from fedcontract.simulation.history import Failure, History, Round

# The metrics in which a process says whom it has left out. A secure one has a `_count` instead.
_LEFT_OUT = {
    "eval/non_finite": "evaluation not finite",
    "outlier": "outlier",
    "non_finite": "update not finite",
}


def line_for(record: Round) -> str:
    """A round's main metrics, and the sites that it lacks."""
    shown = ("loss", "accuracy", "epsilon", "clients", "failed")
    metrics = ", ".join(
        f"{name} {value:.4g}"
        for name, value in record.metrics.items()
        if name.endswith(shown) and isinstance(value, int | float)
    )
    missing = missing_from(record)
    return printable(f"Round {record.number}: {metrics}{missing and f'. Missing: {missing}'}")


def missing_from(record: Round) -> str:
    """The sites that a round lacks, as part of a sentence."""
    counted = [f"{count} unnamed ({why})" for why, count in _unnamed(record).items()]
    return ", ".join(filter(None, [listed(_named(record)), *counted]))


def summary_of(history: History) -> str:
    """One line for each site that missed rounds, with the number of rounds for each reason."""
    missed: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for record in history:
        for client, why in _named(record).items():
            missed[repr(client)][why] += 1
        if unnamed := _unnamed(record):
            missed["At least one unnamed site"][" or ".join(unnamed)] += 1
    lines = [
        f"{who} is missing from {counts.total()} of {len(history)} rounds: "
        + ", ".join(f"{why} ({count})" for why, count in counts.items())
        for who, counts in sorted(missed.items())
    ]
    return "\n".join(lines) or "No round records a missing site."


def _named(record: Round) -> dict[str, str]:
    """Why each site could not be drawn, or was drawn and did not count."""
    left_out = {
        client: why
        for name, why in _LEFT_OUT.items()
        for client in record.metrics.get(f"{name}_clients", ())
    }
    return left_out | {x.client_id: _reason(x) for x in record.failures} | record.absent


def _reason(failure: Failure) -> str:
    # A checkpoint stores a refusal's rule only as part of the `PolicyError`'s message.
    refusal = re.match(r"Refused by the rule (\w+)", failure.message)
    return reason_for(failure.error_type, refusal and refusal[1])


def _unnamed(record: Round) -> dict[str, int]:
    """How many sites a secure round has left out, for each reason."""
    counts = {why: record.metrics.get(f"{name}_count") for name, why in _LEFT_OUT.items()}
    return {why: count for why, count in counts.items() if count}
