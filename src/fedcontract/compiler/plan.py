"""The plan that executors run.

A plan has no structs, calls or placements. Each *slot* holds one tensor or one sequence, is written
once, and is either at the server or at each client. A client may read a server slot: a broadcast.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar

import attrs

from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf
from fedcontract.ir.mechanism import Mechanism
from fedcontract.ir.nodes import Constant
from fedcontract.ir.printer import show_arithmetic, show_constant
from fedcontract.ir.walk import Origin
from fedcontract.types.algebra import FunctionType, Type

_T = TypeVar("_T")


@attrs.frozen(unsafe_hash=False, eq=False)
class Slot:
    """One tensor or sequence. Slots are equal only if they are the same object."""

    number: int
    type: Type
    at_clients: bool

    def __str__(self) -> str:
        return f"{'c' if self.at_clients else 's'}{self.number}"


@attrs.frozen(eq=False)
class Fold:
    """A loop. It takes a sequence and values that `body(index, *element, *carried)` renews.

    If the values are carried in a wider form, `widen` converts the inputs to that form, and
    `narrow` converts it to the outputs. Neither block reads a slot from outside itself.
    """

    body: Block
    widen: Block | None = None
    narrow: Block | None = None


@attrs.frozen(eq=False)
class Transform:
    """Maps each element of its input sequence to `body(index, *element)`."""

    body: Block


@attrs.frozen(eq=False)
class RecordSum:
    """The sum of `body(seed, *record)` over a sequence, as `ir.records` defines it.

    Its inputs are the sequence, the three `SiteSlots`, and the `turns` of the site where it runs.
    """

    body: Block
    mechanism: Mechanism
    path: tuple[int, ...]


@attrs.frozen
class Unstack:
    """The rows of a tensor, as a sequence."""


@attrs.frozen
class Stack:
    """Each part of a sequence's elements, as the rows of one tensor."""


@attrs.frozen
class Join:
    """Tensors of one type, as the rows of one tensor. Only `compiler.stacking` makes this step."""


@attrs.frozen
class Split:
    """The opposite of `Join`: each of a tensor's `count` rows, in a slot of its own."""

    count: int


@attrs.frozen
class Collect:
    """The clients' values in the input slots, as one sequence at the server."""


@attrs.frozen
class Which:
    """The ids of the clients whose flag in the input slot is true, at the server."""


@attrs.frozen
class Noise:
    """Standard normal noise at the server, from the call's secret key, which no slot ever holds."""

    path: tuple[int, ...]


@attrs.frozen
class IsMasked:
    """Whether the executor hides the terms of secure sums from the server."""


Loop = Fold | Transform | RecordSum
ServerOp = Collect | Which | Noise | IsMasked
# A leaf's inputs are the parts of its argument, and then a seed if it is random.
Op = Constant | Arithmetic | Leaf | Loop | Unstack | Stack | Join | Split | ServerOp


@attrs.frozen(eq=False)
class Step:
    """One operation, and where in the user's program it comes from."""

    op: Op
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    origin: Origin

    @property
    def reads(self) -> tuple[Slot, ...]:
        """The inputs, and the outer slots that a body uses."""
        if isinstance(self.op, Loop):
            return (*self.inputs, *self.op.body.free)
        return self.inputs


@attrs.frozen(eq=False, slots=False)
class Block:
    """Steps that run in one place. They may also read slots from around the block."""

    parameters: tuple[Slot, ...]
    steps: tuple[Step, ...]
    results: tuple[Slot, ...]

    @functools.cached_property
    def free(self) -> tuple[Slot, ...]:
        """The slots that the block reads from around it."""
        own = {*self.parameters, *(slot for step in self.steps for slot in step.outputs)}
        read = [*(slot for step in self.steps for slot in step.reads), *self.results]
        return distinct(slot for slot in read if slot not in own)

    @functools.cached_property
    def leaf_kinds(self) -> frozenset[str]:
        """The kinds of the leaves among `all_steps`."""
        return frozenset(step.op.kind for step in self.all_steps() if isinstance(step.op, Leaf))

    @functools.cached_property
    def sums_records(self) -> bool:
        """Whether there is a record sum among `all_steps`."""
        return any(isinstance(step.op, RecordSum) for step in self.all_steps())

    @functools.cached_property
    def last_uses(self) -> tuple[tuple[Slot, ...], ...]:
        """For each step, the slots that it reads or writes and that nothing needs after it."""
        return last_uses([(*step.reads, *step.outputs) for step in self.steps], self.results)

    def __getstate__(self) -> dict[str, Any]:
        # Workers know code by its pickle, which must not depend on what has been cached so far.
        cached = "free", "leaf_kinds", "sums_records", "last_uses"
        return {name: getattr(self, name) for name in ("parameters", "steps", "results", *cached)}

    def all_steps(self) -> Iterator[Step]:
        """The steps, with those of nested bodies."""
        for step in self.steps:
            yield step
            if isinstance(step.op, Loop):
                yield from step.op.body.all_steps()
            if isinstance(step.op, Fold) and step.op.widen and step.op.narrow:
                yield from (*step.op.widen.steps, *step.op.narrow.steps)


