"""Checks that a result stays the same when something that should not matter changes.

Each runs `computation(*args)` several times with one seed and one draw of noise, and compares the
results as `assert_values_close` does. `select` picks the part of a result to compare.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.executors.compiling import CompilingExecutor
from fedcontract.executors.interface import Executor
from fedcontract.executors.local import LocalExecutor
from fedcontract.executors.reference import ReferenceExecutor
from fedcontract.executors.stages import StageResult, StageWork
from fedcontract.ir.failures import ComputationError
from fedcontract.testing.trials import Trial
from fedcontract.testing.values import ATOL, RTOL, first_difference
from fedcontract.tracing.computation import Computation
from fedcontract.types.parts import PerClient
from fedcontract.types.source import type_error

__unittest = __tracebackhide__ = True  # A failure's traceback ends at the caller's line.

Select = Callable[[Any], Any] | None
Variant = tuple[str, Callable[[], Any]]  # What it means if this run differs, and the run.

_SHUFFLES = 4


def assert_executors_agree(
    computation: Computation,
    *args: Any,
    executors: Iterable[Executor] | None = None,
    select: Select = None,
    rtol: float = RTOL,
    atol: float = ATOL,
) -> None:
    """Assert that each executor gives the reference executor's result.

    By default they are the local executor, fused and not. Those that you pass are left open.
    """
    trial = Trial.of(computation, args)
    named: list[tuple[str, Executor]]
    with contextlib.ExitStack() as stack:
        if executors is None:
            named = [(f"LocalExecutor(fuse={on})", LocalExecutor(fuse=on)) for on in (True, False)]
            for _, own in named:
                stack.callback(own.close)
        else:
            named = [(type(executor).__name__, executor) for executor in executors]
        if not named:
            raise ValueError("executors is empty, so there is nothing to compare.")
        for _, executor in named:
            if not isinstance(executor, Executor):
                raise type_error(f"Expected an Executor but got {executor!r:.100}.")
        variants = [
            (f"{name} disagrees with the reference executor", functools.partial(trial.run, each))
            for name, each in named
        ]
        _assert_same(trial.run(ReferenceExecutor()), variants, select, rtol, atol)


def assert_order_independent(
    computation: Computation,
    *args: Any,
    select: Select = None,
    rtol: float = RTOL,
    atol: float = ATOL,
) -> None:
    """Assert that the result is the same with the clients reversed, rotated and shuffled.

    Each client keeps its id, and so its random numbers and its outputs.
    """
    trial = Trial.of(computation, args)
    ids, generator = _client_ids(trial, at_least=2), np.random.default_rng(0)
    shuffles = [[ids[n] for n in generator.permutation(len(ids))] for _ in range(_SHUFFLES)]
    orders = dict.fromkeys(map(tuple, [ids[::-1], [*ids[1:], ids[0]], *shuffles]))
    # One group tries `accumulate`, and groups of one try `merge`.
    for executor in (_Grouped(), _Grouped((1,) * len(ids))):
        variants = [
            (
                f"The result changes with the clients in the order {_abridged(order)}",
                functools.partial(trial.run, executor, order),
            )
            for order in orders
            if list(order) != ids
        ]
        _assert_same(trial.run(executor), variants, select, rtol, atol)


def assert_grouping_independent(
    computation: Computation,
    *args: Any,
    select: Select = None,
    rtol: float = RTOL,
    atol: float = ATOL,
) -> None:
    """Assert that the result is the same however the clients are grouped for `merge`.

    One group of all, with no `merge`, is compared with even, uneven, single and empty groups.
    """
    trial = Trial.of(computation, args)
    count = len(_client_ids(trial, at_least=2))
    half, rest = count // 2, count - 1
    groupings = [(1, rest), (rest, 1), (half, count - half), (1,) * count, (0, count), (count, 0)]
    variants = [
        (
            f"The result changes when the clients are merged in groups of {_abridged(sizes)}",
            functools.partial(trial.run, _Grouped(sizes)),
        )
        for sizes in dict.fromkeys(groupings)
    ]
    _assert_same(trial.run(_Grouped()), variants, select, rtol, atol)


def assert_empty_client_changes_nothing(
    computation: Computation,
    *args: Any,
    select: Select = None,
    rtol: float = RTOL,
    atol: float = ATOL,
) -> None:
    """Assert that the result is the same when a client with no data joins, first or last.

    Its sequences are empty, its tensors have no rows if their type allows that, and all else is
    zero. Its own outputs are left out of the comparison.
    """
    trial, executor = Trial.of(computation, args), _Grouped()
    ids, empty = _client_ids(trial, at_least=1), "empty"
    while empty in ids:
        empty += "'"
    variants = [
        (
            f"The result changes when an empty client comes {place}",
            functools.partial(trial.run, executor, order),
        )
        for place, order in [("first", [empty, *ids]), ("last", [*ids, empty])]
    ]
    _assert_same(trial.run(executor), variants, select, rtol, atol)


@attrs.frozen
class _Grouped(CompilingExecutor):
    """Accumulates consecutive groups of these sizes, and merges them. By default there is one."""

    sizes: Sequence[int] | None = None

    def run_stage(self, work: StageWork) -> StageResult:
        groups = [work] if self.sizes is None else _cut(work, self.sizes)
        return work.merge(group.run(fuse=False) for group in groups)


def _cut(work: StageWork, sizes: Sequence[int]) -> Iterator[StageWork]:
    columns = [column.fetch() for column in work.inputs]
    for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
        inputs = [PerClient(column[start:stop]) for column in columns]
        yield attrs.evolve(work, client_ids=work.client_ids[start:stop], inputs=inputs)


def _assert_same(
    baseline: Any, variants: Iterable[Variant], select: Select, rtol: float, atol: float
) -> None:
    expected = select(baseline) if select else baseline
    if expected is None:
        raise ValueError("select returned None, so there is nothing to compare.")
    for meaning, run in variants:
        try:
            result = run()
        except ComputationError as error:
            raise AssertionError(f"{meaning}.\n  {error}") from error
        actual = select(result) if select else result
        if difference := first_difference(actual, expected, rtol, atol):
            raise AssertionError(f"{meaning}.\n  {difference}")


def _client_ids(trial: Trial, at_least: int) -> list[str]:
    ids = trial.cohort.ids()
    if len(ids) < at_least:
        raise ValueError(
            f"This check could not fail with a cohort of {len(ids)}. It needs at least {at_least}."
        )
    return ids


def _abridged(items: Sequence[Any]) -> str:
    return ", ".join(map(repr, items[:8])) + ", ..." * (len(items) > 8)
