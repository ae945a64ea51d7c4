"""The loop over a chunk's clients, whether it runs step by step or is traced into a program."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from fedcontract.compiler.machine import Machine
from fedcontract.compiler.plan import ClientStage, Slot

# The partial aggregates, and the clients' outputs: one client's, or a column for each output.
Results = tuple[Sequence[Any], Sequence[Any]]


@attrs.frozen(eq=False)
class Chunk:
    """Clients that run a stage together: the broadcasts, and a column for each of their inputs.

    `usual_count` is the size of the cohort's other chunks, so that the last can run as they do.
    In a program that is being traced, `count` and the values are the framework's tensors.
    """

    stage: ClientStage
    count: Any
    shared: Mapping[Slot, Any]
    inputs: Mapping[Slot, Any]
    usual_count: int = 0
    cohort_size: int = 0

    @property
    def peers(self) -> int:
        """How many chunks the cohort was cut into, with this one."""
        return max(1, math.ceil(self.cohort_size / max(1, self.usual_count)))

    def only(self, positions: Sequence[int]) -> Chunk:
        """The chunk of the clients at these positions."""
        inputs = {slot: [column[at] for at in positions] for slot, column in self.inputs.items()}
        return attrs.evolve(self, count=len(positions), inputs=inputs)


class ClientLoop:
    """Starts from a stage's zero, and takes in each client with the stage's step.

    The machine supplies the ops. A framework that has loops of its own also overrides `scan`.
    """

    def __init__(self, chunk: Chunk, machine: Machine) -> None:
        self.chunk, self.machine = chunk, machine

    def run(self) -> Results:
        """The chunk's partial aggregates, and a column for each output."""
        return self.scan(self.machine.run(self.chunk.stage.zero, (), self.chunk.shared))

    def values_at(self, index: Any) -> dict[Slot, Any]:
        """The slots that one client reads."""
        own = {slot: column[index] for slot, column in self.chunk.inputs.items()}
        return {**self.chunk.shared, **own}

    def step(self, index: Any, totals: Sequence[Any]) -> Results:
        """The totals once they have taken in one more client, and that client's outputs."""
        results = self.machine.run(self.chunk.stage.step, totals, self.values_at(index))
        return results[: len(totals)], results[len(totals) :]

    def scan(self, totals: Sequence[Any]) -> Results:
        """Call `step` for each client in order, and gather the outputs in columns."""
        columns: list[list[Any]] = [[] for _ in self.chunk.stage.outputs]
        for index in range(self.chunk.count):
            totals, outputs = self.step(index, totals)
            for column, output in zip(columns, outputs, strict=True):
                column.append(output)
        return totals, columns
