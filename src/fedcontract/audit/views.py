"""A report, and how it is shown as text, as HTML and as JSON.

A name from the contract's file stays text. It never opens a line of findings, and it is quoted
unless it is a single word, so that it cannot pass for something that the audit has found.
"""

from __future__ import annotations

import collections
import contextlib
import html
import json
import math
from collections.abc import Iterator, Sequence

import attrs

from fedcontract.audit.proof import Proof
from fedcontract.audit.verdict import epsilon_proved, verdict
from fedcontract.compiler.disclosure.clipping import Clipping
from fedcontract.compiler.disclosure.crossings import Crossing, Stage, Way, grouped
from fedcontract.compiler.disclosure.noise import AddedNoise
from fedcontract.escaping import as_word, printable
from fedcontract.ir.leaves import Reach
from fedcontract.ir.mechanism import Mechanism

# The delta at which a report states epsilon, unless it is given another.
USUAL_DELTA = 1e-5
WAYS: dict[Way, str] = {
    "broadcast": "broadcast",
    "sum": "plain sum",
    "min": "plain min",
    "max": "plain max",
    "custom": "custom aggregate",
    "secure_sum": "secure sum",
    "flag": "one bit",
    "as_is": "as it is",
}
_REMARKS: dict[str, set[Way]] = {
    "The server sees each client's input to a plain sum, min or max.": {"sum", "min", "max"},
    "The server sees each client's input to a custom aggregate.": {"custom"},
    "The server learns each one-bit flag, with the id of its client.": {"flag"},
    "The server sees each value that leaves as it is.": {"as_is"},
    "A secure sum hides its inputs only where it is masked, and not in a simulation.": {
        "secure_sum"
    },
    "This report says how a value leaves, and not what it encodes.": set(WAYS),
    "The names of values were chosen by the contract's author, and prove nothing.": set(WAYS),
}
_FROZEN_REMARK = (
    "The contract leaves frozen values unchanged. A site keeps them, and is sent them again only "
    "if the server replaces them, either end restarts, or those of other contracts crowd them out."
)
_NOISE_REMARK = (
    "Noise is added at the server, after the values have left. A site cannot verify that it is."
)
_THEN = {
    "unchanged": "",
    "encoded": "The client then encodes or rescales it, by steps that read no other data.",
    "weighted": "The client then multiplies it by a weight of its own, which has no known bound.",
}
_VERDICT = "Privacy of each record"
_WIDEST_COLUMN = 40


@attrs.frozen
class Op:
    """An op that is not known to be pure, and the place of a leaf that has it."""

    name: str
    reach: Reach
    place: str


@attrs.frozen
class PythonFunction:
    """A function that each client must supply itself, and where it is first called."""

    name: str
    type: str
    place: str


