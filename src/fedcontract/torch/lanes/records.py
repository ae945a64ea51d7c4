"""A leaf for many records at once, as a record sum runs it: each record has a lane."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcontract.fusion.lanes import budget_of
from fedcontract.ir.failures import LeafError
from fedcontract.ir.shares import Outer, Shares
from fedcontract.torch import devices
from fedcontract.torch.lanes import rules
from fedcontract.torch.lanes.factors import factored
from fedcontract.torch.lanes.passes import LaneLeaf, Pass, StoredLeaf
from fedcontract.torch.lanes.sharing import with_shared_weights
from fedcontract.torch.lanes.values import Lanes, rows_of
from fedcontract.torch.replay import fitness
from fedcontract.torch.replay.script import Script
from fedcontract.torch.replay.tape import NotReplayableError, Tape
from fedcontract.torch.running import draws
from fedcontract.torch.stored import listed, ops, shapes
from fedcontract.torch.stored.graphs import Graph
from fedcontract.torch.tensors import CPU, numpy_dtype, to_array, to_tensor
from fedcontract.types.parts import Array

_ALIGNMENT = 64

_log = logging.getLogger("fedcontract")


def lanes() -> int:
    """How many records run at once. A CPU pays for each empty lane, and a GPU for each call."""
    return 64 if devices.is_accelerator() else 16


def mapped_leaf(
    leaf: StoredLeaf, forms: Sequence[tuple[torch.dtype, Any]], varying: Sequence[bool], count: int
) -> RecordLeaf | str:
    """The leaf for `count` records whose parts have these dtypes and shapes, or why there is none.

    It is tried out on made-up values, so no record has a say in how the others run.
    """
    if any(None in shape for _, shape in forms):
        return "It takes a tensor of unknown size."
    if obstacle := next((x for graph in leaf.stored[0] for x in _obstacles(graph)), None):
        return f"It has {obstacle}."
    random = np.random.default_rng(0)
    for least in (0, 1):  # An index may have to be zero, and a length or a divisor must not be.
        made_up = [
            np.asarray(least + random.random(shape, np.float32) / 2).astype(numpy_dtype(dtype))
            for dtype, shape in forms
        ]
        try:
            with _usual_modes():
                return RecordLeaf(leaf, varying, count, made_up)
        except LeafError:
            continue
        except Exception as error:  # `vmap` refuses ops with errors of several classes.
            return str(error.__cause__ or error).partition("\n")[0]
    return "It fails on made-up values, so it cannot be tried out."


class RecordLeaf:
    """What `Leaf.for_records` returns. Making one raises unless it can run a made-up record."""

    def __init__(
        self, leaf: StoredLeaf, varying: Sequence[bool], count: int, record: Sequence[Array]
    ) -> None:
        self._leaf, self._varying, self._count = LaneLeaf(leaf), varying, count
        self._pass = self._leaf.rehearsed(record)
        graph, _, specs, size = self._pass
        if _indexes_by_mask(graph, specs):
            raise NotImplementedError("It indexes with a mask.")
        with_factors, self._factors = factored(graph, specs)
        size -= 2 * sum(specs[graph.results[at]].nbytes for at in self._factors)
        if size * count > budget_of(devices.memory()):
            raise NotImplementedError(f"Its tensors are too large for {count} records at once.")
        self._interpreter = self._leaf.interpreter_of(with_shared_weights(with_factors, varying))
        pairs = zip(record, varying, strict=True)
        parts, seeds = [np.stack([x] * count) if own else x for x, own in pairs], np.arange(count)
        self._check_types(results := self._interpreted(parts, seeds))
        self._script: Script | None = None
        try:
            self._script = self._recorded(record, parts, seeds, results, leaf.stored[1])
        except Exception as error:  # This uses private parts of PyTorch, which may refuse anything.
            _log.debug("%s is not replayed for records: %r", leaf.name, error.__cause__ or error)

    def __call__(self, parts: Sequence[Array], seeds: Array | None, rows: Array) -> list[Shares]:
        # `vmap` needs something that varies, even if the leaf reads nothing of a record.
        seeds = np.zeros(self._count, np.int64) if seeds is None else seeds
        with _usual_modes():
            try:
                if self._script is None:
                    tensors = self._interpreted(parts, seeds)
                else:
                    tensors = self._script(None, self._replay_inputs(parts, seeds))
            except Exception as error:
                self._name_the_cause(parts, seeds)
                raise LeafError(str(error.__cause__ or error)) from error
        arrays = [to_array(tensor)[rows] for tensor in tensors]
        results: list[Shares] = list(arrays[: len(self._pass.graph.results)])
        for position, pair in self._factors.items():
            results[position] = Outer(*(arrays[at].reshape(len(rows), -1) for at in pair))
        return results

    def _name_the_cause(self, parts: Sequence[Array], seeds: Array) -> None:
        """Raise the error that the first bad record gives alone, which has the user's line."""
        for lane, seed in enumerate(seeds):
            pairs = zip(parts, self._varying, strict=True)
            self._leaf.alone([x[lane, ...] if own else x for x, own in pairs], seed)

    def _interpreted(self, parts: Sequence[Array], seeds: Array) -> list[Tensor]:
        return self._in_lanes(self._interpreter, list(map(_placed, parts)), Lanes(seeds))

    def _in_lanes(self, interpreter: Any, parts: Sequence[Any], seeds: Any) -> list[Tensor]:
        """The results with a row for each lane. Any parts after the leaf's own vary."""
        is_shared = {at for at, is_varying in enumerate(self._varying) if not is_varying}
        values = [part if at in is_shared else Lanes(part) for at, part in enumerate(parts)]
        found = self._leaf.in_lanes(interpreter, self._pass.masks, values, seeds)
        return [rows_of(x, range(self._count)) for x in found]

    def _check_types(self, results: Sequence[Tensor]) -> None:
        for at, value in enumerate(self._pass.graph.results):
            found = results[at].dtype, results[at].shape[1:]
            if at not in self._factors and found != self._pass.specs[value]:
                raise NotImplementedError("Its result would have another type.")

    def _recorded(
        self,
        record: Sequence[Array],
        parts: Sequence[Array],
        seeds: Array,
        usual: Sequence[Tensor],
        constants: Sequence[Array],
    ) -> Script:
        """The kernels of a pass. With few lanes, `vmap` and autograd take longer than they do."""
        if obstacle := next(_keeps_from_replay(self._pass, record, constants), None):
            raise NotReplayableError(obstacle)

        def interpret(inputs: Sequence[Tensor], _: Any) -> list[Tensor]:
            masks = iter(inputs[len(parts) :])
            return self._interpreter(inputs[: len(parts)], lambda *_: next(masks).clone())

        inputs = self._replay_inputs(parts, seeds)
        with Tape(inputs) as tape:
            results = self._in_lanes(interpret, inputs[: len(parts) + len(self._pass.masks)], None)
        script = Script(tape, list(map(tape.value_of, results)))
        for one, other in zip(script(None, inputs), usual, strict=True):
            if not torch.allclose(one, other, 1e-3, 1e-5, equal_nan=True):
                raise NotReplayableError("The replay gives other results.")
        return script

    def _replay_inputs(self, parts: Sequence[Array], seeds: Array) -> list[Tensor]:
        tensors = list(map(_placed, parts))
        if self._pass.masks:
            generators = [draws.generator_for(seed, CPU) for seed in seeds]
            tensors += [layout.drawn(generators, CPU) for layout in self._pass.masks]
        return tensors + self._leaf.constants


