"""When the local executor starts each chunk. No choice here changes a bit of the result."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any

from fedcontract.compiler.plan import ClientStage
from fedcontract.compiler.profiling import note
from fedcontract.executors.stages import LARGEST_CHUNK, StageResult, StageWork
from fedcontract.fusion import heap
from fedcontract.ir.leaves import Leaf
from fedcontract.types.algebra import SequenceType
from fedcontract.types.parts import Elements, Listed, Records, Rows, bytes_of

# For each worker, so many chunks may wait for their turn to be merged, with so many bytes in all.
_MOST_WAITING, _WAITING_BYTES = 16, 2**25
_PIECES_PER_WORKER = 4


def results_in_order(
    work: StageWork, size: int, start: Callable[[StageWork], Future[StageResult]], workers: int
) -> Generator[StageResult, None, None]:
    """The result of each run of `size` clients, with only a few of them under way at a time.

    The last ones start with the heaviest, so that the workers end at about the same time.
    Closing this cancels those that wait.
    """
    chunks, spare = work.chunks(size), _may_wait(work.stage, workers)
    if _share_a_shuffle(work):
        note("one chunk at a time: clients may share a seeded shuffle")
        workers, spare = 1, 0
    count = math.ceil(len(work.client_ids) / size)
    started: collections.deque[Future[StageResult]] = collections.deque()
    unordered: dict[StageWork, Future[StageResult]] = {}
    release = heap.release if _total_bytes(work.stage) > _WAITING_BYTES else lambda: None

    def until_left(most: int) -> Iterator[StageResult]:
        while len(started) > most:
            started[0].exception()  # It stays here during the wait, for an interrupt to cancel.
            release()  # The merge needs room, and cannot use what the worker has freed.
            yield started.popleft().result()
            release()

    release()
    try:
        for chunk in itertools.islice(chunks, max(0, count - spare)):
            yield from until_left(workers + spare - 1)
            started.append(start(chunk))
        yield from until_left(workers)
        last = list(chunks)
        for chunk in sorted(last, key=_examples, reverse=True):
            unordered[chunk] = start(chunk)
        started.extend(map(unordered.pop, last))
        yield from until_left(0)
    finally:
        for future in (*started, *unordered.values()):
            future.cancel()


def piece_size(work: StageWork, workers: int) -> int:
    """How many clients go to a worker process at a time, so that fewer totals come back.

    A piece has a power of two of chunks, and so is one subtree of the merge.
    """
    size, ops = work.chunk_size, (step.op for step in work.stage.merge.all_steps())
    # What a merging function remembers, prints or draws must not move to another process.
    if any(isinstance(op, Leaf) for op in ops):
        return size
    most = min(LARGEST_CHUNK, len(work.client_ids) // (_PIECES_PER_WORKER * workers))
    return size << (max(1, most // size).bit_length() - 1)


def _share_a_shuffle(work: StageWork) -> bool:
    """Whether the order in which the clients read would decide what each of them gets."""
    if any(part.shuffles() for part in work.broadcasts if isinstance(part, Elements)):
        return True
    pairs = zip(work.stage.inputs, work.inputs, strict=True)
    columns = [column.fetch() for slot, column in pairs if isinstance(slot.type, SequenceType)]
    sequences = [part for column in columns for part in column if isinstance(part, Elements)]
    shuffles = [shuffle for sequence in sequences for shuffle in sequence.shuffles()]
    return len(set(shuffles)) < len(shuffles)


def _may_wait(stage: ClientStage, workers: int) -> int:
    """How many chunks may be under way beyond one for each worker."""
    is_known = all(bytes_of(slot.type) is not None for slot in stage.totals)
    fitting = workers * _WAITING_BYTES // max(1, _total_bytes(stage))
    return min(fitting, workers * (_MOST_WAITING if is_known else 1))


def _total_bytes(stage: ClientStage) -> int:
    """The size of a chunk's totals, as far as their types fix it."""
    return sum(bytes_of(slot.type) or 0 for slot in stage.totals)


def _examples(chunk: StageWork) -> int:
    return sum(_length(part) for column in chunk.inputs for part in column.fetch())


def _length(part: Any) -> int:
    """A sequence's examples, or else its elements, if that shows without reading it."""
    if isinstance(part, Rows):
        return part.examples
    if isinstance(part, Records):
        return part.count
    return len(part.elements) if isinstance(part, Listed) else 0
