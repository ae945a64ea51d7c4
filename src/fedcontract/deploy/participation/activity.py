"""What a site has done, added up from its log. Memory grows with studies, and not with lines."""

from __future__ import annotations

import collections
import datetime
import re
from collections.abc import Iterable
from typing import Any

import attrs

from fedcontract.audit import epsilon
from fedcontract.deploy.participation.log_files import Event

# Of studies, contracts, decisions and so on, all together. Past it, work is only added up.
MOST_ENTRIES = 20_000
_LONGEST_TEXT = 1000
_RULE = re.compile(r"Refused by the rule (\w+)")
_DECISIONS = ("approved", "rejected", "withdrawn")

Time = datetime.datetime


@attrs.define
class Span:
    """How often something happened, and when first and last."""

    count: int = 0
    first: Time | None = None
    last: Time | None = None

    def add(self, time: Time) -> None:
        """Count it once more."""
        self.count += 1
        self.first, self.last = min(self.first or time, time), max(self.last or time, time)


@attrs.frozen
class Decision:
    """A person's approval, rejection, or withdrawal of an approval."""

    kind: str
    time: Time
    by: str
    reason: str


@attrs.define
class Problem:
    """Refusals by one rule, or failures of one type, with the latest message."""

    is_refusal: bool
    cause: str
    message: str = ""
    span: Span = attrs.field(factory=Span)


@attrs.frozen
class KeptModel:
    """A final model, and its file's path in the work folder."""

    file: str
    time: Time
    round: int
    bytes: int
    sha256: str


@attrs.define
class Use:
    """A study's use of one contract. `sha256` is empty where the log names no contract.

    `read` has the columns of each data set, and `own_names` what the site's file calls them.
    `grounds` say why the rounds were let through, and `types` are those that the log saw leave.
    `requests` are the ids under which the site's officer would decide on it. `misfits` has the most
    values in each column that a budget let pass, although they did not fit.
    """

    sha256: str
    name: str = ""
    schema: str = ""
    rounds: Span = attrs.field(factory=Span)
    bytes: int = 0
    read: dict[str, list[str]] = attrs.field(factory=dict)
    own_names: dict[str, str] = attrs.field(factory=dict)
    grounds: set[str] = attrs.field(factory=set)
    types: list[str] = attrs.field(factory=list)
    requests: set[str] = attrs.field(factory=set)
    problems: dict[tuple[bool, str], Problem] = attrs.field(factory=dict)
    misfits: dict[str, int] = attrs.field(factory=dict)

    @property
    def has_run(self) -> bool:
        """Whether a round began or data left. A rotated log may show the one without the other."""
        return bool(self.rounds.count or self.bytes)


@attrs.define
class Study:
    """A study, by the server's word. A server of one study gives no id, name or analyst."""

    id: str
    name: str
    analyst: str
    span: Span = attrs.field(factory=Span)
    uses: dict[str, Use] = attrs.field(factory=dict)
    noisy_sums: collections.Counter[epsilon.Event] = attrs.field(factory=collections.Counter)
    models: dict[str, KeptModel] = attrs.field(factory=dict)

    @property
    def rounds(self) -> int:
        """The rounds that the site began for it."""
        return sum(use.rounds.count for use in self.uses.values())

    @property
    def bytes(self) -> int:
        """The bytes of the site's answers to it."""
        return sum(use.bytes for use in self.uses.values())

    @property
    def refusals(self) -> int:
        """How often the site refused it."""
        problems = (x for use in self.uses.values() for x in use.problems.values())
        return sum(x.span.count for x in problems if x.is_refusal)


