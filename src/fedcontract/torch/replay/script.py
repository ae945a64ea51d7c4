"""A tape as a function of PyTorch's C++ interpreter, which runs it without Python's lock.

The calls are listed in a graph. Nothing is compiled or parsed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from fedcontract.compiler.plan import last_uses
from fedcontract.torch.replay.tape import Call, NotReplayableError, Tape, Value

_NATIVE: Any = torch._C
_ATEN = torch.ops.aten
# For kernels that work element by element, the form that writes its result to its last argument.
_WRITING = {
    _ATEN.add.Tensor: _ATEN.add.out,
    _ATEN.sub.Tensor: _ATEN.sub.out,
    _ATEN.mul.Tensor: _ATEN.mul.out,
    _ATEN.div.Tensor: _ATEN.div.out,
    _ATEN.threshold_backward.default: _ATEN.threshold_backward.grad_input,
}
_NUMBERS = {  # As C++ counts them.
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}


class Script:
    """Gives some values of a tape for other inputs, and for another generator."""

    def __init__(self, tape: Tape, results: Sequence[Value]) -> None:
        graph, had_grad = _Graph(tape.inputs), None
        for call in _reusing_memory(_needed(tape.calls, results), tape.inputs, results):
            if call.with_grad != had_grad:
                graph.node("aten::set_grad_enabled", [had_grad := call.with_grad], [])
            graph.add(call)
        graph.native.registerOutput(graph.argument(list(results), _NATIVE.ListType.ofTensors()))
        self._function = _NATIVE._create_function_from_graph("step", graph.native)

    def __call__(self, generator: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
        had_grad = torch.is_grad_enabled()
        did_optimize = _NATIVE._get_graph_executor_optimize(False)  # It also sets, for this thread.
        try:
            with _NATIVE._AutoDispatchBelowADInplaceOrView():
                results: list[Tensor] = self._function(generator, *inputs)
            return results
        finally:
            _NATIVE._set_grad_enabled(had_grad)
            _NATIVE._set_graph_executor_optimize(did_optimize)


def _needed(calls: Sequence[Call], results: Sequence[Value]) -> list[Call]:
    """The calls, but for the views that nothing reads."""
    read, kept = set(results), []
    for call in reversed(calls):
        if not call.op.is_view or read.intersection(call.outputs):
            kept.append(call)
            read.update(call.reads)
    return kept[::-1]


def _reusing_memory(
    calls: Sequence[Call], inputs: Sequence[Value], results: Sequence[Value]
) -> Iterator[Call]:
    """The calls, each writing over an operand that nothing else needs, if it has one."""
    uses = [[x.memory for x in call.reads] for call in calls]
    kept = [x.memory for x in (*inputs, *results)]
    for call, ended in zip(calls, last_uses(uses, kept), strict=True):
        reads, result = call.reads, call.outputs[0] if call.outputs else None
        spare = [
            x
            for x in reads
            if x.memory in ended
            and x.fills_memory
            and result is not None
            and x.form == result.form
            and all(other is x or other.memory != x.memory for other in reads)
        ]
        if spare and call.op is _ATEN.relu.default:
            yield attrs.evolve(call, op=_ATEN.relu_.default)
        elif spare and call.op in _WRITING and len(reads) == 2:
            target = (op := _WRITING[call.op])._schema.arguments[-1].name
            yield attrs.evolve(call, op=op, arguments={**call.arguments, target: spare[0]})
        else:
            yield call


class _Graph:
    def __init__(self, inputs: Sequence[Value]) -> None:
        self.native = _NATIVE.Graph()
        self._generator = self._input(_NATIVE.OptionalType(_NATIVE._GeneratorType.get()))
        self._values: dict[object, Any] = {x: self._input(_NATIVE.TensorType.get()) for x in inputs}

    def add(self, call: Call) -> None:
        schema = call.op._schema
        arguments = [
            self.argument(call.arguments.get(x.name, x.default_value), x.type)
            for x in schema.arguments
        ]
        node = self.node(schema.name, arguments, kinds := [x.type for x in schema.returns])
        # The arguments' types chose the overload. A number in place of a tensor means the same.
        found, wanted = (str(x).replace("*, ", "") for x in (node.schema(), schema))
        with_number = wanted.replace(".Tensor(", ".Scalar(").replace("Tensor other", "Scalar other")
        if found not in (wanted, with_number):
            raise NotReplayableError(f"The interpreter would call {found} for {wanted}.")
        if kinds and isinstance(kinds[0], _NATIVE.ListType):
            kinds = [_NATIVE.TensorType.get()] * len(call.outputs)
            node = self.node("prim::ListUnpack", [node.output()], kinds)
        self._values.update(zip(call.outputs, node.outputs(), strict=False))

    def argument(self, given: Any, kind: Any) -> Any:
        if isinstance(given, Value):
            return self._values[given]
        if isinstance(given, torch.Generator):
            return self._generator
        if isinstance(given, list) and (not given or any(type(x) is Value for x in given)):
            kind = kind.getElementType() if isinstance(kind, _NATIVE.OptionalType) else kind
            items = [self.argument(x, kind.getElementType()) for x in given]
            return self.node("prim::ListConstruct", items, [kind]).output()
        is_named = isinstance(given, torch.layout | torch.memory_format)
        return self.native.insertConstant(_NUMBERS[given] if is_named else given)

    def node(self, name: str, arguments: Sequence[Any], results: Sequence[Any]) -> Any:
        inputs = [x if type(x) is _NATIVE.Value else self.argument(x, None) for x in arguments]
        node = self.native.insertNode(self.native.create(name, inputs, len(results)))
        for output, kind in zip(node.outputs(), results, strict=True):
            output.setType(kind)
        return node

    def _input(self, kind: Any) -> Any:
        return self.native.addInput().setType(kind)
