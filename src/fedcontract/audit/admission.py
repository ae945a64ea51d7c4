"""The checks that a client makes: of a contract's file, of each round, and of what it sends."""

from __future__ import annotations

import hashlib

from fedcontract.audit.policy import ANY, Policy, PolicyError
from fedcontract.audit.reports import examine
from fedcontract.audit.views import WAYS, Report
from fedcontract.compiler.disclosure.crossings import Way
from fedcontract.ir import files
from fedcontract.tracing.computation import Computation


def admit(policy: Policy, data: bytes) -> Computation:
    """The computation in a file, or a `PolicyError`. No leaf is loaded until the policy is met."""
    sha256 = hashlib.sha256(data).hexdigest()
    if policy.hashes is not None and sha256 not in map(str.lower, policy.hashes):
        raise PolicyError("hashes", "the file", f"Its SHA-256, {sha256}, is not pinned.")
    try:
        body, report = examine(data)
        _check(policy, report)
        files.verify(body)
    except files.FormatError as error:
        raise PolicyError("format", "the file", str(error)) from error
    return Computation(body)


def admit_round(policy: Policy, *, rounds_run: int, cohort_size: int, place: str) -> None:
    """Refuse a round, given how many this client has run and the cohort's stated size."""
    if policy.max_rounds is not None and rounds_run >= policy.max_rounds:
        reason = f"This client has run {rounds_run:,} of the {policy.max_rounds:,} rounds allowed."
        raise PolicyError("max_rounds", place, reason)
    admit_cohort(policy.min_cohort, size=cohort_size, place=place)


def admit_cohort(min_cohort: int, *, size: int, place: str) -> None:
    """Refuse a cohort, or what is left of it, that is too small."""
    if size < min_cohort:
        reason = f"The cohort's size is {size:,}, and must be {min_cohort:,} or more."
        raise PolicyError("min_cohort", place, reason)


def admit_upload(policy: Policy, *, total_bytes: int, place: str) -> None:
    """Refuse a value that would bring a round's upload to this many bytes."""
    if policy.max_upload_bytes is not None and total_bytes > policy.max_upload_bytes:
        reason = f"The limit is {policy.max_upload_bytes:,} bytes, and this value passes it."
        raise PolicyError("max_upload_bytes", place, reason)


def _check(policy: Policy, report: Report) -> None:
    for op in report.ops:
        if policy.extra_ops.isdisjoint((op.name, ANY)):
            is_known = op.reach != "unknown"
            fault = f"can reach the {op.reach}" if is_known else "is not known to be pure"
            raise PolicyError("extra_ops", op.place, f"The op {op.name} {fault}.")
    for leaf in report.python_leaves:
        if policy.python_leaves.isdisjoint((leaf.name, ANY)):
            reason = f"The Python leaf {leaf.name!r} is not among those that may run."
            raise PolicyError("python_leaves", leaf.place, reason)
    for column in report.columns:
        if policy.columns is not None and column not in policy.columns:
            raise PolicyError("columns", f"column {column}", "It is read, and is not listed.")
    total = 0
    for number, stage in enumerate(report.stages, 1):
        for value in stage.up:
            place, total = f"stage {number}, {value.place}", total + (value.bytes or 0)
            if rule := _rule_against(policy, value.how):
                reason = f"A value of type {value.type} would leave ({WAYS[value.how]})."
                raise PolicyError(rule, place, reason)
            if value.bytes is None and not policy.allow_variable_size:
                reason = f"A value of type {value.type} would leave, and its size is not fixed."
                raise PolicyError("allow_variable_size", place, reason)
            admit_upload(policy, total_bytes=total, place=place)


def _rule_against(policy: Policy, how: Way) -> str | None:
    if policy.require_secure_aggregation and how != "secure_sum":
        return "require_secure_aggregation"
    if how == "as_is" and not policy.allow_as_is:
        return "allow_as_is"
    if how == "custom" and not policy.allow_custom_aggregates:
        return "allow_custom_aggregates"
    return None