class Activity:
    """The studies in a log, from `since` on. Anything past `MOST_ENTRIES` is added to `overflow`.

    `decisions` are by request, since one may hold for several studies. `logged_rounds` counts the
    whole log, to be compared with the ledger.
    """

    def __init__(self, events: Iterable[Event], since: Time | None = None) -> None:
        self.studies: dict[tuple[str, str, str], Study] = {}
        self.decisions: dict[str, list[Decision]] = {}
        self.ended: dict[str, Time | None] = {}
        self.overflow, self.span = Study("", "", ""), Span()
        self.logged_rounds = self._entries = 0
        self._running = ""
        for event in events:
            if event["event"] == "round":
                self.logged_rounds += 1
                self._running = _text(event, "contract")
            if since is None or event["time"] >= since:
                self.span.add(event["time"])
                self._add(event)
            elif event["event"] in _DECISIONS:  # It may still be in force.
                self._decide(event)

    def _add(self, event: Event) -> None:
        match event["event"]:
            case "round":
                use = self._use(event, is_read=True)
                use.rounds.add(event["time"])
                if (ground := _text(event, "approval")) not in use.grounds and self._has_room():
                    use.grounds.add(ground)
            case "sent":
                # An older log names the contract only as a round begins, and has one at a time.
                if "contract" not in event and event.get("step") == "work":
                    event["contract"] = self._running
                use = self._use(event)
                use.bytes += _count(event, "bytes")
                use.types = use.types or _texts(event, "types")
            case "read" if isinstance(found := event.get("misfits"), dict):
                misfits = self._use(event).misfits
                for name in found:
                    if name in misfits or self._has_room():
                        misfits[name] = max(misfits.get(name, 0), _count(found, name))
            case "admitted" | "waiting":
                self._use(event)
            case "approved" | "rejected" | "withdrawn":
                self._use(event)
                self._decide(event)
            case "refused" | "failed":
                self._fail(event)
            case "spent":
                self._spend(event)
            case "kept":
                self._keep(event)
            case "closed" if _text(event, "study") in self.ended:
                self.ended[_text(event, "study")] = event["time"]

    def _has_room(self) -> bool:
        self._entries += 1
        return self._entries <= MOST_ENTRIES

    @property
    def is_cut_short(self) -> bool:
        """Whether the log has more entries than are listed."""
        return self._entries > MOST_ENTRIES

    def _study(self, event: Event) -> Study:
        key = _text(event, "study"), _text(event, "study_name"), _text(event, "analyst")
        if key not in self.studies and self._has_room():
            self.studies[key] = Study(*key)
        if (study := self.studies.get(key)) and event["event"] not in _DECISIONS:
            self.ended[study.id] = None  # A study may be resumed.
        (study := study or self.overflow).span.add(event["time"])
        return study

    def _use(self, event: Event, *, is_read: bool = False) -> Use:
        study, sha256 = self._study(event), _text(event, "contract")
        if sha256 not in study.uses:
            sha256 = sha256 if self._has_room() else ""
            study.uses.setdefault(sha256, Use(sha256))
        use = study.uses[sha256]
        if sha256:
            use.name, use.schema = (
                use.name or _text(event, "name"),
                _text(event, "schema") or use.schema,
            )
            request = _text(event, "request")
            if request and request not in use.requests and self._has_room():
                use.requests.add(request)
            if "columns" in event and (is_read or not use.rounds.count):
                self._read(use, event, is_first=is_read and not use.rounds.count)
        return use

    def _read(self, use: Use, event: Event, *, is_first: bool) -> None:
        """Until a contract has run, `read` has what it asks for."""
        if is_first:
            use.read.clear()
        data_set, columns = _text(event, "data_set"), _texts(event, "columns")
        known = use.read.get(data_set)
        if (known is None or not set(columns).issubset(known)) and self._has_room():
            use.read[data_set] = list(dict.fromkeys([*(known or ()), *columns]))
        if isinstance(own := event.get("own_columns"), dict):
            use.own_names |= {x: _text(own, x) for x in use.read.get(data_set, ()) if x in own}

    def _decide(self, event: Event) -> None:
        if self._has_room():
            decision = Decision(
                event["event"], event["time"], _text(event, "by"), _text(event, "reason")
            )
            self.decisions.setdefault(_text(event, "request"), []).append(decision)

    def _fail(self, event: Event) -> None:
        kind, problems = _text(event, "type"), self._use(event).problems
        # The text of any other error may quote a record, which must not reach a page.
        is_refusal = event["event"] == "refused" or kind == "TaskRefused"
        named = _RULE.match(message := _text(event, "message"))  # An older log has no `rule`.
        key = (
            is_refusal,
            (_text(event, "rule") or (named[1] if named else "")) if is_refusal else kind,
        )
        if key not in problems and not self._has_room():
            key = is_refusal, ""
        problem = problems.setdefault(key, Problem(*key))
        problem.span.add(event["time"])
        problem.message = message if is_refusal else ""

    def _spend(self, event: Event) -> None:
        spent, sums = self._study(event).noisy_sums, event.get("noisy_sums")
        for each in sums if isinstance(sums, list) else ():
            match each:
                case {
                    "sampling_rate": int() | float() as rate,
                    "noise_multiplier": int() | float() as noise,
                }:
                    if (rate, noise) in spent or self._has_room():
                        spent[rate, noise] += _count(each, "count")

    def _keep(self, event: Event) -> None:
        file, sha256 = _text(event, "file"), _text(event, "sha256")
        model = KeptModel(
            file, event["time"], _count(event, "round"), _count(event, "bytes"), sha256
        )
        if self._has_room():
            self._study(event).models[sha256] = model


def _text(fields: dict[str, Any], name: str) -> str:
    value = fields.get(name)
    return value[:_LONGEST_TEXT] if isinstance(value, str) else ""


def _texts(fields: dict[str, Any], name: str) -> list[str]:
    values = fields.get(name)
    return [x for x in values if isinstance(x, str)] if isinstance(values, list) else []


def _count(fields: dict[str, Any], name: str) -> int:
    value = fields.get(name)
    return value if isinstance(value, int) and 0 <= value < 2**64 else 0
