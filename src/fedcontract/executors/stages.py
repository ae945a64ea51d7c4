"""A client stage as a piece of work: cut into chunks, run, and put together again."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from fedcontract.compiler.machine import EagerMachine
from fedcontract.compiler.plan import ClientStage
from fedcontract.compiler.profiling import note, section
from fedcontract.executors import code_cache, frozen_cache
from fedcontract.fusion import driver
from fedcontract.fusion.backend import backend_of
from fedcontract.fusion.loop import Chunk
from fedcontract.fusion.reading import read_ahead
from fedcontract.types.parts import Array, PerClient

LARGEST_CHUNK = 32
_ENOUGH_PYTHON_CHUNKS = 128

# A part of the merge: a number of chunks, and their totals.
Subtree = tuple[int, Sequence[Any]]
# Like the built-in `map`, it gives a function's result for each item, in order.
PoolMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


@attrs.frozen(eq=False)
class StageResult:
    """What some clients gave: partial aggregates, their own outputs, and who failed and why.

    A client that failed adds nothing to the aggregates, and has None for each output.
    `client_count` is how many clients the result is known to cover, with those that failed.
    """

    totals: Sequence[Any]
    outputs: Sequence[PerClient]
    failures: Sequence[tuple[str, Exception]] = ()
    client_count: int = 0


@attrs.frozen(eq=False)
class StageWork:
    """A client stage, with the clients that run it and the values of its broadcasts and inputs.

    It can be pickled, and so handed to a worker process, as can its result.
    """

    stage: ClientStage
    client_ids: Sequence[str]
    broadcasts: Sequence[Any]
    inputs: Sequence[PerClient]
    # For a chunk, the size to which the cohort was cut. The last chunk may be smaller.
    _cut: int = 0
    # For a part of a cohort, the size of the whole.
    cohort_size: int = 0
    # The chunks of one call share this, so that their stage is packed once for all of them.
    _pack: Callable[[ClientStage], code_cache.PackedCode] = code_cache.pack_or_reuse

    @property
    def chunk_size(self) -> int:
        """How many clients are in a chunk. Only the stage and the size of the cohort decide that.

        A Python leaf has one core, so it needs as many chunks as there may be cores. A framework
        has threads of its own, and gains from running several clients in one call.
        """
        count = len(self.client_ids)
        if "python" in self.stage.step.leaf_kinds:
            return max(1, min(LARGEST_CHUNK, count // _ENOUGH_PYTHON_CHUNKS))
        return max(1, min(LARGEST_CHUNK, math.isqrt(count), count // 8))

    def chunks(self, size: int | None = None) -> Iterator[StageWork]:
        """The work in pieces of `size` clients, or else of `chunk_size`."""
        count, columns = len(self.client_ids), [column.fetch() for column in self.inputs]
        size, pack = size or self.chunk_size, functools.cache(self._pack)
        whole = self.cohort_size or count
        for start in range(0, count, size):
            clients = slice(start, start + size)
            inputs = [PerClient(column[clients]) for column in columns]
            ids = self.client_ids[clients]
            yield StageWork(self.stage, ids, self.broadcasts, inputs, size, whole, pack)

    def run(self, *, fuse: bool = True) -> StageResult:
        """Run these clients here, as one compiled program if the stage allows it."""
        kinds = self.stage.step.leaf_kinds
        chunk = read_ahead(self._as_chunk()) if fuse else self._as_chunk()
        if not fuse:
            note("not fused: fuse=False")
        elif self.stage.step.sums_records:
            note("not fused: it has a record sum")
        elif len(kinds) != 1:
            note(f"not fused: it has {' and '.join(sorted(kinds)) or 'no'} leaves")
        elif not (fusers := backend_of(*kinds).fusers(self.stage)):
            note(f"not fused: it has {min(kinds)} leaves")
        elif (result := driver.run_fused(chunk, fusers)) is not None:
            return self._result_of(result)
        with code_cache.isolated(self.stage):
            return self._result_of(driver.run_one_by_one(chunk))

    def run_fused(self, fusers: Sequence[driver.Fuser]) -> StageResult | None:
        """Run these clients as one program, if one of the fusers can make it."""
        if self.stage.step.sums_records:
            return None
        result = driver.run_fused(self._as_chunk(), fusers)
        return None if result is None else self._result_of(result)

    def run_on(self, pool_map: PoolMap) -> StageResult:
        """Run the chunks with a pool's `map`, and merge them. Workers keep the frozen arrays."""
        return self.merge(self._results_from(pool_map))

    def merge(self, results: Iterable[StageResult]) -> StageResult:
        """Join the results of `chunks()`, which must come in order, as they arrive.

        They are merged in a binary tree over their positions, so the result does not depend on who
        ran them or when, and only a logarithmic number of partial aggregates is held.
        """
        outputs: list[list[Any]] = [[] for _ in self.stage.outputs]
        failures: list[tuple[str, Exception]] = []
        counts: list[int] = []

        def as_leaf(result: StageResult) -> Subtree:
            failures.extend(result.failures)
            counts.append(result.client_count)
            for column, more in zip(outputs, result.outputs, strict=True):
                column += more.fetch()
            return 1, result.totals

        totals = merged_totals(self.stage, self.broadcasts, map(as_leaf, results))
        return StageResult(totals, [PerClient(column) for column in outputs], failures, sum(counts))

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.client_ids, self.broadcasts, self.inputs, self._cut, self.cohort_size
        return _arrived, (self._pack(self.stage), *fields)

    def _results_from(self, pool_map: PoolMap) -> Iterator[StageResult]:
        """The chunks' results, in order.

        Any worker may get any chunk. So the chunks go out without the frozen arrays, and those that
        find none go again, with twice as many of them carrying the arrays each time.
        """
        claim, others, arrays = frozen_cache.split(self.stage, self.broadcasts)
        left = dict(enumerate(attrs.evolve(self, broadcasts=others).chunks()))
        done: dict[int, StageResult] = {}
        carriers, due = 0, 0
        while positions := list(left):
            tasks = [
                (x, claim, arrays if n < carriers else {}) for n, x in enumerate(left.values())
            ]
            for at, result in zip(positions, pool_map(_run_with_frozen, tasks), strict=True):
                if result is not None:
                    done[at] = result
                    del left[at]
                while due in done:
                    yield done.pop(due)
                    due += 1
            carriers = 2 * carriers or 1

    def _as_chunk(self) -> Chunk:
        stage, count = self.stage, len(self.client_ids)
        shared = dict(zip(stage.broadcasts, self.broadcasts, strict=True))
        inputs = {slot: x.fetch() for slot, x in zip(stage.inputs, self.inputs, strict=True)}
        return Chunk(stage, count, shared, inputs, self._cut or count, self.cohort_size or count)

    def _result_of(self, result: driver.ChunkResult) -> StageResult:
        failures = [(self.client_ids[at], error) for at, error in result.failures.items()]
        outputs = [PerClient(column) for column in result.outputs]
        return StageResult(result.totals, outputs, failures, len(self.client_ids))


