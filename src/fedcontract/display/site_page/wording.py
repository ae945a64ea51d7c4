"""An audit's findings and a log's terms, in words for a reader who is no programmer."""

from __future__ import annotations

import collections
from typing import NamedTuple

from fedcontract.audit.proof import Proof
from fedcontract.audit.verdict import WEAKEST
from fedcontract.audit.views import Report
from fedcontract.compiler.disclosure.crossings import Crossing, Way, grouped
from fedcontract.display.text import total_size


class Term(NamedTuple):
    """A short label, and what it means. `tone` is "good", "plain" or "warning"."""

    label: str
    meaning: str
    tone: str = "plain"


class Outflow(NamedTuple):
    """The values of a contract that leave in one way, with the same safeguards."""

    way: Term
    safeguards: tuple[str, ...]
    names: list[str]
    size: str


_OPEN = Term(
    "Readable by the server",
    "The server can read this site's figures. It combines them with those of the other sites "
    "that take part, and the analyst gets the result.",
)
WAYS: dict[Way, Term] = {
    "secure_sum": Term(
        "Masked",
        "This site hides its figures with random numbers that cancel out over the sites, so the "
        "server learns only the total of all of them.",
        "good",
    ),
    "sum": _OPEN,
    "min": _OPEN,
    "max": _OPEN,
    "flag": Term("One yes or no", "The server learns one yes or no from this site."),
    "custom": Term(
        "Combined by the analyst's rule",
        "The server can read this site's figures, and combines them by steps that the analyst "
        "wrote. The result may show them unchanged.",
        "warning",
    ),
    "as_is": Term(
        "Sent as it is",
        "The server gets this site's values, and need not combine them with any others.",
        "warning",
    ),
}
_NOISY = Term(
    "Totals with noise",
    "The audit proves that records are used only in totals to which this site adds random noise. "
    "The smaller the epsilon, the less anyone can learn about one record.",
    "good",
)
_NO_RECORDS = Term(
    "No records used", "The audit proves that nothing sent depends on a record.", "good"
)
_TOTALS = Term(
    "Totals only",
    "The audit proves that records are used only in totals. No noise is proved, so a total "
    "over few people, or the difference of two totals, may still reveal something about a person.",
)
_UNPROVED = Term(
    "No proof of privacy",
    "What leaves is worked out from the records by the analyst's own steps, as in ordinary "
    "training of a model. The audit cannot rule out that it reveals single records.",
    "warning",
)
UNKNOWN = Term(
    "Not known",
    "The contract is not in the site's archive, or cannot be read, so it could not be audited.",
    "warning",
)
PROTECTIONS = _NO_RECORDS, _NOISY, _TOTALS, _UNPROVED, UNKNOWN
GROUNDS = {
    "officer": "It ran with a person's approval.",
    "record_sums": "It ran without approval, which the site waives for totals over records.",
    "within_budget": "It ran without approval, which the site waives within its privacy budget.",
    "not_required": "It ran without approval, since the site's settings required none.",
}
RULES = {
    "allow_as_is": "Values would have left without being combined with other sites'.",
    "allow_custom_aggregates": "Values would have been combined by the analyst's own rule.",
    "allow_variable_size": "The amount of data that would have left had no fixed size.",
    "approval": "It did not have this site's approval.",
    "columns": "It would have read a column that this site does not allow.",
    "extra_ops": "It has an operation that is not known to be harmless.",
    "format": "The contract's file could not be read.",
    "hashes": "It is not on this site's list of allowed contracts.",
    "max_epsilon": "It has no proof of privacy, or would have passed the privacy budget.",
    "max_rounds": "This site had run as many rounds as it allows.",
    "max_upload_bytes": "More data would have left than this site allows.",
    "min_cohort": "Too few sites were taking part.",
    "min_records": "It would not have hidden totals over very few records.",
    "only_record_sums": "It would have used records for more than totals.",
    "python_leaves": "It calls a program that this site has not allowed.",
    "require_secure_aggregation": "Values would have left without a mask.",
    "schema": "It does not fit the columns that the study declares.",
}
FAILURES = {
    "MissingColumn": "This site's data lacks a column that the study asked for.",
    "OutsideSchema": "This site's data has a value that the study's schema does not allow.",
}


def epsilon_in_words(epsilon: float) -> str:
    """An epsilon, with a warning if it is too large to mean anything."""
    warning = ", which is too large to promise a person anything useful"
    return f"{epsilon:.4g}" + warning * (epsilon > WEAKEST)


def protection_of(proof: Proof) -> Term:
    """What is proved of a contract's use of the records."""
    if proof.leak is None:
        return _NOISY if proof.noisy_sums else _NO_RECORDS
    return _UNPROVED if proof.beyond_record_sums else _TOTALS


def outflows_of(report: Report) -> list[Outflow]:
    """What leaves in one round, by its way and its safeguards."""
    kinds = collections.defaultdict[tuple[Term, tuple[str, ...]], list[Crossing]](list)
    for value in report.uploads:
        kinds[WAYS[value.how], _safeguards(value)].append(value)
    return [
        Outflow(
            *kind,
            names=list(dict.fromkeys(name for name, _ in grouped(values))),
            size=total_size([x.bytes for x in values]),
        )
        for kind, values in kinds.items()
    ]


def _safeguards(value: Crossing) -> tuple[str, ...]:
    has_noise = {bool(x.noise_multiplier) for x in value.record_sums}
    found = {
        "Totals over records, with noise added here.": has_noise == {True},
        "Totals over records, only some with noise.": has_noise == {True, False},
        "Totals over records, without noise.": has_noise == {False},
        "A step here limits how large the figures are.": value.clipping,
        "The server is to add noise, which this site cannot check.": value.noise,
    }
    return tuple(sentence for sentence, holds in found.items() if holds)