Kind = Literal["sum", "min", "max", "secure_sum", "custom"]


@attrs.frozen(eq=False)
class Aggregate:
    """Brings the clients' values in `inputs` to the server, in `outputs`.

    Every kind comes with the three blocks that compute it: `zero()`, `accumulate(*partial)`, which
    reads one client's inputs, and `merge(*left, *right)`. A secure sum also has a bound for each
    input. The outputs of a sum may be wider than its input, and the server's steps narrow them.
    """

    kind: Kind
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    zero: Block
    accumulate: Block
    merge: Block
    bounds: tuple[Slot, ...] = ()

    @property
    def reads(self) -> tuple[Slot, ...]:
        """Every slot that the aggregate uses."""
        return (
            *self.inputs,
            *self.bounds,
            *self.zero.free,
            *self.accumulate.free,
            *self.merge.free,
        )


@attrs.frozen(eq=False)
class ClientStage:
    """The work that the clients do between two blocks of the server's steps.

    Each client gets the `broadcasts` and holds its own `inputs`. `step(*partial)` does one client's
    work, and returns the new partial aggregates followed by the client's `outputs`. `zero` and
    `merge` are those of all the `aggregates` together.
    """

    broadcasts: tuple[Slot, ...]
    inputs: tuple[Slot, ...]
    local: tuple[Step, ...]
    aggregates: tuple[Aggregate, ...]
    outputs: tuple[Slot, ...]
    zero: Block
    step: Block
    merge: Block

    @property
    def totals(self) -> tuple[Slot, ...]:
        """The server slots that the aggregates fill."""
        return tuple(slot for aggregate in self.aggregates for slot in aggregate.outputs)


NOTHING = Block((), (), ())
# The stage of an exchange that only moves values, because the clients have no steps there.
IDLE = ClientStage((), (), (), (), (), NOTHING, NOTHING, NOTHING)


@attrs.frozen(eq=False)
class Exchange:
    """A client stage, and the values that cross the network for it.

    The server sends `down`. Each client runs `stage.local` and answers with `up`. The server folds
    what comes up into the `aggregates`, and keeps each client's values of the slots in `as_is`.
    The inputs of the secure sums in `masked` are not in `up`: they leave only under a mask.

    Those of `down` that are `frozen` are the same in the next round, so a client needs them once.
    """

    index: int
    stage: ClientStage
    down: tuple[Slot, ...]
    up: tuple[Slot, ...]
    aggregates: tuple[Aggregate, ...]
    masked: tuple[Aggregate, ...]
    as_is: tuple[Slot, ...]
    frozen: tuple[Slot, ...]


@attrs.frozen
class ClientState:
    """The slots of the state that a client starts a call with, and of the state that it then keeps.

    The positions are those in `plan.parameters` and `plan.results`. Only they tell what stays: the
    same slot may be returned again in another field, and there it leaves. A slot in `results` is
    the server's if every client gets the same state.
    """

    parameters: tuple[Slot, ...]
    results: tuple[Slot, ...]
    parameter_positions: range
    result_positions: range


@attrs.frozen
class SiteSlots:
    """What the place that runs a record sum supplies itself. No other step reads these slots.

    Only where `may_fail` is true does a noisy sum raise an error if all its records fail.
    """

    key: Slot
    min_records: Slot
    may_fail: Slot


@attrs.frozen(eq=False)
class Label:
    """A value's slots, with its type's field names and the name of the function that made it.

    The value is a function's result, an aggregate's result, or the argument of a client's function.
    """

    role: Literal["result", "aggregate", "argument"]
    function: str
    type: Type
    value: Any


