"""A client's rules, from Python or from a file."""

from __future__ import annotations

import math
import os
import re
from typing import Any

import attrs

from fedcontract.escaping import printable
from fedcontract.executors.remote import Refusal
from fedcontract.toml_files import read_toml, refuse_unknown
from fedcontract.types.dtypes import is_real_number

ANY = "*"
_MAX_MESSAGE = 1000


class PolicyError(Refusal):
    """A refusal. `rule` is the policy's attribute, or `format` for a file that cannot be read."""

    def __init__(self, rule: str, place: str, reason: str) -> None:
        self.rule, self.place, self.reason = rule, _short(place), _short(reason)
        super().__init__(self.rule, self.place, self.reason)

    def __str__(self) -> str:
        return f"Refused by the rule {self.rule}, at {self.place}: {self.reason}"


def _short(text: str) -> str:
    """Cut the middle out of a long text. Names come from the file, and may be of any length."""
    shown, half = printable(text), _MAX_MESSAGE // 2
    return shown if len(shown) <= _MAX_MESSAGE else f"{shown[: half - 1]}…{shown[-half:]}"


def _as_set(given: Any) -> Any:
    is_names = isinstance(given, list | tuple | set | frozenset)
    return frozenset(given) if is_names and all(isinstance(x, str) for x in given) else given


def _names(_: Any, rule: Any, given: Any) -> None:
    if not isinstance(given, frozenset) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"{rule.name} must be a list of strings, but is {given!r:.100}.")


def _hashes(policy: Any, rule: Any, given: Any) -> None:
    _names(policy, rule, given)
    for each in given:
        if not re.fullmatch("[0-9a-fA-F]{64}", each):
            raise ValueError(f"Each of the hashes must be 64 hex digits, but one is {each!r:.100}.")


def _count(_: Any, rule: Any, given: Any) -> None:
    if type(given) is not int:
        raise TypeError(f"{rule.name} must be a whole number, but is {given!r:.100}.")
    if not 0 <= given < 2**63:
        raise ValueError(f"{rule.name} must be below 2**63, and not negative.")


def _not_zero(_: Any, rule: Any, given: int) -> None:
    if not given:
        raise ValueError(f"{rule.name} must be at least 1, which withholds nothing.")


def _as_float(given: Any) -> Any:
    if isinstance(given, bool) or not is_real_number(given):
        return given
    try:
        return float(given)
    except OverflowError:
        return math.inf


def _between_zero_and(limit: float) -> Any:
    def check(_: Any, rule: Any, given: Any) -> None:
        if type(given) is not float:
            raise TypeError(f"{rule.name} must be a number, but is {given!r:.100}.")
        if not 0 < given < limit:
            upper = "finite" if limit == math.inf else f"below {limit:g}"
            raise ValueError(f"{rule.name} must be above 0 and {upper}, but is {given:g}.")

    return check


def _switch(_: Any, rule: Any, given: Any) -> None:
    if type(given) is not bool:
        raise TypeError(f"{rule.name} must be true or false, but is {given!r:.100}.")


_optional = attrs.validators.optional


@attrs.frozen(kw_only=True)
class Policy:
    """What a client agrees to run. None means no restriction. `docs/guides/audit.md` has each rule.

    The defaults accept the library's algorithms. They refuse values that leave as they are, custom
    aggregates, uploads whose size can vary, ops that are not known to be pure, and Python leaves.

    `max_epsilon` and `delta` are a *budget*: only contracts with a proved epsilon may run, and only
    until all their rounds together reach it.
    """

    hashes: frozenset[str] | None = attrs.field(
        default=None, converter=_as_set, validator=_optional(_hashes)
    )
    max_upload_bytes: int | None = attrs.field(default=None, validator=_optional(_count))
    max_rounds: int | None = attrs.field(default=None, validator=_optional(_count))
    allow_as_is: bool = attrs.field(default=False, validator=_switch)
    allow_custom_aggregates: bool = attrs.field(default=False, validator=_switch)
    allow_variable_size: bool = attrs.field(default=False, validator=_switch)
    require_secure_aggregation: bool = attrs.field(default=False, validator=_switch)
    min_cohort: int = attrs.field(default=1, validator=_count)
    columns: frozenset[str] | None = attrs.field(
        default=None, converter=_as_set, validator=_optional(_names)
    )
    python_leaves: frozenset[str] = attrs.field(default=(), converter=_as_set, validator=_names)
    extra_ops: frozenset[str] = attrs.field(default=(), converter=_as_set, validator=_names)
    max_epsilon: float | None = attrs.field(
        default=None, converter=_as_float, validator=_optional(_between_zero_and(math.inf))
    )
    delta: float | None = attrs.field(
        default=None, converter=_as_float, validator=_optional(_between_zero_and(1))
    )
    min_records: int = attrs.field(default=3, validator=[_count, _not_zero])
    only_record_sums: bool = attrs.field(default=False, validator=_switch)

    def __attrs_post_init__(self) -> None:
        if (self.max_epsilon is None) != (self.delta is None):
            raise ValueError("A budget needs both max_epsilon and delta, such as 3.0 and 1e-6.")

    @property
    def has_budget(self) -> bool:
        """Whether the policy limits epsilon."""
        return self.max_epsilon is not None

    @classmethod
    def open(cls, **rules: Any) -> Policy:
        """A policy for tests. It allows all but Python leaves, unless keywords say otherwise."""
        switches = ("allow_as_is", "allow_custom_aggregates", "allow_variable_size")
        anything: dict[str, Any] = {**dict.fromkeys(switches, True), "extra_ops": [ANY]}
        anything["min_records"] = 1
        return cls(**anything | rules)

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> Policy:
        """The policy in a file, with a key for each rule. Any mistake in it is a `ValueError`."""
        try:
            rules = read_toml(path)
            if not rules:  # A file that was emptied by accident must not lift a site's limits.
                raise ValueError("It has no rules. For the defaults, give no file.")
            refuse_unknown(rules, attrs.fields_dict(cls), "rule")
            return cls(**rules)
        except (TypeError, ValueError, RecursionError) as error:
            cause = "It is nested too deeply." if isinstance(error, RecursionError) else str(error)
            raise ValueError(f"Cannot read the policy in {path}: {_short(cause)}") from error
