"""What runs in the cluster's processes: pieces of stages, merges and the server's steps."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import ray

from fedcontract.compiler.machine import ServerMachine
from fedcontract.executors import code_cache, lending
from fedcontract.executors.lazy_data import Deferred, Unreadable
from fedcontract.executors.ray import store
from fedcontract.executors.ray.connection import Identity, set_variables
from fedcontract.executors.ray.store import StoredCode, Values
from fedcontract.executors.stages import StageResult, StageWork, merged_totals
from fedcontract.types.parts import PerClient

_FETCHED_AT_ONCE = 8


@attrs.frozen(eq=False)
class Job:
    """What all pieces of a stage share: its code, and the reference to its broadcast `Values`."""

    code: StoredCode
    broadcasts: Any


@attrs.frozen(eq=False)
class Receipt:
    """The result of a piece: references to its subtrees and outputs, and its failed clients.

    `unreadable` has the ids of the clients whose data did not open.
    """

    subtrees: Any
    outputs: Sequence[Any]
    failures: Sequence[tuple[str, Exception]]
    unreadable: set[str]


class Actor:
    """A long-lived worker process. It caches code and data sources, which can be sent again."""

    def configure(
        self, folder: str, import_paths: Sequence[str], variables: Mapping[str, str | None]
    ) -> Identity:
        """Adopt as much of the driver's environment as this node has, and identify the process."""
        if Path(folder).is_dir():
            os.chdir(folder)
        sys.path += [path for path in import_paths if path not in sys.path]
        set_variables(variables)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # A sandbox may refuse what is only a hint.
                # A thread that wakes then waits for a core, and does not take another worker's.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        return Identity.of(os.getpid())

    def ping(self) -> None:
        """Answer, to show that the process lives."""

    def run_piece(
        self,
        job: Job,
        client_ids: Sequence[str],
        inputs: Sequence[PerClient],
        chunk_size: int,
        cohort_size: int,
        start: int,
    ) -> Receipt:
        """Run the chunks from the client at `start`, and merge each whole subtree among them."""
        (broadcasts,) = store.get([job.broadcasts])
        stage, shared = job.code.load(), broadcasts.fetch()
        work = StageWork(stage, client_ids, shared, inputs, cohort_size=cohort_size)
        unreadable: set[str] = set()

        def run(chunk: StageWork) -> StageResult:
            opened = [PerClient(list(map(_opened, column.fetch()))) for column in chunk.inputs]
            for column in opened:
                parts = zip(chunk.client_ids, column.fetch(), strict=True)
                unreadable.update(client for client, part in parts if isinstance(part, Unreadable))
            # Each chunk gets its own copy of any Python functions.
            return attrs.evolve(chunk, stage=job.code.load(), inputs=opened).run()

        results = (run(chunk) for chunk in work.chunks(chunk_size))
        sizes = list(_subtree_sizes(start // chunk_size, math.ceil(len(client_ids) / chunk_size)))
        merged = [work.merge(itertools.islice(results, size)) for size in sizes]
        columns = zip(*(result.outputs for result in merged), strict=True)
        # Ray would hand small results straight to the driver, if they were returned.
        return Receipt(
            ray.put([(size, x.totals) for size, x in zip(sizes, merged, strict=True)]),
            [ray.put([part for x in column for part in x.fetch()]) for column in columns],
            [failure for result in merged for failure in result.failures],
            unreadable,
        )

    def call(self, code: StoredCode, arguments: Sequence[Any], seed: int) -> Any:
        """Call a function, whose result goes straight to the driver."""
        return lending.call_copy(code.cached(), arguments, seed)

    def merge(self, job: Job, pieces: Sequence[Any]) -> Sequence[Any]:
        """The stage's totals, from the references to its pieces' subtrees."""
        (broadcasts,) = store.get([job.broadcasts])
        subtrees = (
            subtree
            for start in range(0, len(pieces), _FETCHED_AT_ONCE)
            for piece in store.get(pieces[start : start + _FETCHED_AT_ONCE])
            for subtree in piece
        )
        with code_cache.isolated(stage := job.code.load()):
            read = {*stage.zero.free, *stage.merge.free}
            unread = {at for at, slot in enumerate(stage.broadcasts) if slot not in read}
            return merged_totals(stage, broadcasts.fetch(unread), subtrees)

    def run_block(
        self, code: StoredCode, given: Values, client_ids: Sequence[str], key: bytes
    ) -> Sequence[Any]:
        """Run a block of the server's steps, and return its results."""
        block, values = code.load(), given.fetch()
        for value in values:
            if isinstance(value, PerClient):
                value.fetch()  # Within a step, a loss would pass for the step's own error.
        outer = dict(zip(block.free, values, strict=True))
        with code_cache.isolated(block):
            return ServerMachine(client_ids, key).run(block, (), outer)


def _subtree_sizes(first: int, count: int) -> Iterator[int]:
    """A subtree of the merge is a run of 2**n chunks that starts at a multiple of 2**n."""
    while count:
        size = math.gcd(first, 2 ** (count.bit_length() - 1))
        yield size
        first, count = first + size, count - size


def _opened(part: Any) -> Any:
    if not isinstance(part, Deferred):
        return part
    return part.reading(store.load_source(part.data.source)).opened()
