"""What `sequence_record_sum` means, on every executor: sampling, clipping, adding and noise.

This is the code that a site relies on when the audit proves an epsilon.
"""

from __future__ import annotations

import abc
import bdb
import hmac
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.ir import discrete_gaussian, shares
from fedcontract.ir.failures import ComputationError
from fedcontract.ir.mechanism import Mechanism
from fedcontract.ir.noise import secret_words
from fedcontract.ir.shares import Shares
from fedcontract.types.algebra import TensorType
from fedcontract.types.parts import Array, Elements, Records

_PAGE = 1 << 12  # Records whose coins are tossed at a time.
_GROUPS_AT_A_TIME = 64  # The more records are dealt to lanes together, the fewer lanes stay empty.

_log = logging.getLogger("fedcontract")


@attrs.frozen(eq=False)
class Group:
    """Records that were taken, with a secret seed for each. A column has one part of them all."""

    columns: Sequence[Any]
    seeds: Array

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, records: Any) -> Group:
        return Group([column[records] for column in self.columns], self.seeds[records])

    def lanes(self, size: int) -> Array:
        """The row, out of `size`, that each record takes in a kernel's input.

        A kernel rounds differently from row to row, and a function can magnify that. If rows were
        given out in order, one record would move all later ones, and so change their shares.
        """
        return self.seeds % size

    def placed(self, rows: Array, filler: Group) -> Group:
        """A copy of `filler` that has these records in some rows."""
        seeds, *columns = full = [x.copy() for x in (filler.seeds, *filler.columns)]
        for column, own in zip(full, (self.seeds, *self.columns), strict=True):
            column[rows] = own
        return Group(columns, seeds)


class Function(abc.ABC):
    """The function of a record sum, which takes groups of up to `size` records.

    In a noisy sum, the records of a group all have different `lanes`.
    """

    size: int

    @abc.abstractmethod
    def __call__(self, group: Group) -> Sequence[Shares]:
        """The records' shares in each tensor of the sum. No record may affect another's."""


@attrs.frozen
class OneByOne(Function):
    """A function that is applied to one record at a time, as `apply(seed, *parts)`."""

    apply: Callable[..., Sequence[Array]]
    size: int = 1

    def __call__(self, group: Group) -> Sequence[Shares]:
        parts = [x[0, ...] if isinstance(x, np.ndarray) else x[0] for x in group.columns]
        return [np.asarray(x)[None] for x in self.apply(group.seeds[0, ...], *parts)]


def site_key(call_key: bytes, client: str | None) -> Array:
    """The key that a simulation gives a client, or with None the server, in a call."""
    return np.frombuffer(hmac.digest(call_key, repr(client).encode(), "sha256"), np.uint8)


def sum_key(key: Array, path: tuple[int, ...], turns: Sequence[Any]) -> bytes:
    """The key of one run of a sum. No two runs in a call have the same path and turns."""
    return hmac.digest(key.tobytes(), repr((path, [int(x) for x in turns])).encode(), "sha256")


def record_sum(
    records: Elements,
    function: Function,
    tensors: Sequence[TensorType],
    mechanism: Mechanism,
    key: bytes,
    min_records: int,
    may_fail: bool,
) -> list[Array]:
    """The parts of a record sum, which have the types `tensors`.

    `may_fail` is for simulations. At a site, whether a noisy sum fails must not depend on a record.
    """
    shapes = [[size or 0 for size in tensor.shape or ()] for tensor in tensors]
    size, rate = function.size, mechanism.sampling_rate
    totals = [np.zeros(math.prod(shape)) for shape in shapes]
    with np.errstate(all="ignore"):
        if mechanism.is_noisy:
            groups = _in_lanes(records, size, rate, key)
            added, cause = _add_what_is_sound(totals, groups, function, mechanism)
            if may_fail and cause and not added and not _any_is_sound(records, function, key):
                raise ValueError(f"No record can add to this sum, so it is only noise. {cause}")
            _add_noise(totals, mechanism, key)
        else:
            groups = _groups(records, size, rate, key)
            _add_and_withhold(totals, map(function, groups), mechanism, min_records)
        parts = zip(totals, shapes, tensors, strict=True)
        return [total.reshape(shape).astype(tensor.dtype) for total, shape, tensor in parts]


def _groups(records: Elements, size: int, rate: float, key: bytes) -> Iterator[Group]:
    """The records that are taken. How they are held does not change which, or their seeds."""
    if isinstance(records, Records):
        pages = [
            _page(key, start, min(_PAGE, records.count - start), rate)
            for start in range(0, records.count or 1, _PAGE)
        ]
        taken, seeds = map(np.concatenate, zip(*pages, strict=True))
        for start in range(0, len(taken), size):
            some = slice(start, start + size)
            rows = some if rate == 1 else taken[some]
            yield Group([column[rows] for column in records.columns], seeds[some])
    else:
        chosen = _chosen(records, rate, key)
        while group := list(itertools.islice(chosen, size)):
            parts, own_seeds = zip(*group, strict=True)
            columns = [np.stack(x) if size > 1 else x for x in zip(*parts, strict=True)]
            yield Group(columns, np.array(own_seeds, np.int64))


