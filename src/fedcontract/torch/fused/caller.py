"""A leaf, and the arithmetic after it, as one call for the shapes that come often.

Most ops of a small model are so short that choosing them, and autograd, take longer than their
kernels. Threads that call them from Python also wait for each other.
"""

from __future__ import annotations

import collections
import logging
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from fedcontract.compiler.plan import Block
from fedcontract.ir import forks
from fedcontract.ir.failures import LeafError
from fedcontract.torch.fused import updates
from fedcontract.torch.leaf import TorchLeaf
from fedcontract.torch.replay import fitness
from fedcontract.torch.replay.script import Script
from fedcontract.torch.replay.tape import NotReplayableError, Tape
from fedcontract.torch.running import draws
from fedcontract.torch.running.interpreter import Interpreter
from fedcontract.torch.stored import ops
from fedcontract.torch.stored.graphs import Graph
from fedcontract.torch.tensors import CPU, to_tensor

_log = logging.getLogger("fedcontract")

USES_BEFORE_RECORDING = 32  # A recording costs about as much as this many replays save.
_MOST_SHAPES = 256
_MOST_BYTES = 2**25  # With larger inputs the kernels take all the time.
_MODES = (
    torch.is_inference_mode_enabled,
    torch.is_anomaly_enabled,  # It is autograd that looks for NaN.
    torch._C._is_any_autocast_enabled,
)


class Caller:
    """Replays a leaf on a CPU, and then a block that takes its results, with the same bits."""

    def __init__(self, leaf: TorchLeaf, update: Block | None = None) -> None:
        self._leaf, self._update = leaf, update
        self._replays: dict[Hashable, _Replay | None] = {}
        self._uses: collections.Counter[Hashable] = collections.Counter()
        self._lock = forks.Lock()

    def __call__(
        self, inputs: Sequence[Tensor], seed: Any, free: Sequence[Tensor] = ()
    ) -> list[Tensor] | None:
        """The results, given the block's `free` slots too, or None if the usual way must run.

        That is so for a batch that fails. A leaf is pure, so it can run again to name the cause.
        """
        if any(is_on() for is_on in _MODES):
            return None
        key = *fitness.settings(), *[(x.shape, x.stride()) for x in inputs]
        if key not in self._replays:
            self._count(key, inputs, seed, free)
        if (replay := self._replays.get(key)) is None:
            return None
        try:
            return replay(inputs, seed, free)
        except (RuntimeError, IndexError, ValueError):
            return None

    def _count(
        self, key: Hashable, inputs: Sequence[Tensor], seed: Any, free: Sequence[Tensor]
    ) -> None:
        with self._lock:
            if key in self._replays:  # Another thread came first.
                return
            if len(self._uses) >= 16 * _MOST_SHAPES:
                self._uses.clear()
            self._uses[key] += 1
            if self._uses[key] <= USES_BEFORE_RECORDING or len(self._replays) >= _MOST_SHAPES:
                return
            self._replays[key] = None  # Meanwhile, other threads go the usual way.
        if sum(x.nbytes for x in (*inputs, *free)) > _MOST_BYTES:
            return
        try:
            graph, results = self._leaf.graph_and_results(inputs, seed)
        except LeafError:
            del self._replays[key]  # The next batch may be sound.
            return
        try:
            if obstacle := next(fitness.obstacles(graph, inputs, self._leaf.stored[1]), None):
                raise NotReplayableError(obstacle)
            replay = _Replay(self._leaf, graph, self._update)
            replay.record(inputs, seed, free, results)
            self._replays[key] = replay
        except Exception as error:  # This uses private parts of PyTorch, which may refuse anything.
            _log.debug("%s is not replayed: %r", self._leaf.name, error.__cause__ or error)


class _Replay:
    def __init__(self, leaf: TorchLeaf, graph: Graph, update: Block | None) -> None:
        seeds = (node.inputs()[0] for node in graph.nodes if node.op.name == ops.SEED)
        self._seed_at = next(seeds, None)
        self._draws = any(node.op.draws(node.arguments) for node in graph.nodes)
        self._graph = graph.keeping([x for x in graph.nodes if x.op.name != ops.SEED])
        self._constants = [to_tensor(array, CPU) for array in leaf.stored[1]]
        self._update = update

    def record(
        self, inputs: Sequence[Tensor], seed: Any, free: Sequence[Tensor], usual: list[Tensor]
    ) -> None:
        """Make the script, and check it against the `usual` results of the leaf."""
        # The same memory under new names, since two inputs may be one tensor only this time.
        own, others = (list(map(from_dlpack, part)) for part in (inputs, free))
        interpreter = Interpreter(self._graph, self._constants, CPU)
        generator = self._generator(inputs, seed)
        with Tape([*own, *self._constants, *others]) as tape:
            results = self._updated(interpreter(own, generator), others)
        self._script = Script(tape, list(map(tape.value_of, results)))
        if not all(map(_have_same_bits, self._updated(usual, free), self(inputs, seed, free))):
            raise NotReplayableError("The replay gives other bits.")

    def __call__(self, inputs: Sequence[Tensor], seed: Any, free: Sequence[Tensor]) -> list[Tensor]:
        return self._script(self._generator(inputs, seed), [*inputs, *self._constants, *free])

    def _updated(self, results: list[Tensor], free: Sequence[Tensor]) -> list[Tensor]:
        results = [x.contiguous() for x in results]
        return updates.run(self._update, results, free) if self._update else results

    def _generator(self, inputs: Sequence[Tensor], seed: Any) -> torch.Generator | None:
        if not self._draws:
            return None
        return draws.generator_for(seed if self._seed_at is None else inputs[self._seed_at], CPU)


def _have_same_bits(one: Tensor, other: Tensor) -> bool:
    bits = (x.reshape(-1).view(torch.uint8) for x in (one, other))
    return (one.dtype, one.shape) == (other.dtype, other.shape) and torch.equal(*bits)
