"""Running a chunk as a compiled program: the cache, falling back, and finding who failed."""

from __future__ import annotations

import abc
import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import attrs

from fedcontract.compiler.machine import EagerMachine
from fedcontract.compiler.plan import ClientStage
from fedcontract.compiler.profiling import note, section
from fedcontract.compiler.stacking import Stacked, stacked
from fedcontract.fusion.loop import Chunk, ClientLoop, Results
from fedcontract.fusion.skipping import SkippingMachine
from fedcontract.ir import forks
from fedcontract.ir.failures import ComputationError, LeafError

_log = logging.getLogger("fedcontract")


@attrs.frozen(eq=False)
class ChunkResult:
    """Partial aggregates, a column for each output, and the error of each failed position."""

    totals: Sequence[Any]
    outputs: Sequence[Sequence[Any]]
    failures: dict[int, ComputationError]


Program = Callable[[Chunk], Results]
# Any program, or one that catches its clients' errors.
Runner = Callable[[Chunk], Results | ChunkResult]


class NotFusableError(Exception):
    """A fuser cannot take a stage or a chunk. The message is the reason, as a profile shows it."""


class ChunkError(ComputationError):
    """A program did not finish a chunk. `suspects` are the positions of the clients it flagged."""

    def __init__(self, problem: str, suspects: Iterable[int] = ()) -> None:
        super().__init__(problem)
        self.suspects = list(suspects)


class Fuser(abc.ABC):
    """One way to compile a stage. Its methods, and its programs, may raise `NotFusableError`.

    A program raises a `ComputationError` if a client fails. It then runs again on some of the same
    clients, so a fuser must refuse a stage that prints or writes. A program that can catch each
    client's error returns a `ChunkResult` instead, and runs only once.
    """

    # A profile's notes: the words before the reason for a refusal, and those for a false alarm.
    refusal: ClassVar[str] = "not fused:"
    false_alarm: ClassVar[str] = "a chunk failed, and ran again client by client"
    # Whether it takes a stage whose small tensors are in stacks, with the steps `Join` and `Split`.
    stacks: ClassVar[bool] = False

    def lay_out(self, chunk: Chunk) -> tuple[Hashable, Chunk]:
        """What the program depends on besides the stage, and the chunk as that program takes it."""
        return None, chunk

    @abc.abstractmethod
    def compile(self, stage: ClientStage, layout: Any) -> Runner:
        """A function from a chunk to its results. It is made once for each stage and layout."""


def run_one_by_one(chunk: Chunk, machine: EagerMachine | None = None) -> ChunkResult:
    """Run each client step by step. One that fails adds nothing, and has None for each output."""
    with section("run clients one by one"):
        return EagerLoop(chunk, machine).result()


def run_fused(chunk: Chunk, fusers: Sequence[Fuser]) -> ChunkResult | None:
    """The result from the first of the fusers that can give it, if any can."""
    reason = None
    for fuser in fusers if chunk.count else ():
        try:
            return _run_program(*_prepared(fuser, chunk), chunk, fusers[-1])
        except NotFusableError as error:
            note(f"{fuser.refusal} {(reason := str(error))}")
        except (ComputationError, LeafError) as error:
            reason = str(error)
            note(fuser.false_alarm)
    if reason is not None:
        _log.debug("fuse: these clients run apart, because of %s", reason)
    return None


class EagerLoop(ClientLoop):
    """A loop that goes on when a client fails."""

    def __init__(self, chunk: Chunk, machine: EagerMachine | None = None) -> None:
        super().__init__(chunk, machine or EagerMachine())
        self._failures: dict[int, ComputationError] = {}

    def result(self) -> ChunkResult:
        """Run the chunk."""
        return ChunkResult(*self.run(), self._failures)

    def step(self, index: int, totals: Sequence[Any]) -> Results:
        try:
            return super().step(index, totals)
        except ComputationError as error:
            self._failures[index] = error
            return totals, [None] * len(self.chunk.stage.outputs)


@attrs.frozen
class _Compiled:
    """A stage's programs, or the reasons why it has none, by fuser and layout."""

    programs: dict[Hashable, Runner | str] = attrs.field(factory=dict)
    lock: forks.Lock = attrs.field(factory=forks.Lock)


_cache: weakref.WeakKeyDictionary[ClientStage, _Compiled] = weakref.WeakKeyDictionary()
_stacked: weakref.WeakKeyDictionary[ClientStage, Stacked | None] = weakref.WeakKeyDictionary()


