"""The checks that a client makes: of a contract's file, of each round, and of what it sends."""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Collection, Iterator, Mapping

from fedcontract.audit.budget import Budget
from fedcontract.audit.columns import AnySchema, SchemaMisfit
from fedcontract.audit.epsilon import Event, epsilon_of
from fedcontract.audit.policy import ANY, Policy, PolicyError
from fedcontract.audit.proof import Proof
from fedcontract.audit.reports import examine
from fedcontract.audit.views import WAYS, Report
from fedcontract.compiler.disclosure.crossings import Way, place_named
from fedcontract.compiler.plan import Block, Plan, RecordSum
from fedcontract.compiler.staging import plan_of
from fedcontract.ir import files
from fedcontract.tracing.computation import Computation
from fedcontract.types.algebra import SequenceType, StructType, Type
from fedcontract.types.parts import parts_by_path

# With this much, rounding a noisy count gives the wrong number about one time in three. Sampling
# hides a record too, so it may stand in for up to half of the noise.
_LEAST_NOISE = 0.5


def admit(policy: Policy, data: bytes, schema: AnySchema | None = None) -> Computation:
    """The computation in a file, or a `PolicyError`. No leaf is loaded until the policy is met.

    A contract that is admitted under one `schema`, or under none, may be refused under another.
    """
    sha256 = hashlib.sha256(data).hexdigest()
    if policy.hashes is not None and sha256 not in map(str.lower, policy.hashes):
        raise PolicyError("hashes", "the file", f"Its SHA-256, {sha256}, is not pinned.")
    try:
        body, report = examine(data, schema)
        plan = plan_of(body)
        # A schema's column is one name, even if it has a dot, so no listed column covers it.
        _check(policy, report, plan.signature.parameter if schema is None else None)
        _check_proof(policy, report.proof, report.name)
        if policy.min_records > 1 and not policy.has_budget:
            _check_noise(plan)
        files.verify(body)
    except files.FormatError as error:
        raise PolicyError("format", "the file", str(error)) from error
    except SchemaMisfit as error:
        raise PolicyError("schema", "the contract's data", str(error)) from error
    return Computation(body)


def admit_round(policy: Policy, *, rounds_run: int, cohort_size: int, place: str) -> None:
    """Refuse a round, given how many this client has run and the cohort's stated size."""
    if policy.max_rounds is not None and rounds_run >= policy.max_rounds:
        reason = f"This client has run {rounds_run:,} of the {policy.max_rounds:,} rounds allowed."
        raise PolicyError("max_rounds", place, reason)
    admit_cohort(policy.min_cohort, size=cohort_size, place=place)


def admit_spending(
    policy: Policy,
    *,
    first: Mapping[Event, int],
    spent: Mapping[Event, int],
    more: Mapping[Event, int],
    place: str,
) -> None:
    """Refuse `more` noisy sums if they would pass the budget, together with those `spent`.

    `first` are those of the site's first round with noise, if it has run one.
    """
    if policy.max_epsilon is None or policy.delta is None or not more:
        return
    budget = Budget(policy.max_epsilon, policy.delta, first or more)
    if not budget.allows(collections.Counter(spent) + collections.Counter(more)):
        reason = (
            f"One round has an epsilon of {epsilon_of(more, policy.delta):.4g}, "
            f"and the budget is {policy.max_epsilon:g} at a delta of {policy.delta:g}."
        )
        if spent:
            reason += f" It needs {budget.used(more):.1%}, and {budget.used(spent):.1%} is used."
        raise PolicyError("max_epsilon", place, reason)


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


def _check(policy: Policy, report: Report, parameter: Type | None) -> None:
    for op in report.ops:
        if policy.extra_ops.isdisjoint((op.name, ANY)):
            is_known = op.reach != "unknown"
            fault = f"can reach the {op.reach}" if is_known else "is not known to be pure"
            raise PolicyError("extra_ops", op.place, f"The op {op.name} {fault}.")
    for leaf in report.python_leaves:
        if policy.python_leaves.isdisjoint((leaf.name, ANY)):
            reason = f"The Python leaf {leaf.name!r} is not among those that may run."
            raise PolicyError("python_leaves", leaf.place, reason)
    if policy.columns is not None:
        unlisted = _unlisted(parameter or StructType([]), policy.columns)
        for column in report.columns:
            if column not in policy.columns and unlisted.get(column, True):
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


def _unlisted(parameter: Type, listed: Collection[str]) -> dict[str, bool]:
    """For each column's name, whether it may mean one that is no part of a listed column.

    The name alone cannot tell the field `key` of `sex` from a column that is called `sex.key`.
    """
    found = dict[str, bool]()
    for path in _field_paths(parameter):
        is_part = any(".".join(path[:end]) in listed for end in range(1, len(path)))
        name = ".".join(path)
        found[name] = found.get(name, False) or not is_part
    return found


def _field_paths(whole: Type) -> Iterator[tuple[str, ...]]:
    if isinstance(whole, StructType):
        yield from (path for parameter in whole for path in _field_paths(parameter))
        return
    for path, part in parts_by_path(whole):
        row = part.element if isinstance(part, SequenceType) else part
        yield from (each for each, _ in parts_by_path(row, path))


def _check_proof(policy: Policy, proof: Proof, name: str) -> None:
    if policy.has_budget and (leak := proof.leak):
        raise PolicyError("max_epsilon", leak.place, str(leak))
    if policy.only_record_sums and (leak := proof.beyond_record_sums):
        raise PolicyError("only_record_sums", leak.place, str(leak))
    admit_spending(policy, first={}, spent={}, more=proof.noisy_sums, place=name)


def _check_noise(plan: Plan) -> None:
    """A noisy sum withholds nothing, so noise that hides nothing would get round `min_records`."""
    for number, exchange in enumerate(plan.exchanges, 1):
        for step in Block((), exchange.stage.local, ()).all_steps():
            if isinstance(step.op, RecordSum):
                _, noise, rate = step.op.mechanism.numbers
                if 0 < noise < (least := _LEAST_NOISE * max(rate, 0.5)):
                    reason = (
                        f"A noise multiplier of {noise:g} hides no small cell. Without a budget, "
                        f"this record sum must have none, or {least:g} or more."
                    )
                    place = f"stage {number}, {place_named(step.origin.names)}"
                    raise PolicyError("min_records", place, reason)


def _rule_against(policy: Policy, how: Way) -> str | None:
    if policy.require_secure_aggregation and how != "secure_sum":
        return "require_secure_aggregation"
    if how == "as_is" and not policy.allow_as_is:
        return "allow_as_is"
    if how == "custom" and not policy.allow_custom_aggregates:
        return "allow_custom_aggregates"
    return None
