"""The executor that runs chunks of clients on the actors of a Ray cluster."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from fedcontract.compiler.plan import Block, Slot
from fedcontract.executors.compiling import CompilingExecutor
from fedcontract.executors.interface import Invocation
from fedcontract.executors.lazy_data import OpensData
from fedcontract.executors.lending import LendsWorkers, Runner
from fedcontract.executors.ray.budgets import Budgets
from fedcontract.executors.ray.errors import ATTEMPTS, LostError
from fedcontract.executors.stages import StageResult, StageWork
from fedcontract.extras import require
from fedcontract.fingerprints.arrays import is_shared
from fedcontract.ir import forks
from fedcontract.ir.nodes import Constant
from fedcontract.types.parts import Array, PerClient, bytes_of, parts_of

_SLIGHT_BYTES = 1024

_log = logging.getLogger("fedcontract")


class RayFederatedExecutor(CompilingExecutor, OpensData, LendsWorkers):
    """Runs clients on a Ray cluster, with the results of the local executor.

    It joins the Ray that is running, or else starts one on this machine. Resources are written as
    `{"CPU": 2, "GPU": 0.25, "memory": 2**30}`. Each running client has `client_resources`, by
    default one CPU. `server_resources` are set aside for merges and the server's steps. A call
    fails if no actor starts within `start_timeout` seconds.
    """

    def __init__(
        self,
        *,
        client_resources: Mapping[str, float] | None = None,
        server_resources: Mapping[str, float] | None = None,
        start_timeout: float = 60.0,
    ) -> None:
        budgets = Budgets.of(client_resources, server_resources)
        if not start_timeout > 0:
            raise ValueError(f"start_timeout must be above 0, but is {start_timeout}.")
        try:
            require("ray", "ray")
        except ImportError as error:
            way_out = "On one machine, the default executor needs no Ray and uses every core."
            raise ImportError(f"{error}\n  {way_out}") from error.__cause__
        from fedcontract.executors.ray.dispatch import Dispatcher
        from fedcontract.executors.ray.lending import Lender
        from fedcontract.executors.ray.pool import Pool

        self._pid = os.getpid()
        self._pool = Pool(budgets, start_timeout)
        self._dispatcher = Dispatcher(self._pool)
        self._without_frozen = weakref.WeakKeyDictionary[Block, Block]()
        # A stage fills the pool, so the calls of several threads take turns at it.
        self._turn = threading.Lock()
        self._lender = Lender(self._dispatcher, self._turn)

    @property
    def is_on_this_machine(self) -> bool:
        return self._pool.is_on_this_machine

    def worker_count(self) -> int:
        return max(1, self._pool.size)

    def runner(self, function: Callable[..., Any]) -> Runner:
        return self._lender.runner(function)

    def run_stage(self, work: StageWork) -> StageResult:
        with self._turn:
            self._pool.check_open()
            return self._dispatcher.run_stage(work)

    def run_server(
        self, block: Block, values: Mapping[Slot, Any], invocation: Invocation
    ) -> Sequence[Any]:
        with self._turn:
            self._pool.check_open()
            if _is_slight(block):
                return super().run_server(block, values, invocation)
            rest, found = block, {}
            if frozen := _frozen_constants(block):
                if block not in self._without_frozen:
                    self._without_frozen[block] = _without(block, frozen)
                rest, found = self._without_frozen[block], dict(frozen)
            free = [frozen[slot] if slot in frozen else values[slot] for slot in rest.free]
            results = self._dispatcher.run_block(rest, free, invocation)
            found.update(zip(rest.results, results, strict=True))
            return [found[slot] for slot in block.results]

    def evaluate(self, invocation: Invocation, argument: Any) -> Any:
        forks.check_process(self._pid, "this RayFederatedExecutor")
        with self._turn:
            self._pool.check_open()
            self._pool.drop_outdated()
        # A call depends on its invocation alone, so whatever is lost between stages can be redone.
        for _ in range(ATTEMPTS - 1):
            try:
                return self._evaluate_and_fetch(invocation, argument)
            except LostError as error:
                _log.warning("A call on Ray runs again: %s", error)
        return self._evaluate_and_fetch(invocation, argument)

    def close(self) -> None:
        if self._pid != os.getpid():  # The actors are those of the process that forked this one.
            return
        self._pool.is_closing = True  # A call that is under way sees this, and gives up its turn.
        with self._turn:
            self._dispatcher.frozen.clear()
            self._pool.close()

    def _evaluate_and_fetch(self, invocation: Invocation, argument: Any) -> Any:
        result = super().evaluate(invocation, argument)
        for part in parts_of(result):
            if isinstance(part, PerClient):
                part.fetch()
        return result


def _frozen_constants(block: Block) -> dict[Slot, Array]:
    """The shared arrays in a block, such as the frozen weights that `initialize` returns."""
    constants = ((x.outputs[0], x.op.value) for x in block.steps if isinstance(x.op, Constant))
    return {slot: array for slot, array in constants if is_shared(array)}


def _without(block: Block, slots: Collection[Slot]) -> Block:
    """A block that neither makes nor returns these slots, and so can travel without them."""
    steps = tuple(x for x in block.steps if not any(slot in slots for slot in x.outputs))
    return Block(block.parameters, steps, tuple(x for x in block.results if x not in slots))


def _is_slight(block: Block) -> bool:
    """Whether a block is arithmetic on a few numbers, like seeds, and not worth a call on Ray."""
    computed = [step for step in block.steps if not isinstance(step.op, Constant)]
    read = [slot for step in computed for slot in step.inputs]
    slots = [*block.free, *read, *(slot for step in computed for slot in step.outputs)]
    sizes = [None if slot.at_clients else bytes_of(slot.type) for slot in slots]
    return not block.leaf_kinds and all(x is not None and x <= _SLIGHT_BYTES for x in sizes)
