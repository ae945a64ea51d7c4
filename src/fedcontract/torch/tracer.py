"""Tracing a Python function that uses PyTorch into a leaf."""

from __future__ import annotations

import traceback
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch

from fedcontract.ir.leaves import check_numeric
from fedcontract.torch import tensors
from fedcontract.torch.leaf import TorchLeaf
from fedcontract.torch.running import eager
from fedcontract.torch.stored import ops, payloads
from fedcontract.torch.stored.flow import Flow
from fedcontract.torch.stored.graphs import Graph, Node, Ref
from fedcontract.torch.tracing import stand_ins
from fedcontract.torch.tracing.inlining import Inlining, as_tensor
from fedcontract.torch.tracing.narrowing import narrowed
from fedcontract.torch.tracing.patches import patched
from fedcontract.torch.tracing.recorder import Recorder
from fedcontract.torch.tracing.samples import SAMPLES, Shapes
from fedcontract.torch.tracing.sizes import SYMBOLS
from fedcontract.torch.tracing.stand_ins import RefusalError, StandIn
from fedcontract.torch.tracing.unbinding import unbound
from fedcontract.tracing.context import use_context
from fedcontract.tracing.signatures import Definition
from fedcontract.types import containers
from fedcontract.types.algebra import FunctionType, StructType, TensorType, Type
from fedcontract.types.dtypes import STRING
from fedcontract.types.mismatch import mismatch
from fedcontract.types.parts import Array, in_containers, tensor_types
from fedcontract.types.source import Source, function_line, is_library, type_error
from fedcontract.types.values import infer_type


def trace_torch(definition: Definition) -> TorchLeaf:
    """Run a function on stand-ins, once for each way that it branches on sizes."""
    check_numeric(definition.parameter or StructType([]), definition.name, "PyTorch")
    traced: list[tuple[Graph, Sequence[Array]]] = []
    pending = list(range(len(SAMPLES)))
    result: Type | None = None
    errors = []
    while pending:
        recorder = Recorder(pending)
        try:
            graph, found = _trace(definition, recorder)
            result = found if result is None else _either(result, found)
        except Exception as error:  # It may be only these sizes that the function cannot take.
            if isinstance(error, RefusalError) and not traced:
                raise _with_line(error) from None
            errors.append(error)
            graph = _failing(recorder, error)
        traced.append((graph, recorder.constants))
        pending = sorted(recorder.parted)
    # A function that works only for a size of 1 has a fault.
    if result is None or (errors and all(x.fails or 1 in x.sample_sizes for x, _ in traced)):
        raise _with_line(errors[0])
    traced.sort(key=lambda pair: pair[0].fails)
    return TorchLeaf(
        definition.name,
        FunctionType(definition.parameter, result),
        payloads.write(traced),
        function_line(definition.function),
        lines=[[node.line for node in graph.nodes] for graph, _ in traced],
        function=lambda parts: containers.flatten(_call_on_tensors(definition, parts, None)),
    )


def gradients(scalar: Any, sources: Iterable[Any]) -> list[Any]:
    """One node of the graph, or the gradients themselves if the function runs eagerly."""
    sources = [sources] if isinstance(sources, torch.Tensor) else list(sources)
    for tensor in (scalar, *sources):
        if not isinstance(tensor, torch.Tensor):
            raise type_error(f"Expected a tensor in gradients but got {tensor!r:.100}.")
    if isinstance(scalar, StandIn):
        return stand_ins.gradients(scalar, sources)
    return eager.gradients(scalar, sources)


def manual_seed(seed: Any) -> None:
    """One node of the graph, or a seed for the global generator if the function runs eagerly."""
    if not isinstance(seed, torch.Tensor):
        raise type_error(f"Expected an int64 scalar tensor as the seed but got {seed!r:.100}.")
    if isinstance(seed, StandIn):
        seed.recorder.record(ops.SEED, {"seed": seed})
    else:
        eager.manual_seed(seed)


def are_written(given: Sequence[Any]) -> list[bool]:
    """Whether the function so far has changed each tensor: in place, by a view or by its `data`."""
    if not given or not isinstance(given[0], StandIn):
        return [False] * len(given)
    flow = Flow(given[0].recorder.graph([]))
    return [flow.is_written(x.value) or bool(x.earlier) for x in given]