def merged_totals(
    stage: ClientStage, broadcasts: Sequence[Any], subtrees: Iterable[Subtree]
) -> Sequence[Any]:
    """Merge partial totals, given in the clients' order, in a fixed binary tree."""
    machine, shared = EagerMachine(), dict(zip(stage.broadcasts, broadcasts, strict=True))
    trees: list[Subtree] = []

    def merge_last_two() -> None:
        (_, right), (size, left) = trees.pop(), trees.pop()
        with section("merge"):
            trees.append((2 * size, machine.run(stage.merge, [*left, *right], shared)))

    for subtree in subtrees:
        trees.append(subtree)
        del subtree  # Once merged, it must not stay in memory until the next one comes.
        while len(trees) > 1 and trees[-1][0] == trees[-2][0]:
            merge_last_two()
    while len(trees) > 1:
        merge_last_two()
    return trees[0][1] if trees else machine.run(stage.zero, (), shared)


def _run_with_frozen(
    task: tuple[StageWork, frozen_cache.Claim, Mapping[str, Array]],
) -> StageResult | None:
    """In a pool's worker: a chunk's result, or None if a frozen array is neither sent nor kept."""
    chunk, claim, sent = task
    found = frozen_cache.keep(claim, sent)
    if not all(name in found for name in claim.hashes.values()):
        return None
    return attrs.evolve(chunk, broadcasts=claim.joined(chunk.broadcasts, found)).run()


def _arrived(packed: code_cache.PackedCode, *fields: Any) -> StageWork:
    return StageWork(code_cache.add(packed).load(), *fields)
