"""What a proof means for the people in a client's records, in words that need no mathematics."""

from __future__ import annotations

import math
from collections.abc import Iterator

from fedcontract.audit.epsilon import epsilon_of
from fedcontract.audit.proof import Proof
from fedcontract.ir.accountant import checked_delta, checked_rounds

# Past this epsilon, the odds that it allows are too long to mean anything.
WEAKEST = 10


def epsilon_proved(proof: Proof, delta: float, rounds: int) -> float:
    """The epsilon of that many calls, or infinity if there is a leak."""
    delta, rounds = checked_delta(delta), checked_rounds(rounds)
    if proof.leak:
        return math.inf
    return epsilon_of({event: count * rounds for event, count in proof.noisy_sums.items()}, delta)


def verdict(proof: Proof, delta: float, rounds: int) -> tuple[str, list[str]]:
    """The result in a few words, and the sentences that explain it."""
    delta, rounds = checked_delta(delta), checked_rounds(rounds)
    if proof.leak:
        sums = ["Nothing leaves but record sums, and what is computed from them."]
        return "not proved", proof.leak.sentences + ([] if proof.beyond_record_sums else sums)
    if not proof.noisy_sums:
        return "proved", ["Nothing that leaves a client depends on its records, so epsilon is 0."]
    return "proved", [
        "The records are used only in sums to which the client itself adds noise.",
        *_bound(proof, delta, rounds),
        *(f"One record is one element of {x.name}: {_quoted(x.record)}." for x in proof.records),
        "A person with several records, here or at other sites, is protected less.",
        "A site with a budget need not trust the server. Its time to answer is not covered.",
    ]


def _bound(proof: Proof, delta: float, rounds: int) -> Iterator[str]:
    try:
        epsilon = epsilon_proved(proof, delta, rounds)
    except ImportError as error:
        yield f"Epsilon is not worked out. {error}"
        return
    calls = "one call. Each further call adds to it" if rounds == 1 else f"{rounds:,} calls"
    yield f"Epsilon is {_rounded_up(epsilon)}, with a delta of {delta:g}, for {calls}."
    if epsilon > WEAKEST:
        yield "That is too large to promise a person anything useful."
    else:
        odds = _rounded_up(math.exp(epsilon))
        yield f"So adding or removing one record makes no outcome more than {odds} times as likely."
        yield f"Delta is a margin on that: an extra chance of {100 * delta:g} per cent."


def _rounded_up(number: float) -> str:
    """To two decimals, and never down, since it is a bound."""
    return f"{math.ceil(100 * number) / 100:,.2f}" if number < 1e6 else "above a million"


def _quoted(record: str) -> str:
    """A type's field names come from the file, and must not pass for the report's own words."""
    return record if record.split() == [record] else repr(" ".join(record.split()))
