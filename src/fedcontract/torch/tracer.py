"""Tracing a Python function that uses PyTorch into a leaf."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np
import torch

from fedcontract.ir.leaves import check_local
from fedcontract.torch import tensors
from fedcontract.torch.leaf import TorchLeaf
from fedcontract.torch.running import draws
from fedcontract.torch.running.interpreter import differentiate
from fedcontract.torch.stored import ops, payloads
from fedcontract.torch.stored.flow import Flow
from fedcontract.torch.stored.graphs import Graph, Node, Ref
from fedcontract.torch.stored.shapes import Spec
from fedcontract.torch.tracing.patches import patched
from fedcontract.torch.tracing.recorder import Recorder
from fedcontract.torch.tracing.sizes import SYMBOLS
from fedcontract.torch.tracing.stand_ins import RefusalError, StandIn
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.context import Context, use_context
from fedcontract.tracing.signatures import Definition
from fedcontract.types import containers
from fedcontract.types.algebra import FunctionType, StructType, TensorType, Type
from fedcontract.types.dtypes import STRING
from fedcontract.types.mismatch import expect, mismatch
from fedcontract.types.parts import Array, in_containers, part_types, tensor_types
from fedcontract.types.source import explain, function_line, type_error
from fedcontract.types.values import infer_type, struct_members, to_array

# In each sample, the size of an unknown first axis, and that of any other unknown axis.
_SAMPLES = ((4, 6), (7, 7), (4, 64), (960, 960), (1, 7), (7, 1), (1, 1))


def trace_torch(definition: Definition) -> TorchLeaf:
    """Run a function on stand-ins, once for each way that it branches on sizes."""
    _check_parameter(definition.parameter or StructType([]), definition.name)
    constants: list[Array] = []
    graphs: list[Graph] = []
    pending = list(range(len(_SAMPLES)))
    result: Type | None = None
    errors = []
    while pending:
        recorder = Recorder(len(_SAMPLES), pending, constants)
        try:
            graph, found = _trace(definition, recorder)
            result = found if result is None else _either(result, found)
            graphs.append(graph)
        except RefusalError:
            if not graphs:
                raise
        except Exception as error:  # The function itself refuses these sizes.
            errors.append(error)
        pending = sorted(recorder.parted)
    if result is None:
        raise errors[0]
    return TorchLeaf(
        definition.name,
        FunctionType(definition.parameter, result),
        payloads.write(graphs, constants),
        function_line(definition.function),
        lines=[[node.line for node in graph.nodes] for graph in graphs],
        function=functools.partial(_call_on_tensors, definition),
    )


def gradients(scalar: Any, sources: Iterable[Any]) -> list[Any]:
    """One node of the graph, or the gradients themselves if the function runs eagerly."""
    sources = [sources] if isinstance(sources, torch.Tensor) else list(sources)
    for tensor in (scalar, *sources):
        if not isinstance(tensor, torch.Tensor):
            raise type_error(f"Expected a tensor in gradients but got {tensor!r:.100}.")
    if not isinstance(scalar, StandIn):
        return list(differentiate(scalar, sources, keep=True, nest=True))
    forms = [_forms(scalar.recorder.traced(source)) for source in sources]
    given = {"scalar": scalar, "tensors": [form for each in forms for form in each]}
    found = iter(scalar.recorder.record(ops.GRADIENTS, given))
    return [functools.reduce(torch.add, itertools.islice(found, len(each))) for each in forms]


def manual_seed(seed: Any) -> None:
    """One node of the graph, or a seed for the global generator if the function runs eagerly."""
    if not isinstance(seed, torch.Tensor):
        raise type_error(f"Expected an int64 scalar tensor as the seed but got {seed!r:.100}.")
    if isinstance(seed, StandIn):
        seed.recorder.record(ops.SEED, {"seed": seed})
    else:
        draws.seed_globally(seed)


def are_written(stand_ins: Sequence[Any]) -> list[bool]:
    """Whether the function so far has changed each tensor: in place, by a view or by its `data`."""
    if not stand_ins:
        return []
    flow = Flow(stand_ins[0].recorder.graph([]))
    return [flow.is_written(x.value) or bool(x.earlier) for x in stand_ins]


def have_gradients(scalar: Any, stand_ins: Sequence[Any]) -> list[bool]:
    """Whether autograd would reach each tensor from a scalar, and so give it a `grad`."""
    forms = [[form.value for form in _forms(x)] for x in stand_ins]
    given = {"scalar": Ref(scalar.value), "tensors": [Ref(x) for each in forms for x in each]}
    nodes = Flow(scalar.recorder.graph([])).differentiated(
        Node(ops.named(ops.GRADIENTS), given, ())
    )
    reached = {scalar.value, *(value for node in nodes for value in node.carriers())}
    return [bool(reached.intersection(each)) for each in forms]


def _forms(tensor: StandIn) -> list[StandIn]:
    return [*tensor.earlier, tensor]


def _check_parameter(parameter: Type, name: str) -> None:
    check_local(parameter, name)
    for part in part_types(parameter):
        if not isinstance(part, TensorType):
            way_out = "Take one element, and apply it with sequence_reduce or sequence_map."
        elif part.dtype == STRING:
            way_out = "PyTorch has no strings. Encode them as numbers first."
        elif part.shape is None:
            way_out = "Give its rank, as in [None, None]."
        else:
            continue
        raise type_error(f"The PyTorch computation {name} cannot take {part}.", way_out)


def _trace(definition: Definition, recorder: Recorder) -> tuple[Graph, Type]:
    parts = tensor_types(definition.parameter or StructType([]))
    inputs = [recorder.input(dict(enumerate(_specs(part)))) for part in parts]
    with patched(), recorder.recording():
        result = containers.map_structure(recorder.traced, _call_on_tensors(definition, inputs))
    whole = recorder.graph([tensor.value for tensor in containers.flatten(result)])
    flow = Flow(whole)
    needed = flow.needed(whole.results)
    for node in needed:
        if node.op.name == ops.GRADIENTS and recorder.opaque:
            for lost in filter(recorder.opaque.__contains__, flow.differentiated(node)):
                problem = "The backward of a torch.autograd.Function cannot be stored."
                way_out = "Write it with plain ops, as in x + (x.round() - x).detach()."
                raise RefusalError(explain(problem, way_out, lost.line))
    sample = _SAMPLES[recorder.followed[0]]
    sizes = [sample[axis > 0] for x in parts for axis, n in enumerate(x.shape or ()) if n is None]
    return attrs.evolve(whole.keeping(needed), sample_sizes=sizes), _type_of(result)


def _specs(part: TensorType) -> Iterable[Spec]:
    for sample in _SAMPLES:
        shape = (sample[axis > 0] if n is None else n for axis, n in enumerate(part.shape or ()))
        yield Spec(tensors.torch_dtype(part.dtype), tuple(shape))


def _type_of(value: Any) -> Type:
    if (fields := containers.fields_of(value)) is not None:
        members = [(name, _type_of(member)) for name, member in fields]
        return StructType(members, containers.container_of(value))
    sizes = value.sizes if isinstance(value, StandIn) else value.shape
    shape = [size if isinstance(size, int) else None for size in sizes]
    return TensorType(tensors.numpy_dtype(value.dtype), shape)


def _either(one: Type, other: Type) -> Type:
    """The type of both, in which the sizes that differ are unknown."""
    if isinstance(one, StructType) and isinstance(other, StructType):
        if one.field_names == other.field_names:
            members = zip(one.field_names, map(_either, one, other), strict=True)
            return StructType(list(members), one.python_container)
    elif isinstance(one, TensorType) and isinstance(other, TensorType) and one.dtype == other.dtype:
        pairs = zip(one.shape or (), other.shape or (), strict=True)
        return TensorType(one.dtype, [x if x == y else None for x, y in pairs])
    raise mismatch(one, other, "for other sizes")


def _call_on_tensors(definition: Definition, parts: Sequence[Any]) -> Any:
    """What a function returns, with a tensor for each number, given a tensor for each part."""
    parameter = definition.parameter
    with use_context(_Inlining()):
        result = definition.call(None if parameter is None else in_containers(parameter, parts))
    return containers.map_structure(lambda leaf: _returned(leaf, definition.name), result)


def _returned(leaf: Any, name: str) -> torch.Tensor:
    if leaf is None:
        raise type_error(f"{name} returns None.", "Return a value, or () for nothing.")
    if isinstance(leaf, torch.Tensor):
        return leaf
    is_size = isinstance(leaf, SYMBOLS)
    declared = infer_type(leaf.node.hint if is_size else leaf)
    if not isinstance(declared, TensorType) or declared.dtype == STRING:
        raise mismatch("of a tensor of numbers", declared, f"as the result of {name}")
    if is_size:
        return torch.full((), leaf, dtype=tensors.torch_dtype(declared.dtype))
    return _constant(leaf, declared)


def _constant(value: Any, declared: TensorType) -> torch.Tensor:
    return tensors.to_tensor(np.array(to_array(value, declared)))


def _parts(value: Any, declared: Type) -> list[torch.Tensor]:
    """A tensor for each part of a call's argument."""
    if isinstance(declared, StructType):
        pairs = zip(struct_members(value, declared), declared, strict=True)
        return [part for member, wanted in pairs for part in _parts(member, wanted)]
    assert isinstance(declared, TensorType)
    if not isinstance(value, torch.Tensor):
        return [_constant(value, declared)]
    expect(declared, _type_of(value))
    return [value]


class _Inlining(Context):
    """Calls of computations while a PyTorch function is being traced."""

    def invoke(self, computation: Computation, argument: Any) -> Any:
        leaf, declared = computation.body, computation.type_signature
        if not isinstance(leaf, TorchLeaf) or leaf.function is None:
            raise type_error(
                f"{leaf.name} is not a PyTorch computation, so it cannot be called inside one.",
                "Call both from a federated computation.",
            )
        parts = [] if declared.parameter is None else _parts(argument, declared.parameter)
        return leaf.function([part.clone() for part in parts])