def have_gradients(scalar: Any, given: Sequence[Any]) -> list[bool]:
    """Whether autograd would reach each tensor from a scalar, and so give it a `grad`."""
    if not isinstance(scalar, StandIn):
        return eager.have_gradients(scalar, given)
    forms = [[form.value for form in x.forms] for x in given]
    asked = {"scalar": Ref(scalar.value), "tensors": [Ref(x) for each in forms for x in each]}
    nodes = Flow(scalar.recorder.graph([])).differentiated(
        Node(ops.named(ops.GRADIENTS), asked, ())
    )
    reached = {scalar.value, *(value for node in nodes for value in node.carriers())}
    return [bool(reached.intersection(each)) for each in forms]


def _trace(definition: Definition, recorder: Recorder) -> tuple[Graph, Type]:
    parts = tensor_types(definition.parameter or StructType([]))
    inputs = [recorder.input(part) for part in parts]
    with patched(), recorder.recording():
        result = _call_on_tensors(definition, inputs, recorder)
        result = containers.map_structure(recorder.traced, result)
    whole = recorder.graph([tensor.value for tensor in containers.flatten(result)])
    flow = Flow(whole)
    needed = flow.needed(whole.results)
    _refuse_lost_effects(whole, flow, needed, recorder.captured)
    sample = SAMPLES[recorder.followed[0]]
    graph = attrs.evolve(
        _cheaper(whole, needed, recorder.shapes()),
        sample_sizes=[size for part in parts for size in sample.unknown_sizes(part)],
        sparse_masks=sample.sparse_masks,
    )
    return graph, _type_of(result)


def _cheaper(whole: Graph, needed: Sequence[Node], shapes: Shapes | None) -> Graph:
    """The graph of the needed nodes, rewritten to give the same with less work."""
    graph = whole.keeping(needed)
    if shapes is None:
        return graph
    kept = [*range(whole.inputs), *(value for node in needed for value in node.outputs)]
    shapes = {new: shapes[old] for new, old in enumerate(kept) if old in shapes}
    return narrowed(unbound(graph, shapes), shapes)


def _refuse_lost_effects(
    whole: Graph, flow: Flow, needed: Sequence[Node], captured: Sequence[int]
) -> None:
    for asked in (node for node in needed if node.op.name == ops.GRADIENTS):
        for lost in (x for x in flow.differentiated(asked) if x.op.name == ops.NO_BACKWARD):
            problem = "The backward of a torch.autograd.Function cannot be stored."
            way_out = (
                "Write it with plain ops: x + (x.round() - x).detach() passes the gradient on, "
                "and 2 * x.detach() - x reverses it."
            )
            stand_ins.refuse(problem, way_out, lost.line)
    outside = list(filter(flow.is_written, captured))
    for lost in (x for x in whole.nodes if outside and any(flow.sharing(x.written(), outside))):
        stand_ins.refuse_write(lost.line)


def _failing(recorder: Recorder, error: Exception) -> Graph:
    """A graph that reports an error for the sizes at which the function raised it."""
    # The later lines of a message may name the author's files.
    reason = f"{type(error).__name__}: {error}".splitlines()[0][: payloads.MAX_TEXT - 100]
    message = f"The function failed when it was traced for sizes like these, with {reason}"
    failure = Node(ops.named(ops.FAIL), {"message": message}, (), line=_line_of(error))
    whole = attrs.evolve(recorder.graph([]), nodes=[*recorder.nodes, failure])
    return whole.keeping(Flow(whole).needed([]))


def _line_of(error: Exception) -> Source | None:
    frames = traceback.walk_tb(error.__traceback__)
    own = [(x, line) for x, line in frames if not is_library(x.f_globals.get("__name__", ""))]
    return Source(own[-1][0].f_code.co_filename, own[-1][1]) if own else None


def _with_line(error: Exception) -> Exception:
    """The error for the user, with their line, which PyTorch's frames would hide."""
    if isinstance(error, RefusalError):
        return TypeError(*error.args).with_traceback(error.__traceback__)
    if (line := _line_of(error)) and str(line) not in str(error):
        error.add_note(f"  {line}")
    return error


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
        if len(first := one.shape or ()) == len(second := other.shape or ()):
            pairs = zip(first, second, strict=True)
            return TensorType(one.dtype, [x if x == y else None for x, y in pairs])
    raise TypeError(f"It returns {other} for them, but {one} for others.")


def _call_on_tensors(
    definition: Definition, parts: Sequence[Any], recorder: Recorder | None
) -> Any:
    """What a function returns, with a tensor for each number, given a tensor for each part."""
    parameter = definition.parameter
    with use_context(Inlining(recorder)):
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
    return as_tensor(leaf, declared)
