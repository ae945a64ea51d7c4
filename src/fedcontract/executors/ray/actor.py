"""What runs in the cluster's processes: pieces of stages, merges and the server's steps."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import ray

from fedcontract.compiler.machine import ServerMachine
from fedcontract.executors.ray import store
from fedcontract.executors.ray.code import Code
from fedcontract.executors.ray.connection import Identity
from fedcontract.executors.stages import StageResult, StageWork
from fedcontract.executors.unopened import Deferred
from fedcontract.types.parts import PerClient
from fedcontract.types.source import user_line

_FETCHED_AT_ONCE = 8


@attrs.frozen
class Surroundings:
    """What gives the driver's relative paths and imports their meaning, and an actor's settings."""

    folder: str
    import_paths: tuple[str, ...]
    variables: Mapping[str, str | None]


@attrs.frozen(eq=False)
class Job:
    """What all pieces of a stage share: its code, and the reference to its broadcasts."""

    code: Code
    broadcasts: Any


@attrs.frozen(eq=False)
class Receipt:
    """What the driver learns of a piece: where its results are, and who failed."""

    totals: Any
    outputs: Sequence[Any]
    failures: Sequence[tuple[str, Exception]]


class Actor:
    """A warm process. It keeps graphs and sources, and nothing that cannot be made again."""

    def settle(self, surroundings: Surroundings) -> Identity:
        """Take on the driver's surroundings, as far as this node has them, and say who did."""
        if Path(surroundings.folder).is_dir():
            os.chdir(surroundings.folder)
        sys.path += [path for path in surroundings.import_paths if path not in sys.path]
        for name, value in surroundings.variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        return Identity.of(os.getpid())

    def ping(self) -> None:
        """Answer, to show that the process lives."""

    def run_piece(
        self, job: Job, client_ids: Sequence[str], inputs: Sequence[PerClient], chunk_size: int
    ) -> Receipt:
        """Run and merge one subtree of the stage's chunks."""
        (broadcasts,) = store.get([job.broadcasts])
        stage, run = job.code.load(broadcasts)
        work = StageWork(stage, client_ids, broadcasts, inputs)
        result = work.merge(run(_opened(chunk)) for chunk in work.chunks(chunk_size))
        # Ray would hand small results straight to the driver, if they were returned.
        outputs = [ray.put(column.fetch()) for column in result.outputs]
        return Receipt(ray.put(result.totals), outputs, result.failures)

    def merge(self, job: Job, partials: Sequence[Any]) -> Sequence[Any]:
        """The stage's totals, from those of its pieces."""
        (broadcasts,) = store.get([job.broadcasts])
        stage, _ = job.code.load()
        nothing = [PerClient([])] * len(stage.outputs)

        def results() -> Iterator[StageResult]:
            for start in range(0, len(partials), _FETCHED_AT_ONCE):
                for totals in store.get(partials[start : start + _FETCHED_AT_ONCE]):
                    yield StageResult(totals, nothing)

        return StageWork(stage, [], broadcasts, []).merge(results()).totals

    def run_block(
        self, code: Code, values: Sequence[Any], client_ids: Sequence[str], key: bytes
    ) -> Sequence[Any]:
        """The results of the server's steps."""
        block = code.load()[0].step
        for value in values:
            if isinstance(value, PerClient):
                value.fetch()  # Within a step, a loss would pass for the step's own error.
        outer = dict(zip(block.free, values, strict=True))
        return ServerMachine(client_ids, key).run(block, (), outer)


def _opened(chunk: StageWork) -> StageWork:
    inputs = [PerClient(list(map(_opened_part, column.fetch()))) for column in chunk.inputs]
    return attrs.evolve(chunk, inputs=inputs)


def _opened_part(part: Any) -> Any:
    if not isinstance(part, Deferred):
        return part
    here = part.reading(store.load_source(part.data.source))
    try:
        return here.opened()
    except TypeError as error:
        # The line that is running is Ray's, and would tell the user nothing.
        raise TypeError(str(error).replace(f"\n  {user_line()}", "")) from None