@attrs.frozen(eq=False, slots=False)
class Plan:
    """A whole computation. Its `schedule` has the server's blocks and the exchanges, in order.

    Before it starts, an executor fills `parameters` with the parts of the argument, `seed` with the
    call's seed, and `client_seeds`, if there is such a slot, with the seed of each client's id.
    If the clients or the server take record sums, it also fills `site` or `server_site`.

    `secrets` has the salt of each random leaf's seed, and the results of `federated_secret_seeds`.
    A deployed client does not compute those among its steps, but draws them itself.
    """

    name: str
    signature: FunctionType
    parameters: tuple[Slot, ...]
    seed: Slot
    client_seeds: Slot | None
    site: SiteSlots | None
    server_site: SiteSlots | None
    secrets: frozenset[Slot]
    schedule: tuple[Block | Exchange, ...]
    results: tuple[Slot, ...]
    state: ClientState
    labels: tuple[Label, ...]

    @functools.cached_property
    def exchanges(self) -> tuple[Exchange, ...]:
        """The exchanges of the schedule, without the server's blocks."""
        return tuple(phase for phase in self.schedule if isinstance(phase, Exchange))

    @functools.cached_property
    def frozen(self) -> frozenset[Slot]:
        """The parameters that go down to the clients, and that the call returns unchanged."""
        return frozenset(slot for exchange in self.exchanges for slot in exchange.frozen)

    @functools.cached_property
    def phases(self) -> tuple[Block | ClientStage, ...]:
        """What is computed, in order: the server's blocks, and the stages that are not idle."""
        phases = (x.stage if isinstance(x, Exchange) else x for x in self.schedule)
        return tuple(phase for phase in phases if phase is not IDLE)

    @functools.cached_property
    def stages(self) -> tuple[ClientStage, ...]:
        """The client stages among the phases."""
        return tuple(phase for phase in self.phases if isinstance(phase, ClientStage))

    @functools.cached_property
    def server_steps(self) -> tuple[Step, ...]:
        """The steps of the server's blocks."""
        return tuple(step for x in self.schedule if isinstance(x, Block) for step in x.steps)

    @functools.cached_property
    def features(self) -> frozenset[str]:
        """What an executor must support: the kinds of aggregates and leaves, and "collect"."""
        blocks = [phase for phase in self.phases if isinstance(phase, Block)]
        blocks += [block for stage in self.stages for block in (stage.step, stage.merge)]
        ops = [step.op for block in blocks for step in block.all_steps()]
        return frozenset(
            [
                *(aggregate.kind for stage in self.stages for aggregate in stage.aggregates),
                *(op.kind for op in ops if isinstance(op, Leaf)),
                *("collect" for op in ops if isinstance(op, Collect)),
            ]
        )

    def __str__(self) -> str:
        """The plan with one step a line. Server slots are named `s…`, and client slots `c…`."""
        lines = [f"plan {self.name}({_typed(self.parameters)})"]
        numbers = itertools.count(1)
        for phase in self.phases:
            if isinstance(phase, Block):
                lines += ["  server", *_indented(_steps(phase.steps), 2)]
            else:
                lines += [f"  client stage {next(numbers)}", *_indented(_stage(phase), 2)]
        return "\n".join([*lines, f"  return {_names(self.results)}"])


def distinct(slots: Iterable[Slot]) -> tuple[Slot, ...]:
    """The slots in order, each once."""
    return tuple(dict.fromkeys(slots))


def last_uses(uses: Sequence[Iterable[_T]], kept: Iterable[_T]) -> tuple[tuple[_T, ...], ...]:
    """Of the values that each step uses, those that no later step does, and that are not kept."""
    needed, ended = set(kept), []
    for used in reversed(uses):
        ended.append(tuple(x for x in dict.fromkeys(used) if x not in needed))
        needed.update(ended[-1])
    return tuple(ended[::-1])


def joined(blocks: Sequence[Block], parameters: Iterable[Slot]) -> Block:
    """One block that runs all of these, and returns all their results."""
    steps = tuple(step for block in blocks for step in block.steps)
    return Block(
        tuple(parameters), steps, tuple(slot for block in blocks for slot in block.results)
    )


def _stage(stage: ClientStage) -> Iterator[str]:
    if stage.broadcasts:
        yield f"broadcast {_names(stage.broadcasts)}"
    yield from _steps(stage.local)
    for aggregate in stage.aggregates:
        bound = f" up to {_names(aggregate.bounds)}" if aggregate.bounds else ""
        outputs, inputs = _typed(aggregate.outputs), _names(aggregate.inputs)
        yield f"{outputs} = {aggregate.kind} over clients of {inputs}{bound}"
        if aggregate.kind == "custom":
            yield from _block("zero", aggregate.zero)
            yield from _block("accumulate", aggregate.accumulate)
            yield from _block("merge", aggregate.merge)
    if stage.outputs:
        yield f"keep {_names(stage.outputs)}"


def _steps(steps: Iterable[Step]) -> Iterator[str]:
    for step in steps:
        match step.op:
            case Constant():
                text = show_constant(step.op)
            case Arithmetic():
                text = show_arithmetic(step.op, [str(slot) for slot in step.inputs])
            case RecordSum(_, mechanism):
                text = f"record_sum({step.inputs[0]}) {mechanism}".strip()
            case Leaf():
                text = f"{step.op.kind} {step.op.name}({_names(step.inputs)})"
            case _:
                text = f"{type(step.op).__name__.lower()}({_names(step.inputs)})"
        yield f"{_typed(step.outputs)} = {text}"
        if isinstance(step.op, Fold) and step.op.widen:
            yield from _block("widen", step.op.widen)
        if isinstance(step.op, Loop):
            yield from _block("each", step.op.body)
        if isinstance(step.op, Fold) and step.op.narrow:
            yield from _block("narrow", step.op.narrow)


def _block(title: str, block: Block) -> Iterator[str]:
    yield f"  {title}({_typed(block.parameters)})"
    yield from _indented([*_steps(block.steps), f"yield {_names(block.results)}"], 2)


def _indented(lines: Iterable[str], levels: int) -> list[str]:
    return ["  " * levels + line for line in lines]


def _names(slots: Iterable[Slot]) -> str:
    return ", ".join(map(str, slots))


def _typed(slots: Iterable[Slot]) -> str:
    return ", ".join(f"{slot}: {slot.type}" for slot in slots)
