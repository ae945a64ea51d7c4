"""Calls of other computations inside a function that uses PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fedcontract.torch import manual_seed, tensors
from fedcontract.torch.leaf import TorchLeaf
from fedcontract.torch.running.eager import NotEagerError
from fedcontract.torch.stored import ops
from fedcontract.torch.stored.flow import Flow
from fedcontract.torch.stored.graphs import Graph
from fedcontract.torch.tracing.recorder import Recorder
from fedcontract.torch.tracing.sizes import on_symbols
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.context import Context
from fedcontract.types.algebra import TensorType, Type
from fedcontract.types.mismatch import expect
from fedcontract.types.parts import Array, in_containers
from fedcontract.types.source import type_error
from fedcontract.types.values import infer_type, paired_parts, to_array


class Inlining(Context):
    """Adds the ops of a called leaf to the trace, or runs its function if there is no trace."""

    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder

    def invoke(self, computation: Computation, argument: Any) -> Any:
        leaf, declared = computation.body, computation.type_signature
        if not isinstance(leaf, TorchLeaf):
            raise type_error(
                f"{leaf.name} is not a PyTorch computation, so it cannot be called inside one.",
                "Call both from a federated computation.",
            )
        given = [] if declared.parameter is None else _parts(argument, declared.parameter)
        # A seed that the leaf sets must not decide what its caller draws later, such as noise.
        resumed = torch.randint(2**63 - 1, ()) if f"torch:{ops.SEED}" in leaf.ops() else None
        if self._recorder is not None:
            results = _replay_any(self._recorder, leaf, given)
        elif leaf.function is not None:
            results = leaf.function([part.clone() for part in given])
        else:
            raise NotEagerError
        if resumed is not None:
            manual_seed(resumed)
        return in_containers(declared.result, results)


def as_tensor(value: Any, declared: TensorType) -> torch.Tensor:
    """A number or an array as a tensor of a type."""
    return tensors.to_tensor(np.array(to_array(value, declared)), tensors.CPU)


def _parts(value: Any, declared: Type) -> list[torch.Tensor]:
    return [_part(*pair) for pair in paired_parts(value, declared)]


def _part(value: Any, declared: Type) -> torch.Tensor:
    assert isinstance(declared, TensorType)
    if not isinstance(value, torch.Tensor):
        return as_tensor(value, declared)
    expect(declared, infer_type(value))
    return value


def _replay_any(recorder: Recorder, leaf: TorchLeaf, given: Sequence[Any]) -> list[Any]:
    graphs, constants = leaf.stored
    for graph in graphs:
        try:
            return _replay(recorder, graph, constants, given)
        except ops.OtherBranchError:
            continue
    raise type_error(f"{leaf.name} depends on a size in a way that was not traced for this one.")


def _replay(
    recorder: Recorder, graph: Graph, constants: Sequence[Array], given: Sequence[Any]
) -> list[Any]:
    # New values, so that the leaf neither writes to the caller's nor takes two of them for one.
    flow = Flow(graph)
    values = [
        recorder.record("clone" if flow.is_written(at) else "alias", {"self": tensor})
        for at, tensor in enumerate(given)
    ]
    for node in graph.nodes:
        op, arguments = node.op, node.given(values.__getitem__)
        if op.name == ops.CONSTANT:
            result = recorder.constant(constants[arguments["index"]])
        elif op.is_about_sizes:
            recorder.check_shapes(arguments.values())
            result = on_symbols(op, *(arguments[name] for name in op.parameters))
        else:
            with torch.set_grad_enabled(not node.no_grad):
                result = recorder.record(op.name, arguments)
        outputs = [result] if op.gives_one else list(result or ())
        if len(outputs) != len(node.outputs):
            raise ops.OtherBranchError
        values += outputs
    results = [values[value] for value in graph.results]
    return results if torch.is_grad_enabled() else [result.detach() for result in results]
