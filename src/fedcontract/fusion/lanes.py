"""What every vectorizer decides alike. Each client has a *lane*, and many lanes run at once."""

from __future__ import annotations

from collections.abc import Container, Sequence

from fedcontract.compiler.plan import Aggregate, Block, ClientStage, Slot, distinct

MOST_LANES = 1024
CPU_MEMORY = 2**31  # A CPU reports no limit.
# So much work fills a device. Any more would only add to the cost of a small cohort.
_ENOUGH_BYTES = 2**30


def budget_of(memory: int) -> int:
    """The bytes that the lanes may fill, on a device with this much memory."""
    return min(_ENOUGH_BYTES, memory // 4)


def fitting(budget: int, each: int, most: int = MOST_LANES) -> int:
    """How many items of `each` bytes fit a budget, as a power of two from 1 to `most`."""
    return 1 << (max(1, min(most, budget // max(each, 1))).bit_length() - 1)


def longest_first(stage: ClientStage, lengths: Sequence[int]) -> Sequence[int]:
    """An order for the clients in which neighbours end together, if the aggregates allow one."""
    if any(aggregate.kind == "custom" for aggregate in stage.aggregates):
        return range(len(lengths))
    return sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)


def own_steps(stage: ClientStage, shared: Container[Slot]) -> Block:
    """A client's steps before the aggregates. They give what those read, and the outputs.

    The `shared` slots are left out, since no lane holds them.
    """
    read = [slot for aggregate in stage.aggregates for slot in aggregate.accumulate.free]
    needed = distinct(slot for slot in (*read, *stage.outputs) if slot not in shared)
    return Block((), stage.local, needed)


def is_elementwise(aggregate: Aggregate, in_lanes: Container[Slot]) -> bool:
    """Whether an aggregate can take in all lanes at once, given the slots that they hold."""
    return aggregate.kind in ("sum", "min", "max") and aggregate.inputs[0] in in_lanes