def _placed(part: Array) -> Tensor:
    """A tensor that is laid out the same way in every call, since the kernels go by that.

    Their rounding depends on its address. And NumPy gives an axis of one any stride, from which a
    convolution would guess the order of the axes.
    """
    tensor = to_tensor(part).view(-1).view(part.shape)
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


@contextlib.contextmanager
def _usual_modes() -> Iterator[None]:
    """The caller's modes would take away gradients and change dtypes."""
    with torch.inference_mode(False), torch._C._DisableAutocast():
        yield


def _obstacles(graph: Graph) -> Iterator[str]:
    yield from rules.obstacles(graph, replaced=listed.RECURRENT)
    for op in (node.op for node in graph.nodes):
        if not (op.is_own or op.family in listed.SEPARABLE) or op.name == "where":
            yield f"{op.family}, in which one record could affect another"


def _indexes_by_mask(graph: Graph, specs: Sequence[Any]) -> bool:
    """Such an op's sizes depend on the values, so made-up ones would show too little."""
    masked = (node for node in graph.nodes if node.op.name in shapes.MASKED)
    dtypes = {specs[value].dtype for node in masked for value in node.inputs("indices")}
    return not dtypes.isdisjoint((torch.bool, torch.uint8))


def _keeps_from_replay(
    rehearsed: Pass, record: Sequence[Array], constants: Sequence[Array]
) -> Iterator[str]:
    if devices.is_accelerator():
        yield "Only a CPU replays."
    if rehearsed.masks and any(node.op.name == ops.SEED for node in rehearsed.graph.nodes):
        yield "It sets its own seed."
    yield from fitness.obstacles(rehearsed.graph, [to_tensor(x, CPU) for x in record], constants)