@attrs.frozen(repr=False)
class Report:
    """What a computation discloses. It prints as text, and displays itself in a notebook."""

    name: str
    sha256: str
    stages: tuple[Stage, ...]
    draws_noise: bool
    columns: tuple[str, ...]
    client_state: tuple[str, ...]
    ops: tuple[Op, ...]
    python_leaves: tuple[PythonFunction, ...]
    proof: Proof

    @property
    def uploads(self) -> tuple[Crossing, ...]:
        """Every value that leaves a client, over all stages."""
        return tuple(value for stage in self.stages for value in stage.up)

    def epsilon(self, delta: float, *, rounds: int = 1) -> float:
        """The epsilon of that many calls for one record at one client, or `math.inf` if unproved.

        >>> @fc.federated_computation(fc.FederatedType(fc.SequenceType(np.float32), fc.CLIENTS))
        ... def count(readings):
        ...     own = fc.sequence_record_sum(readings, lambda _: 1.0, clip=1, noise_multiplier=5)
        ...     return fc.federated_sum(own)
        >>> round(fc.audit.report(count).epsilon(1e-5), 2)
        0.79
        """
        return epsilon_proved(self.proof, delta, rounds)

    def to_json(self, *, delta: float = USUAL_DELTA, rounds: int = 1) -> str:
        """The report as a JSON object, with a key for each attribute and one for its `remarks`.

        Its `proof` also has the `epsilon` of that many calls, or null if there is none to give.
        """
        fields = attrs.asdict(self, filter=lambda field, x: field.name != "record_sums" or bool(x))
        fields["proof"] |= _proof_as_json(self.proof, delta, rounds)
        return json.dumps(fields | {"remarks": _remarks(self)}, indent=2)

    def to_text(self, *, delta: float = USUAL_DELTA, rounds: int = 1) -> str:
        """The report as it prints, but with the epsilon of that many calls at that delta."""
        result, sentences = verdict(self.proof, delta, rounds)
        lines = [f"Contract {as_word(self.name)}", f"SHA-256 {self.sha256}", ""]
        lines += [f"{_VERDICT}: {result}", *(f"  {printable(x)}" for x in sentences), ""]
        for section in _sections(self):
            table = [list(map(printable, row.cells)) for row in section.rows]
            widths = [min(max(map(len, x)), _WIDEST_COLUMN) for x in zip(*table, strict=True)]
            lines.append(section.heading)
            for cells, row in zip(table, section.rows, strict=True):
                lines.append("  " + "  ".join(map(str.ljust, cells, widths)).rstrip())
                lines += [f"    {finding}" for finding in row.findings]
        remarks = _remarks(self)
        return "\n".join([*lines, "", *remarks] if remarks else lines)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        """For a notebook. The classes keep MathJax from reading `$...$` as a formula."""

        def tag(name: str, text: str, style: str = "text-align:left", more: str = "") -> str:
            return f'<{name} style="{style}"{more}>{html.escape(printable(text))}</{name}>'

        def table_rows(row: _Row) -> Iterator[str]:
            yield f"<tr>{''.join(tag('td', cell) for cell in row.cells)}</tr>"
            style, span = "text-align:left;padding-left:2em;font-style:italic", ' colspan="4"'
            yield from (f"<tr>{tag('td', finding, style, span)}</tr>" for finding in row.findings)

        parts = [f"<p>{tag('b', as_word(self.name))}<br>SHA-256 <code>{self.sha256}</code></p>"]
        result, sentences = verdict(self.proof, USUAL_DELTA, 1)
        parts += [f"<p>{tag('b', f'{_VERDICT}: {result}')}</p>", tag("p", " ".join(sentences))]
        for section in _sections(self):
            rows = "".join(line for row in section.rows for line in table_rows(row))
            summary = tag("summary", section.heading, "display:list-item;cursor:pointer")
            table = f"<details open>{summary}<table>{rows}</table></details>"
            parts.append(table if rows else tag("div", section.heading))
        parts += [tag("p", remark, "opacity:.7") for remark in _remarks(self)]
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


@attrs.frozen
class _Row:
    cells: Sequence[str]
    findings: Sequence[str] = ()


@attrs.frozen
class _Section:
    title: str
    rows: Sequence[_Row]
    if_empty: str = "none"

    @property
    def heading(self) -> str:
        return self.title if self.rows else f"{self.title}: {self.if_empty}"


def _proof_as_json(proof: Proof, delta: float, rounds: int) -> dict[str, object]:
    epsilon = math.inf
    with contextlib.suppress(ImportError):  # The sentences then name the extra.
        epsilon = epsilon_proved(proof, delta, rounds)
    return {
        "noisy_sums": [
            {"sampling_rate": rate, "noise_multiplier": multiplier, "count": count}
            for (rate, multiplier), count in proof.noisy_sums.items()
        ],
        "epsilon": epsilon if math.isfinite(epsilon) else None,
        "delta": float(delta),
        "rounds": int(rounds),
        "sentences": verdict(proof, delta, rounds)[1],
    }


def _sections(report: Report) -> Iterator[_Section]:
    for number, stage in enumerate(report.stages, 1):
        if stage.frozen:
            yield _values(f"Stage {number}, frozen values sent down once", stage.frozen)
        yield _values(f"Stage {number}, values sent down", stage.down)
        yield _values(f"Stage {number}, values that leave each client", stage.up)
    sums = [mechanism for value in report.uploads for mechanism in value.record_sums]
    is_clipped = any(x.clipping for x in report.uploads) or any(x.clip is not None for x in sums)
    is_noisy = any(x.noise for x in report.uploads) or any(x.noise_multiplier for x in sums)
    if report.uploads and not is_clipped:
        yield _Section("Clipping", [], "none found")
    if report.uploads and not is_noisy:
        unused = "the server draws some, but is not seen to add it to a value that leaves"
        yield _Section("Noise", [], unused if report.draws_noise else "none found")
    yield _Section("Columns read", [_Row([_in_full(name)]) for name in report.columns])
    yield _Section(
        "State that stays at each client", [_Row([_in_full(x)]) for x in report.client_state]
    )
    ops = [_Row([_in_full(x.name), x.reach, x.place]) for x in report.ops]
    yield _Section("Ops not known to be pure", ops)
    leaves = [
        _Row([_in_full(x.name), " ".join(x.type.split()), x.place]) for x in report.python_leaves
    ]
    yield _Section("Python leaves that clients run", leaves)