def _prepared(fuser: Fuser, chunk: Chunk) -> tuple[Runner, Chunk]:
    """A fuser's program for a chunk, and the chunk as that program takes it."""
    if fuser.stacks and chunk.stage not in _stacked:
        _stacked.setdefault(chunk.stage, stacked(chunk.stage))
    stacks = _stacked[chunk.stage] if fuser.stacks else None
    with section("pack data"):
        if stacks:
            values = EagerMachine().run(stacks.before, (), chunk.shared)
            shared = dict(zip(stacks.stage.broadcasts, values, strict=True))
            chunk = attrs.evolve(chunk, stage=stacks.stage, shared=shared)
        layout, laid_out = fuser.lay_out(chunk)
    program = _program(fuser, chunk.stage, layout)
    return functools.partial(_unstacking, stacks, program) if stacks else program, laid_out


def _unstacking(stacks: Stacked, program: Runner, chunk: Chunk) -> ChunkResult:
    result = _as_result(program(chunk))
    return attrs.evolve(result, totals=EagerMachine().run(stacks.after, result.totals, {}))


def _program(fuser: Fuser, stage: ClientStage, layout: Hashable) -> Runner:
    known, key = _cache.get(stage) or _cache.setdefault(stage, _Compiled()), (type(fuser), layout)
    if (program := known.programs.get(key)) is None:
        with known.lock:
            if key not in known.programs:
                known.programs[key] = _compile(fuser, stage, layout)
            program = known.programs[key]
    if isinstance(program, str):
        raise NotFusableError(program)
    return program


def _compile(fuser: Fuser, stage: ClientStage, layout: Hashable) -> Runner | str:
    try:
        # A program must not keep its stage alive, or neither would ever leave the cache.
        return fuser.compile(weakref.proxy(stage), layout)
    except (NotFusableError, ComputationError) as error:
        return str(error.__cause__ if isinstance(error.__cause__, NotFusableError) else error)


def _run_program(program: Runner, laid_out: Chunk, chunk: Chunk, plainest: Fuser) -> ChunkResult:
    """Run a program, and run it again without the clients that fail.

    A program cannot say in which step and line a client failed, so suspects run step by step. If
    the first of them passes there, the program itself is at fault, and its error stands.
    """
    failures: dict[int, ComputationError] = {}
    left, rest = list(range(chunk.count)), laid_out
    while True:
        try:
            result = _as_result(program(rest) if left else EagerLoop(chunk.only([])).run())
            break
        except (ComputationError, LeafError) as error:
            flagged = error.suspects if isinstance(error, ChunkError) else []
            suspects = flagged or _failing(program, rest, range(rest.count))
            if not (found := dict(_confirmed(chunk, (left[at] for at in suspects), plainest))):
                raise
        note("a client failed, and its chunk ran again without it")
        failures |= found
        left = [at for at in left if at not in found]
        rest = laid_out.only(left)
    if not failures:
        return result
    failures |= {left[at]: error for at, error in result.failures.items()}
    by_position = [dict(zip(left, column, strict=True)) for column in result.outputs]
    columns = [[column.get(at) for at in range(chunk.count)] for column in by_position]
    return ChunkResult(result.totals, columns, dict(sorted(failures.items())))


def _as_result(given: Results | ChunkResult) -> ChunkResult:
    return given if isinstance(given, ChunkResult) else ChunkResult(*given, {})


def _failing(program: Runner, chunk: Chunk, positions: range) -> Iterator[int]:
    """Those clients that make a program fail, found by halving a range that is known to fail."""
    if len(positions) == 1:
        yield positions[0]
        return
    first, second = positions[: len(positions) // 2], positions[len(positions) // 2 :]
    if first_fails := _fails(program, chunk.only(first)):
        yield from _failing(program, chunk, first)
    if not first_fails or _fails(program, chunk.only(second)):
        yield from _failing(program, chunk, second)


def _fails(program: Runner, chunk: Chunk) -> bool:
    try:
        program(chunk)
    except (ComputationError, LeafError):
        return True
    return False


def _confirmed(
    chunk: Chunk, suspects: Iterable[int], fuser: Fuser
) -> Iterator[tuple[int, ComputationError]]:
    """Each suspect with its error, up to the first that does not fail when it runs alone."""
    machine = SkippingMachine(functools.partial(_outputs, fuser))
    for position in suspects:
        if not (failures := run_one_by_one(chunk.only([position]), machine).failures):
            return
        yield position, failures[0]


def _outputs(fuser: Fuser, chunk: Chunk) -> Sequence[Sequence[Any]] | None:
    """The outputs of a chunk, or None if the fuser refuses it or its program fails."""
    try:
        program, laid_out = _prepared(fuser, chunk)
        result = _as_result(program(laid_out))
    except (NotFusableError, ComputationError, LeafError):
        return None
    return None if result.failures else result.outputs
