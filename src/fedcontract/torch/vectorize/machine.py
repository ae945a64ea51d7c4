"""A plan's steps for a group of clients. A step that cannot take them all runs lane by lane."""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fedcontract.compiler.plan import Fold, Slot, Step
from fedcontract.compiler.profiling import note
from fedcontract.fusion.driver import NotFusableError
from fedcontract.fusion.lanes import fitting
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.failures import ComputationError, blaming
from fedcontract.ir.leaves import Leaf
from fedcontract.torch.fused.machines import DeviceMachine
from fedcontract.torch.lanes.passes import LaneLeaf
from fedcontract.torch.lanes.values import Lanes, Place, gathered, member, picked, uploaded
from fedcontract.torch.leaf import TorchLeaf
from fedcontract.torch.vectorize import arithmetic
from fedcontract.torch.vectorize.folds import Loop, run_loops

_log = logging.getLogger("fedcontract")
_OUT_OF_MEMORY = (
    "The device ran out of memory, so %s runs client by client, and its last bits may not repeat. "
    "Free some of the device's memory, or pass vectorize=False."
)


class LaneMachine(DeviceMachine):
    """Runs blocks on `Lanes`. What all clients share is computed once, as for one client.

    A client that fails is noted in `failures`. Its lane goes on with another's values, which
    nothing takes in. So no client runs twice, and no data is read again.
    """

    def __init__(self, budget: int) -> None:
        super().__init__()
        self.failures: dict[int, ComputationError] = {}
        self._budget = budget
        self._clients: Sequence[int] = ()
        self._leaves: dict[TorchLeaf, LaneLeaf] = {}
        self._refused: set[Step] = set()

    def start(self, count: int) -> None:
        """Begin with a new cohort. How it runs must not depend on those before it."""
        self.failures, self._clients, self._refused = {}, range(count), set()

    @contextlib.contextmanager
    def only(self, lanes: Sequence[int]) -> Iterator[None]:
        """Narrow the group to some of its lanes. An error in the block is that of all of them."""
        group = self._clients
        self._clients = [group[lane] for lane in lanes]
        try:
            yield
        except ComputationError as error:
            # A copy has its traceback as text. The frames would keep every lane's tensors alive.
            failed = [client for client in self._clients if client not in self.failures]
            self.failures.update(dict.fromkeys(failed, copy.copy(error)))
        finally:
            self._clients = group

    def sound_lanes(self) -> list[int]:
        """The lanes of the group whose clients have not failed."""
        return [lane for lane, client in enumerate(self._clients) if client not in self.failures]

    def function_of(self, step: Step) -> Callable[..., Any]:
        return lambda *operands: self.run_step(step, list(operands), {})[0]

    def for_each(self, op: Arithmetic, count: int, *operands: Any) -> Sequence[Any]:
        if Lanes not in map(type, operands):
            return super().for_each(op, count, *operands)
        lefts, rights = operands[:count], list(map(uploaded, operands[count:]))
        return arithmetic.in_one_call(op, lefts, rights) or [
            arithmetic.apply(op, pair) if Lanes in map(type, pair) else self.arithmetic(op, *pair)
            for pair in zip(lefts, itertools.cycle(rights))
        ]

    def leaf(self, leaf: Leaf, parts: Sequence[Any], seed: Any) -> Sequence[Any]:
        return self._in_lanes(leaf).alone(parts, seed)

    def run_step(self, step: Step, inputs: list[Any], values: Mapping[Slot, Any]) -> Sequence[Any]:
        if isinstance(step.op, Fold) and type(inputs[0]) is Lanes:
            return self._fold(step, step.op, inputs, values)
        if isinstance(step.op, Fold) or Lanes not in map(type, inputs):
            return super().run_step(step, inputs, values)
        if step in self._refused or not isinstance(step.op, Arithmetic | TorchLeaf):
            return self._in_groups(step, inputs, [[lane] for lane in self.sound_lanes()])
        if ragged := [x.rows for x in inputs if type(x) is Lanes and not x.is_stacked]:
            by_shape = collections.defaultdict(list)
            for lane in self.sound_lanes():
                by_shape[tuple(rows[lane].shape for rows in ragged)].append(lane)
            return self._in_groups(step, inputs, list(by_shape.values()))
        try:
            return self._together(step, inputs)
        except ComputationError:
            raise
        except Exception as error:  # A client is at fault, or `vmap` is. Steps can run again.
            reason = str(error.__cause__ or error).partition("\n")[0]
            if isinstance(error.__cause__ or error, torch.OutOfMemoryError):
                _log.warning(_OUT_OF_MEMORY, step.op.name)
        results = self._in_groups(step, inputs, [[lane] for lane in self.sound_lanes()])
        if len(self.sound_lanes()) == len(self._clients):
            self._refused.add(step)
            note(f"not vectorized: {step.op.name} runs client by client. {reason}")
        return results

    def _together(self, step: Step, inputs: list[Any]) -> Sequence[Any]:
        if isinstance(leaf := step.op, Arithmetic):
            return [arithmetic.apply(leaf, inputs)]
        assert isinstance(leaf, Leaf)
        parts, seed = (inputs[:-1], inputs[-1]) if leaf.is_random else (inputs, None)
        rehearsed = self._in_lanes(leaf).pass_for(parts)
        if len(self._clients) <= (width := fitting(self._budget, rehearsed.size)):
            return self._in_lanes(leaf).together(rehearsed, parts, seed)
        if width == 1:
            raise NotFusableError("Its tensors are too large for two clients at once.")
        lanes = self.sound_lanes()
        groups = [lanes[first : first + width] for first in range(0, len(lanes), width)]
        return self._in_groups(step, inputs, groups)

    def _in_lanes(self, leaf: Leaf) -> LaneLeaf:
        assert isinstance(leaf, TorchLeaf)
        return self._leaves.get(leaf) or self._leaves.setdefault(leaf, LaneLeaf(leaf))

    def _in_groups(
        self, step: Step, inputs: list[Any], groups: Sequence[Sequence[int]]
    ) -> Sequence[Any]:
        places = {}
        for lanes in groups:
            with self.only(lanes), blaming(step.origin):
                outputs = self.run_step(step, picked(inputs, lanes), {})
                places.update({lane: Place(outputs, row) for row, lane in enumerate(lanes)})
        return self._gathered(places)

    def _gathered(self, places: Mapping[int, Place]) -> list[Any]:
        """The values of the whole group, from the places of the lanes that have not failed."""
        if not (sound := {lane: places[lane] for lane in self.sound_lanes()}):
            raise ComputationError("Each of these clients has failed.")
        stand_in = next(iter(sound.values()))
        return gathered([sound.get(lane, stand_in) for lane in range(len(self._clients))])

    def _fold(
        self, step: Step, fold: Fold, inputs: list[Any], values: Mapping[Slot, Any]
    ) -> Sequence[Any]:
        start = self.run(fold.widen, inputs[1:], {}) if fold.widen else inputs[1:]
        places = [Place(start, lane) for lane in range(len(self._clients))]
        around = [values[slot] for slot in fold.body.free]
        loops: dict[int, Loop] = {}

        def advance(lanes: list[int], arguments: list[Any]) -> Sequence[Any] | None:
            outer = dict(zip(fold.body.free, picked(around, lanes), strict=True))
            with self.only(lanes):
                return self.run(fold.body, arguments, outer)
            return None

        def move_on(lane: int) -> bool:
            if self._clients[lane] not in self.failures:
                with self.only([lane]), blaming(step.origin):
                    loops[lane].move_on()
            return self._clients[lane] not in self.failures

        held = 0
        for lane in self.sound_lanes():
            with self.only([lane]), blaming(step.origin):
                loops[lane] = Loop(member(inputs[0], lane), self._budget)
                held += loops[lane].size
            if held > self._budget:
                run_loops(loops, places, advance, move_on)
                loops, held = {}, 0
        run_loops(loops, places, advance, move_on)
        last = self._gathered(dict(enumerate(places)))
        return self.run(fold.narrow, last, {}) if fold.narrow else last
