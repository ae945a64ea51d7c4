"""A graph as a list of calls. Every choice is made once, so that a run only makes the calls."""

from __future__ import annotations

import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from fedcontract.torch import devices
from fedcontract.torch.running import bounds, draws
from fedcontract.torch.stored import conditions, listed, ops
from fedcontract.torch.stored.flow import Flow
from fedcontract.torch.stored.graphs import Graph, Node, Ref

Tensor = torch.Tensor

# cuDNN copies a recurrent layer's weights into one block. They are new at each step, so it must.
warnings.filterwarnings("ignore", "RNN module weights are not part", module=r"fedcontract\.")


class NodeError(Exception):
    """The node at a position in its graph failed. The reason is the `__cause__`."""

    def __init__(self, position: int) -> None:
        self.position = position


@attrs.define
class _Step:
    """`function` takes the values in some slots, and gives that of one slot or of a slice."""

    function: Callable[..., Any]
    reads: Sequence[int]
    target: int | slice
    position: int
    with_grad: bool


class Interpreter:
    """Runs one graph. A run has a list of slots: the graph's values, and then its literals."""

    def __init__(self, graph: Graph, constants: Sequence[Tensor], device: torch.device) -> None:
        self._graph, self._constants, self._device = graph, constants, device
        self._flow = Flow(graph)
        self._slots: list[Any] = [None] * graph.size
        self._generator, self._borrowed = self._slot(None), self._slot(None)
        self._gradients = [node for node in graph.nodes if node.op.name == ops.GRADIENTS]
        self._sources = {value for node in self._gradients for value in node.inputs("tensors")}
        self._nested = {x for node in self._gradients for x in self._flow.differentiated(node)}
        self._steps: list[_Step] = []
        self._position, self._with_grad = 0, False
        for value in range(graph.inputs):
            self._prepare(value, is_shared=True)
        last = graph.nodes.index(self._gradients[-1]) if self._gradients else -1
        for self._position, node in enumerate(graph.nodes):
            self._with_grad = self._position < last and not node.no_grad
            self._add(node)
        stored = [x.outputs[0] for x in graph.nodes if x.op.name == ops.CONSTANT]
        is_stored = self._flow.sharing(graph.results, stored)
        for value in dict.fromkeys(itertools.compress(graph.results, is_stored)):
            self._step(Tensor.clone, [value], value)
        self.returns_inputs = self._flow.sharing(graph.results, range(graph.inputs))
        self._writes = any(node.written() for node in graph.nodes)
        self._calls = self._finished()

    def __call__(self, inputs: Sequence[Tensor], generator: Any) -> list[Tensor]:
        if torch.is_inference_mode_enabled() or torch._C._is_any_autocast_enabled():
            # The caller's modes would take away gradients and change dtypes.
            with torch.inference_mode(False), torch._C._DisableAutocast():
                return self._run([x.clone() if x.is_inference() else x for x in inputs], generator)
        return self._run(inputs, generator)

    def _run(self, inputs: Sequence[Tensor], generator: Any) -> list[Tensor]:
        slots = self._slots.copy()
        if self._writes:
            slots[self._borrowed] = set(map(_memory, itertools.chain(inputs, self._constants)))
        slots[: len(inputs)], slots[self._generator] = inputs, generator
        set_grad, had_grad, position = torch._C._set_grad_enabled, torch.is_grad_enabled(), 0
        set_grad(False)
        try:
            for function, fetch, target, dead, grad, position in self._calls:  # noqa: B007
                if grad is not None:
                    set_grad(grad)
                slots[target] = function(*fetch(slots))
                for slot in dead:
                    slots[slot] = None
        except Exception as error:
            raise NodeError(position) from error
        finally:
            set_grad(had_grad)
        results = [slots[value] for value in self._graph.results]
        return [x.detach() if x.requires_grad else x for x in results]

    def _slot(self, literal: Any) -> int:
        self._slots.append(literal)
        return len(self._slots) - 1

    def _step(self, function: Any, reads: Sequence[int], target: int | slice) -> None:
        self._steps.append(_Step(function, reads, target, self._position, self._with_grad))

    def _slot_of(self, argument: Any) -> int:
        if isinstance(argument, Ref):
            return argument.value
        if isinstance(argument, list) and any(isinstance(item, Ref) for item in argument):
            self._step(_listed, list(map(self._slot_of, argument)), slot := self._slot(None))
            return slot
        return self._slot(argument)

    def _prepare(self, value: int, *, is_shared: bool) -> None:
        """Copy a new value if it is another's and will be written, and watch it for gradients."""
        if is_shared and self._flow.is_written(value):
            self._step(Tensor.clone, [value], value)
        if value in self._sources:
            self._step(_watched, [value], value)

    def _add(self, node: Node) -> None:
        for value in node.written():
            self._step(_own, [value, self._borrowed], value)
        # A write makes a new value to take gradients for, since autograd refuses to follow it.
        renewed = self._sources.intersection(node.written() if self._with_grad else ())
        for value in renewed:
            self._step(_unwatched, [value], value)
        self._add_call(node)
        for value in renewed:
            self._step(_watched, [value], value)

    def _add_call(self, node: Node) -> None:
        op, outputs = node.op, node.outputs
        if op.name == ops.CONSTANT:
            self._slots[outputs[0]] = self._constants[node.arguments["index"]]
        elif op.name == ops.SEED:
            reseed = functools.partial(draws.generator_for, device=self._device)
            self._step(reseed, node.inputs(), self._generator)
        else:
            function, reads = self._call_of(node)
            if op.gives_one:
                self._step(function, reads, outputs[0])
            else:
                start = outputs[0] if outputs else 0
                counted = functools.partial(_counted, function, len(outputs))
                self._step(counted, reads, slice(start, start + len(outputs)))
        for value in outputs:
            # Autograd may give one tensor as two gradients.
            self._prepare(value, is_shared=op.name in (ops.CONSTANT, ops.GRADIENTS))

    def _call_of(self, node: Node) -> tuple[Callable[..., Any], list[int]]:
        op, function = node.op, node.op.function
        given = {**node.arguments, **op.supplied(self._device)}
        if op.name == ops.GRADIENTS:
            keep = node is not self._gradients[-1]
            function = functools.partial(differentiate, keep=keep, nest=node in self._nested)
        elif op.draws(node.arguments):
            function, given["generator"] = draws.seeded(op), Ref(self._generator)
        elif op.family in listed.RECURRENT and self._with_grad and self._device.type == "cuda":
            given |= {"train": True, "dropout": 0.0}  # Else cuDNN would refuse to go back.
        positional = [name for name, x in op.parameters.items() if not x.kwarg_only]
        reads = [self._slot_of(given.pop(name, op.defaults.get(name))) for name in positional]
        for kind in [bounds, conditions] if devices.is_accelerator() else [conditions]:
            if kind.applies_to(op):
                check, fixed = functools.partial(kind.check, op), {**op.defaults, **node.arguments}
                function = functools.partial(_checked, function, check, positional, fixed)
        if varying := [name for name in given if name == "generator" or node.inputs(name)]:
            reads += [self._slot_of(given.pop(name)) for name in varying]
            function = functools.partial(_by_keyword, function, varying)
        return functools.partial(function, **given) if given else function, reads

    def _finished(self) -> list[tuple[Any, ...]]:
        """The steps as tuples, each with the slots that nothing reads after it."""
        live, calls = set(self._graph.results), []
        for at, step in reversed(list(enumerate(self._steps))):
            target = step.target
            made = [target] if isinstance(target, int) else range(target.start, target.stop)
            used = {*step.reads, *made}
            dead = [x for x in used - live if x in made or self._slots[x] is None]
            live |= used
            had_grad = at > 0 and self._steps[at - 1].with_grad
            grad = None if step.with_grad == had_grad else step.with_grad
            calls.append((step.function, _fetcher(step.reads), target, dead, grad, step.position))
        return calls[::-1]