def _in_lanes(records: Elements, size: int, rate: float, key: bytes) -> Iterator[Group]:
    """The records that are taken, in groups where no two of them have the same lane."""
    if size == 1:
        yield from _groups(records, size, rate, key)
        return
    for many in _groups(records, size * _GROUPS_AT_A_TIME, rate, key):
        order = np.argsort(lanes := many.lanes(size), kind="stable")
        turns = np.arange(len(many)) - np.searchsorted(lanes[order], lanes[order])
        for turn in range(turns.max() + 1):
            yield many[order[turns == turn]]


def _chosen(records: Elements, rate: float, key: bytes) -> Iterator[tuple[Sequence[Any], int]]:
    seeds: dict[int, int] = {}
    for position, parts in enumerate(records):
        if position % _PAGE == 0:
            seeds = dict(zip(*(x.tolist() for x in _page(key, position, _PAGE, rate)), strict=True))
        if position in seeds:
            yield parts, seeds[position]


def _page(key: bytes, start: int, count: int, rate: float) -> tuple[Array, Array]:
    """Which of `count` positions are taken, each by a coin of its own, and their seeds."""
    taken = np.arange(start, start + count)
    if rate < 1:
        taken = taken[secret_words(key, ("coins", start), count) < np.uint64(int(rate * 2**64))]
    return taken, secret_words(key, ("seeds", start), len(taken)).view("<i8")


def _weights(results: Sequence[Shares], clip: float | None) -> Array:
    """The factor that holds each record to the clip, or NaN where its norm is not finite."""
    if clip is None:
        first = results[0]
        return np.ones(len(first.left if isinstance(first, shares.Outer) else first))
    norms = np.sqrt(sum(map(shares.squared_norms, results)))
    return np.where(np.isfinite(norms), clip / np.maximum(norms, clip), np.nan)


def _add_and_withhold(
    totals: list[Array], groups: Iterator[Sequence[Shares]], mechanism: Mechanism, min_records: int
) -> None:
    counts = [np.zeros(len(total)) for total in totals]
    for results in groups:
        weights = _weights(results, mechanism.clip)
        for total, count, result in zip(totals, counts, results, strict=True):
            total += shares.total(result, weights)
            if min_records > 1 and (count < min_records).any():
                count += shares.contributors(result)
    for total, count in zip(totals, counts, strict=True):
        total[(count > 0) & (count < min_records)] = np.nan


def _add_what_is_sound(
    totals: list[Array], groups: Iterator[Group], function: Function, mechanism: Mechanism
) -> tuple[int, str | None]:
    """Leave out each record that fails or is not finite, since an error or a NaN would show it.

    Return how many records were added and, if any were left out, why.
    """
    errors: list[str] = []
    sizes: list[int] = []

    def surviving() -> Iterator[Sequence[Shares]]:
        for group in groups:
            sizes.append(len(group))
            yield from _surviving(group, function, errors)

    added = 0
    for results in shares.joined(surviving()):
        weights = _weights(results, mechanism.clip)
        if not (is_finite := np.isfinite(weights)).all():
            results, weights = [x[is_finite] for x in results], weights[is_finite]
        for total, result in zip(totals, results, strict=True):
            total += shares.total(result, weights)
        added += len(weights)
    if not (left_out := sum(sizes) - added):
        return added, None
    cause = errors[0] if errors else "The results were not finite."
    _log.warning("%d of the records added nothing to a noisy sum. %s", left_out, cause)
    return added, cause


def _any_is_sound(records: Elements, function: Function, key: bytes) -> bool:
    """Whether any record can add to a sum, for a small sample may hold only the bad ones."""
    groups = _in_lanes(records, function.size, 1.0, key)
    results = (each for group in groups for each in _surviving(group, function, []))
    return any(np.isfinite(_weights(each, 1.0)).any() for each in results)


def _surviving(group: Group, function: Function, errors: list[str]) -> Iterator[Sequence[Shares]]:
    """The results for the records that do not fail, which are found by halving the group."""
    try:
        yield function(group)
        return
    except ComputationError as error:
        if isinstance(error.__cause__, bdb.BdbQuit):  # The user left the debugger.
            raise
        if len(group) == 1:
            errors[:] = errors or [str(error)]
            return
    for half in group[: len(group) // 2], group[len(group) // 2 :]:
        yield from _surviving(half, function, errors)


def _add_noise(totals: list[Array], mechanism: Mechanism, key: bytes) -> None:
    """Round the sum to a grid, and move it by a whole number of the grid's steps."""
    sizes = [len(total) for total in totals]
    grid, noise = mechanism.grid(sum(sizes)), discrete_gaussian.sample(key, sum(sizes))
    for total, steps in zip(totals, np.split(noise, np.cumsum(sizes)[:-1]), strict=True):
        total[:] = (np.rint(total / grid) + steps) * grid