def _in_full(name: str) -> str:
    """A type, or a name that a policy may have to repeat, shown whole.

    It is quoted if it has blanks, and a run of blanks cannot push its text onto a line of its own.
    """
    return name if name.split() == [name] else repr(name).replace("  ", r" \x20")


def _values(title: str, values: Sequence[Crossing]) -> _Section:
    rows = []
    for name, group in grouped(values):
        first, counts = group[0], collections.Counter(_in_full(x.type) for x in group)
        types = ", ".join(each if n == 1 else f"{n:,} x {each}" for each, n in counts.items())
        findings = [line for mechanism in first.record_sums for line in _record_sum(mechanism)]
        findings += [line for found in first.clipping for line in _clipping(found)]
        findings += _noise(first.noise) if first.noise else []
        size = "sent once" if first.is_repeat else _size(group)
        rows.append(_Row([WAYS[first.how], size, name, types], findings))
    return _Section(f"{title} ({_size(values)})" if values else title, rows)


def _size(values: Sequence[Crossing]) -> str:
    known = sum(value.bytes or 0 for value in values)
    if all(value.bytes is not None for value in values):
        return f"{known:,} B"
    return f"at least {known:,} B" if known else "any size"


def _record_sum(mechanism: Mechanism) -> list[str]:
    """What the client's own runtime does. Unlike the server's noise, none of it is a claim."""
    clip, multiplier, rate = mechanism.clip, mechanism.noise_multiplier, mechanism.sampling_rate
    records = "each record" if rate == 1 else f"each record with a chance of {rate:g}"
    share = "has no bound" if clip is None else f"is held to an L2 norm of {clip:g}"
    noise = f"Gaussian noise of {multiplier:g} times that bound" if multiplier else "no noise"
    return [
        f"Record sum: it takes {records}, and a record's share {share}.",
        f"  The client adds {noise}.",
    ]


def _clipping(found: Clipping) -> list[str]:
    """A sentence on what the client does, and below it one for each limit of that finding."""
    is_range = found.kind == "clamped"
    is_known = found.high is not None and not (is_range and found.low is None)
    bound = "bounds from the server" if is_range else "a bound from the server"
    if is_known:
        bound = f"{found.low:g} and {found.high:g}" if is_range else f"{found.high:g}"
    sentence = {
        "scaled": f"Clipped: the client scales it down if its {found.norm} norm is above {bound}.",
        "zeroed": f"Zeroed: the client sets it to zero if its {found.norm} norm is above {bound}.",
        "clamped": f"Clipped: the client holds each element between {bound}.",
    }[found.kind]
    limits = [
        "The server sends that bound, and could send another." * (is_known and found.bound_is_sent),
        "Nothing is clipped if a tensor under that norm holds a NaN." * found.skips_nan,
        _THEN[found.then],
    ]
    return [sentence, *(f"  {limit}" for limit in limits if limit)]


def _noise(noise: AddedNoise) -> list[str]:
    claim = "The contract does not declare how much."
    if noise.declared_multiplier is not None:
        claim = f"The contract's author claims a noise multiplier of {noise.declared_multiplier:g}."
    return ["Noise: the server is to add Gaussian noise to the aggregate.", f"  {claim}"]


def _remarks(report: Report) -> list[str]:
    """What the server learns by each way that is used, and what the report cannot know."""
    used = {value.how for value in report.uploads}
    remarks = [remark for remark, ways in _REMARKS.items() if ways & used]
    if any(stage.frozen for stage in report.stages):
        remarks.insert(0, _FROZEN_REMARK)
    return [*remarks, _NOISE_REMARK] if report.draws_noise else remarks