def differentiate(
    scalar: Tensor, tensors: Sequence[Tensor], *, keep: bool, nest: bool
) -> Sequence[Tensor]:
    """The gradients. `keep` lets others go back the same way, and `nest` through these too."""
    found: Sequence[Tensor | None] = [None] * len(tensors)
    if scalar.requires_grad and tensors:
        found = torch.autograd.grad(scalar, tensors, None, keep, nest, allow_unused=True)
    return [
        torch.zeros_like(tensor)
        if slope is None
        else slope.to_dense()
        if slope.is_sparse
        else slope
        for tensor, slope in zip(tensors, found, strict=True)
    ]


def _memory(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _own(tensor: Tensor, borrowed: set[int]) -> Tensor:
    """A last defence, in case an op returns its argument and neither its schema nor we know it."""
    if _memory(tensor) in borrowed:
        raise ValueError("It would write to an argument of the leaf. Clone the tensor first.")
    return tensor


def _unwatched(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.is_leaf else tensor


def _watched(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else tensor.detach().requires_grad_()


def _listed(*items: Any) -> list[Any]:
    return list(items)


def _checked(
    function: Any, check: Any, names: Sequence[str], fixed: Any, /, *arguments: Any, **named: Any
) -> Any:
    check(fixed | dict(zip(names, arguments, strict=True)) | named)
    return function(*arguments, **named)


def _counted(function: Callable[..., Any], count: int, *arguments: Any) -> Any:
    if len(outputs := function(*arguments)) != count:
        raise ops.OtherBranchError
    return outputs


def _by_keyword(function: Any, names: Sequence[str], *arguments: Any, **fixed: Any) -> Any:
    first = len(arguments) - len(names)
    return function(*arguments[:first], **dict(zip(names, arguments[first:], strict=True)), **fixed)


def _fetcher(reads: Sequence[int]) -> Callable[[list[Any]], Any]:
    if len(reads) > 1:
        return operator.itemgetter(*reads)
    return operator.itemgetter(slice(reads[0], reads[0] + 1) if reads else slice(0))
