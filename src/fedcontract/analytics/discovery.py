"""Finding out what the sites' columns hold, by record sums that never send a rare value."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.analytics.cells import Tally, looked_up, one_hot, or_zero, outer
from fedcontract.analytics.queries import Query
from fedcontract.analytics.variables import RARE, Aspects, Factor, Variable
from fedcontract.data.spellings import usual_spellings
from fedcontract.data.tables.aspects import DIGEST_BITS, Kind, digest_of
from fedcontract.data.tables.columns import MOST_CATEGORIES
from fedcontract.tracing.intrinsics import sequence_record_sum
from fedcontract.types.source import explain

TEXT = (Kind.TEXT, Kind.VERBATIM)
_BITS_A_ROUND = 8
_WIDTHS = 32, 1024  # The bytes of a level that are asked for at first, and at most.


# Makes a contract from what each site does and the columns that it reads, as `Study.query` does.
Ask = Callable[[Callable[..., Any], Iterable[Variable | Aspects]], Query]


def kinds_of(ask: Ask, names: Sequence[str]) -> dict[str, Kind]:
    """What each column would hold in the pooled table."""

    def count_kinds_of_cells(rows: Any) -> Any:
        return sequence_record_sum(
            rows, lambda row: {name: one_hot(row[name]["kind"], len(Kind)) for name in names}
        )

    columns = [Aspects(name, {"kind": np.int32}) for name in names]
    sums = ask(count_kinds_of_cells, columns)()
    # A site that withholds a count has at least one such cell.
    return {name: _pooled_kind(name, sums.disclosed[name] + sums.withheld[name]) for name in names}


def _pooled_kind(name: str, counts: Any) -> Kind:
    found = {kind for kind in Kind if counts[kind]}
    words, numbers = counts[list(TEXT)].sum(), counts[Kind.INTEGER : Kind.FRACTION + 1].sum()
    if Kind.INFINITE in found:
        problem = f"Column {name!r} holds an infinite number."
        raise ValueError(explain(problem, "Correct it, or read it as a gap with na_values."))
    if 0 < words <= numbers:
        problem = f"Column {name!r} is mostly numbers, but is text at some site."
        way_out = "That site may need na_values. If it is text everywhere, give its levels."
        raise ValueError(explain(problem, way_out))
    if found >= set(TEXT):
        problem = f"Only some sites keep the column {name!r} verbatim."
        raise ValueError(explain(problem, "All must agree on whether its case matters."))
    if words:
        return max(found)
    if found - {Kind.GAP} == {Kind.FLAG}:
        return Kind.FLAG
    if found <= {Kind.INTEGER, Kind.FLAG}:
        return Kind.INTEGER
    return Kind.FRACTION if Kind.FRACTION in found else Kind.WHOLE_FLOAT


def factors_of(ask: Ask, kinds: Mapping[str, Kind]) -> list[Factor]:
    """Each column with the levels that at least one site has often enough to name."""
    # True and false need no search, and the rarer of them is named even if no site discloses it.
    digests = _frequent_digests(
        ask, {x: kind for x, kind in kinds.items() if kind is not Kind.FLAG}
    )
    for width in _WIDTHS:
        counts = _spellings(ask, kinds, digests, width)
        cut = [name for name in digests if list(map(digest_of, counts[name])) != digests[name]]
        if not cut:
            return [_factor(name, kind, counts[name]) for name, kind in kinds.items()]
    problem = f"Column {cut[0]!r} has a value that is too long for a level, at {width:,} bytes."
    raise ValueError(explain(problem, "Give the column's levels."))


def have_other_values(ask: Ask, factors: Sequence[Factor]) -> list[bool]:
    """For each factor, whether any row has a value that is none of its levels."""

    def count_other_values(rows: Any) -> Any:
        return sequence_record_sum(
            rows, lambda row: {x.name: one_hot(x.read(row) - RARE, 1) for x in factors}
        )

    totals = ask(count_other_values, factors)().total
    return [bool(totals[factor.name][0] != 0) for factor in factors]


def _frequent_digests(ask: Ask, kinds: Mapping[str, Kind]) -> dict[str, list[int]]:
    """The digests of frequent values, found a byte at a time.

    Only a prefix that a site has disclosed is followed, so a rare value is lost as soon as its
    digest parts from those of the others.
    """
    prefixes = {name: [0] for name in kinds}
    for left in reversed(range(0, DIGEST_BITS, _BITS_A_ROUND)):
        if followed := {name: known for name, known in prefixes.items() if known}:
            prefixes |= _longer_prefixes(ask, kinds, followed, left)
    return prefixes


def _longer_prefixes(
    ask: Ask, kinds: Mapping[str, Kind], prefixes: Mapping[str, list[int]], left: int
) -> dict[str, list[int]]:
    base = 2**_BITS_A_ROUND
    tallies = {name: Tally(len(known) * base) for name, known in prefixes.items()}

    def mark(name: str, digest: Any) -> Any:
        longer = digest // 2**left
        prefix = looked_up(_positions(prefixes[name]), longer // base, -1)
        cell = prefix * base + arrays.cast(longer % base, np.int32)
        return tallies[name].mark(arrays.where(digest > 0, cell, -1))

    def count_digests(rows: Any) -> Any:
        marks = sequence_record_sum(
            rows, lambda row: {name: mark(name, row[name]["digest"]) for name in prefixes}
        )
        # Even the place of a withheld count would be part of a rare value's digest.
        return {name: or_zero(tallies[name].counts(marks[name])) for name in prefixes}

    counts = ask(count_digests, [_column(name, kinds[name]) for name in prefixes])().total
    found = {}
    for name, known in prefixes.items():
        cells = np.flatnonzero(counts[name]).tolist()
        if len(cells) > MOST_CATEGORIES:
            problem = f"Column {name!r} has more than {MOST_CATEGORIES:,} different values."
            raise ValueError(explain(problem, "That is too many for categories."))
        found[name] = [known[cell // base] * base + cell % base for cell in cells]
    return found


def _spellings(
    ask: Ask, kinds: Mapping[str, Kind], digests: Mapping[str, list[int]], width: int
) -> dict[str, dict[str, float]]:
    """The text behind each digest, with its count: the mean of its rows' bytes."""
    names = [name for name in digests if digests[name]]

    def term(name: str, cell: Any) -> dict[str, Any]:
        level = looked_up(_positions(digests[name]), cell["digest"], -1)
        which = one_hot(level, len(digests[name]))
        return {"count": which, "bytes": outer(which, arrays.cast(cell["spelling"], np.float64))}

    def spell_frequent_values(rows: Any) -> Any:
        sums = sequence_record_sum(rows, lambda row: {x: term(x, row[x]) for x in names})
        return arrays.map_structure(or_zero, sums)

    columns = [_column(name, kinds[name], spelling=(np.uint8, [width])) for name in names]
    totals = ask(spell_frequent_values, columns)().total if names else {}
    found: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for name, total in totals.items():
        for count, summed in zip(total["count"], total["bytes"], strict=True):
            spelled = np.rint(summed / max(count, 1)).astype(np.uint8).tobytes().rstrip(b"\0")
            found[name][spelled.decode(errors="replace")] = count
    return found


def _factor(name: str, kind: Kind, counts: Mapping[str, Any]) -> Factor:
    levels: Iterable[Any] = counts
    if kind is Kind.TEXT:
        levels = usual_spellings(list(counts), counts.values()).values()
    elif kind is Kind.FLAG:
        levels = False, True
    elif kind is not Kind.VERBATIM:
        levels = map(int if kind is Kind.INTEGER else float, counts)
    if kind is Kind.INTEGER and any(abs(int(text)) > 2**53 for text in counts):
        problem = f"Column {name!r} has integers that are too large to tell apart as floats."
        raise ValueError(explain(problem, "Read it as text."))
    return Factor(name, tuple(sorted(levels)), is_text=kind in TEXT)


def _column(name: str, kind: Kind, **more: Any) -> Aspects:
    as_number = {} if kind in TEXT else {"number": np.float64}
    return Aspects(name, {"digest": np.int64, **as_number, **more})


def _positions(keys: Iterable[int]) -> dict[int, int]:
    return {key: at for at, key in enumerate(keys)}
