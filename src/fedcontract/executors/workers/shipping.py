"""A stage with Python leaves, packed for worker processes and unpacked in them."""

from __future__ import annotations

import functools
import hashlib
import inspect
import linecache
import os
import pickle
import random
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import attrs

from fedcontract.compiler.plan import ClientStage
from fedcontract.executors.context import ExecutionContext
from fedcontract.executors.reference import ReferenceExecutor
from fedcontract.executors.stages import StageResult, StageWork
from fedcontract.executors.workers import messages
from fedcontract.ir.leaves import Leaf
from fedcontract.python import generators
from fedcontract.python.leaf import PythonLeaf
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.context import Context, use_context
from fedcontract.types.parts import PerClient
from fedcontract.types.source import explain

_STAGES_HELD = 8
_CACHED_FUNCTION = type(functools.cache(print))


def python_leaves(stage: ClientStage) -> list[PythonLeaf]:
    """The Python leaves that a stage's clients run."""
    return [step.op for step in stage.step.all_steps() if isinstance(step.op, PythonLeaf)]


@attrs.frozen(eq=False)
class Shipment:
    """What all chunks of a stage share in one call, and what a worker needs to make sense of it."""

    digest: bytes
    stage: Sequence[Any] = attrs.field(repr=False)
    broadcasts: Sequence[Any] = attrs.field(repr=False)
    import_path: list[str]
    folder: Path
    cells: dict[str, Any] = attrs.field(repr=False)

    @classmethod
    def of(cls, work: StageWork) -> Shipment:
        """Pack a stage anew, because the variables that its functions read may have changed."""
        leaves, packer, digest = python_leaves(work.stage), _StagePacker(), hashlib.sha256()
        try:
            # The list fills while the stage is pickled.
            frames = packer.pack((work.stage, packer.generators))
        except Exception as error:
            raise _explained(error, leaves) from error
        for frame in frames:
            digest.update(frame)
        # A notebook's cells are in no file, so errors could not quote their lines.
        files = {leaf.source.file for leaf in leaves if leaf.source}
        cells = {file: linecache.cache[file] for file in files & linecache.cache.keys()}
        return cls(
            digest.digest(),
            list(map(pickle.PickleBuffer, frames)),
            work.broadcasts,
            list(sys.path),
            Path.cwd(),
            {file: entry for file, entry in cells.items() if entry[1:2] == (None,)},
        )


@attrs.define
class _Held:
    """A stage in a worker: its pickle, and those objects in it that are made only once."""

    frames: messages.Frames
    lasting: dict[int, Any] = attrs.field(factory=dict)


# In a worker: the stages that it has met, the latest last, and the broadcasts to that one.
_held: dict[bytes, _Held] = {}
_broadcasts: list[Any] = []


def holds(digest: bytes) -> bool:
    """In a worker: whether a shipment can come without its stage."""
    return digest in _held


def unpack(shipment: Shipment) -> None:
    """In a worker: get ready for the chunks of a stage."""
    sys.path[:] = shipment.import_path
    os.chdir(shipment.folder)
    linecache.cache.update(shipment.cells)
    _held[shipment.digest] = _held.pop(shipment.digest, _Held(shipment.stage))
    if len(_held) > _STAGES_HELD:
        del _held[next(iter(_held))]
    _broadcasts[:] = shipment.broadcasts


def run(client_ids: Sequence[str], inputs: Sequence[PerClient]) -> StageResult:
    """In a worker: run a chunk of the stage that was unpacked last."""
    # With a fresh copy of the functions' variables, no chunk can tell which ones ran before it.
    stage = fresh_stage()
    with use_context(_Nested()):
        return StageWork(stage, client_ids, _broadcasts, inputs).run()


def fresh_stage() -> ClientStage:
    """In a worker: a new copy of the stage that was unpacked last."""
    held = _latest()
    is_first = not held.lasting
    stage, copies = messages.unpack(held.frames)
    if is_first and held.lasting and copies:
        # Cached functions keep those generators unseeded, to load the same in every worker.
        stage, copies = messages.unpack(held.frames)
    for leaf in python_leaves(stage):
        if leaf.implementation is not None:
            copies += generators.named_by(leaf.implementation.definition.function)
    generators.own(copies)
    return cast(ClientStage, stage)


def _latest() -> _Held:
    return next(reversed(_held.values()))


class _Nested(Context):
    """Runs what a function calls, with a seed from the function's own."""

    def invoke(self, computation: Computation, argument: Any) -> Any:
        context = ExecutionContext(ReferenceExecutor(), seed=random.getrandbits(64))
        return context.invoke(computation, argument)


class _StagePacker(messages.Packer):
    def __init__(self) -> None:
        super().__init__()
        self.generators: list[Any] = []
        self._count = 0

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Leaf) and not isinstance(value, PythonLeaf):
            return self._once(*value.__reduce__())
        if isinstance(value, _CACHED_FUNCTION):
            if "<" in value.__qualname__ or not self.is_importable(value.__module__):
                return self._once(_cached, (value.__wrapped__, value.cache_parameters()))
        if generators.is_generator(value):
            self.generators.append(value)
        return super().reducer_override(value)

    def _once(self, *recipe: Any) -> tuple[Any, ...]:
        """Graphs and caches are dear to make again, so a worker keeps its first copy."""
        self._count += 1
        return _lasting, (self._count, *recipe)


def _lasting(number: int, make: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    return _latest().lasting.setdefault(number, make(*arguments))


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _pickles(value: Any) -> bool:
    try:
        _StagePacker().pack(value)
    except Exception:
        return False
    return True


def _explained(error: Exception, leaves: Sequence[PythonLeaf]) -> TypeError:
    leaf = next((leaf for leaf in leaves if not _pickles(leaf)), leaves[0])
    names = _culprits(leaf.resolve().definition.function, seen=[])
    uses = f"it uses {', which uses '.join(map(repr, names))}" if names else "it does not pickle"
    return TypeError(
        explain(
            f"{leaf.name} cannot be sent to a worker process, because {uses}: {error}.",
            "Make that object inside the function, or run on a ReferenceExecutor.",
            leaf.source,
        )
    )


def _culprits(function: Any, seen: list[Any]) -> list[str]:
    """The chain of variables that leads from a function to something that does not pickle."""
    if not inspect.isfunction(function) or function in seen:
        return []
    seen.append(function)
    used = inspect.getclosurevars(function)
    for name, value in {**used.globals, **used.nonlocals}.items():
        if not any(value is each for each in seen) and not _pickles(value):
            return [name, *_culprits(value, seen)]
    return []
