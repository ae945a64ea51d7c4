"""Plans as text. A slot named `s…` is at the server, and one named `c…` at each client."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fedcontract.compiler.plan import Block, ClientStage, Fold, Plan, Slot, Step, Transform
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf
from fedcontract.ir.nodes import Constant
from fedcontract.ir.printer import show_arithmetic, show_constant


def show(plan: Plan) -> str:
    """A plan, one step a line."""
    lines = [f"plan {plan.name}({_typed(plan.parameters)})"]
    for phase in plan.phases:
        if isinstance(phase, Block):
            lines += ["  server", *_indented(_steps(phase.steps), 2)]
        else:
            lines += [
                f"  client stage {plan.stages.index(phase) + 1}",
                *_indented(_stage(phase), 2),
            ]
    return "\n".join([*lines, f"  return {_names(plan.results)}"])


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
            case Leaf():
                text = f"{step.op.kind} {step.op.name}({_names(step.inputs)})"
            case _:
                text = f"{type(step.op).__name__.lower()}({_names(step.inputs)})"
        yield f"{_typed(step.outputs)} = {text}"
        if isinstance(step.op, Fold) and step.op.widen:
            yield from _block("widen", step.op.widen)
        if isinstance(step.op, Fold | Transform):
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
