"""Many clients' loops over their batches, as steps that each take batches of one shape.

So nothing is padded. A client whose batch is smaller than the others' waits for them, and then
takes its step with those whose batches have the same size as its own.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedcontract.torch.lanes.values import Place, gathered, stacked
from fedcontract.types.parts import Elements, Listed, Rows

# Given some lanes and their index, element and carried values, it gives the next carried values.
# It gives None if all of them failed.
Advance = Callable[[list[int], list[Any]], Sequence[Any] | None]


class Loop:
    """One client's way through its sequence. `element` is the next one, or None at the end."""

    def __init__(self, sequence: Elements, budget: int) -> None:
        elements, self.size, ahead = iter(sequence), 0, []
        for element in elements:
            ahead.append(element)
            self.size += _size(element)
            # Other data is read to its end if it fits, since an open loader may hold processes.
            if self.size > budget or isinstance(sequence, Rows | Listed):
                break
        self._elements: Iterator[Sequence[Any]] = itertools.chain(ahead, elements)
        self.index, self.element = 0, next(self._elements, None)

    def move_on(self) -> None:
        """Read the next element."""
        self.index, self.element = self.index + 1, next(self._elements, None)


def run_loops(
    loops: Mapping[int, Loop],
    places: list[Place],
    advance: Advance,
    move_on: Callable[[int], bool],
) -> None:
    """Run the loops of some lanes to their ends. `places` has each lane's carried values.

    `move_on(lane)` reads that lane's next element, and is false if its client has failed.
    """
    waiting: dict[object, list[int]] = collections.defaultdict(list)
    sizes: dict[object, int] = {}

    def queue(lanes: Sequence[int]) -> None:
        for lane in lanes:
            if (element := loops[lane].element) is not None:
                waiting[key := _shapes(element)].append(lane)
                if key not in sizes:
                    sizes[key] = _size(element)

    queue(list(loops))
    while waiting:
        full = max(sizes, key=sizes.__getitem__)
        groups = [sorted(waiting.pop(key)) for key in ([full] if full in waiting else [*waiting])]
        for lanes in groups:
            carried = advance(lanes, _arguments([loops[x] for x in lanes], lanes, places))
            if carried is None:
                continue
            for row, lane in enumerate(lanes):
                places[lane] = Place(carried, row)
            queue(list(filter(move_on, lanes)))
            going_on = set(waiting.get(full, ()))
            _set_aside([lane for lane in lanes if lane not in going_on], len(lanes), places)


def _arguments(loops: Sequence[Loop], lanes: Sequence[int], places: Sequence[Place]) -> list[Any]:
    indices = [np.asarray(loop.index, np.int64) for loop in loops]
    index = stacked(indices) if len({loop.index for loop in loops}) > 1 else indices[0]
    parts = map(stacked, zip(*(loop.element or () for loop in loops), strict=True))
    return [index, *parts, *gathered([places[lane] for lane in lanes])]


def _set_aside(lanes: Sequence[int], group: int, places: list[Place]) -> None:
    """Copy out the lanes that stay behind, which would keep the whole group's values in memory."""
    if 0 < len(lanes) < group:
        values = gathered([places[lane] for lane in lanes], copy=True)
        for row, lane in enumerate(lanes):
            places[lane] = Place(values, row)


def _shapes(element: Sequence[Any]) -> object:
    return tuple([getattr(part, "shape", None) for part in element])


def _size(element: Sequence[Any]) -> int:
    return sum(getattr(part, "nbytes", 0) for part in element)
