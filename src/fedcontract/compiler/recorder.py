"""Recording steps while a program is walked, and dropping those that nothing needs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any, TypeVar

from fedcontract.compiler import plan
from fedcontract.compiler.plan import Aggregate, Block, Loop, Slot, Step
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.intrinsics import SEED
from fedcontract.ir.leaves import Leaf
from fedcontract.ir.nodes import MAX_NODES, Constant
from fedcontract.ir.walk import Origin, Site, Walker
from fedcontract.types.algebra import Type
from fedcontract.types.parts import Array, part_types

Item = TypeVar("Item", bound=Step | Aggregate)


def has_effects(item: Step | Aggregate) -> bool:
    """Whether a step or aggregate runs a leaf that may print or assert."""
    if isinstance(item, Aggregate):
        return any(map(has_effects, (*item.accumulate.steps, *item.merge.steps)))
    if isinstance(item.op, Loop):
        return any(map(has_effects, item.op.body.steps))
    return isinstance(item.op, Leaf) and item.op.has_effects


def live(
    items: Sequence[Item], results: Iterable[Slot], absorbed: Set[Slot] = frozenset()
) -> list[Item]:
    """The steps and aggregates that the results or an effect depend on, in order.

    The map that makes an `absorbed` sequence has its effects inside a record sum.
    """
    needed, kept = set(results), []
    for item in reversed(items):
        outputs = item.outputs
        if not needed.isdisjoint(outputs) or (has_effects(item) and absorbed.isdisjoint(outputs)):
            needed.update(item.reads)
            kept.append(item)
    return kept[::-1]


class Recorder(Walker):
    """A walker whose tensors are slots. It follows every call, and so inlines it."""

    def __init__(self) -> None:
        self.items: list[Step | Aggregate] = []
        self.at_clients = False
        self.secrets: set[Slot] = set()
        self.absorbed: set[Slot] = set()
        self._numbers = itertools.count()

    def slots(self, types: Iterable[Type], *, at_clients: bool | None = None) -> tuple[Slot, ...]:
        """New slots, by default in the place that is being recorded."""
        place = self.at_clients if at_clients is None else at_clients
        slots = tuple(Slot(next(self._numbers), each, place) for each in types)
        if slots and slots[-1].number > MAX_NODES:
            raise ValueError(f"The computation is too large: the limit is {MAX_NODES:,} steps.")
        return slots

    def record(
        self, origin: Origin, op: plan.Op, inputs: Iterable[Slot], types: Iterable[Type]
    ) -> tuple[Slot, ...]:
        """Append a step, and return its outputs."""
        step = Step(op, tuple(inputs), self.slots(types), origin)
        self.items.append(step)
        return step.outputs

    @contextlib.contextmanager
    def on_clients(self) -> Iterator[None]:
        """Record steps that each client runs."""
        self.at_clients = True
        try:
            yield
        finally:
            self.at_clients = False

    def block(self, types: Iterable[Type], body: Callable[..., Iterable[Slot]]) -> Block:
        """Record what `body` does with parameters of these types as a block of its own."""
        outer, self.items = self.items, []
        parameters = self.slots(types)
        results = tuple(body(*parameters))
        steps = [
            step for step in live(self.items, results, self.absorbed) if isinstance(step, Step)
        ]
        self.items = outer
        return Block(parameters, tuple(steps), results)

    def constant(self, site: Site, array: Array) -> Slot:
        op = Constant(array)
        return self.record(site.origin, op, (), [op.infer()])[0]

    def arithmetic(self, site: Site, op: Arithmetic, *operands: Slot) -> Slot:
        result = op.infer(*(operand.type for operand in operands))
        return self.record(site.origin, op, operands, [result])[0]

    def apply(self, site: Site, name: str, *operands: Slot | Array, text: str = "") -> Slot:
        """Record the arithmetic of the given name. An array becomes a constant."""
        slots = [x if isinstance(x, Slot) else self.constant(site, x) for x in operands]
        return self.arithmetic(site, Arithmetic(name, text=text), *slots)

    def leaf(self, site: Site, leaf: Leaf, parts: Sequence[Any]) -> Sequence[Slot]:
        if leaf.is_random:
            parts = [*parts, self.local_seed(site, SEED)]
        return self.record(site.origin, leaf, parts, part_types(leaf.type_signature.result))

    def local_seed(self, site: Site, result: Type) -> Slot:
        self.secrets.add(salt := self.constant(site, site.salt))
        return self.apply(site, "mix_seed", site.seed, salt)

    def within(self, site: Site, salt: Slot) -> Site:
        """The site of a local function, with a seed of its own for one client or element."""
        return site.locally(self.apply(site, "mix_seed", site.seed, salt), salt)
