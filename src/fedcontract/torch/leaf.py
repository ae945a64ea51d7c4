"""A stored PyTorch function: checked against its type, and run by itself."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import attrs
import torch

from fedcontract.compiler.profiling import note
from fedcontract.ir.failures import LeafError
from fedcontract.ir.leaves import Leaf, Reach
from fedcontract.torch import devices, tensors
from fedcontract.torch.lanes import records
from fedcontract.torch.replay import fitness
from fedcontract.torch.running import draws, eager, repeating
from fedcontract.torch.running.interpreter import Interpreter, NodeError
from fedcontract.torch.stored import ops, payloads, shapes
from fedcontract.torch.stored.graphs import Graph
from fedcontract.torch.stored.listed import REFUSED
from fedcontract.types.algebra import StructType, TensorType, Type
from fedcontract.types.parts import Array, part_types
from fedcontract.types.source import Source


@attrs.frozen(eq=False, slots=False)
class TorchLeaf(Leaf):
    """Graphs of ATen ops, with an argument and a result for each part.

    A leaf that was traced here keeps its `function` of the parts, and the `lines` of its nodes.
    If that function would hold too much memory, it has a way to `retrace` itself instead.
    """

    kind: ClassVar[str] = "torch"
    _is_type_safe: ClassVar[bool] = True  # `call` checks its results.
    lines: Sequence[Sequence[Source | None]] = attrs.field(default=(), repr=False)
    function: Any = attrs.field(default=None, repr=False)
    retrace: Callable[[], TorchLeaf] | None = attrs.field(default=None, repr=False)

    @functools.cached_property
    def stored(self) -> tuple[list[Graph], list[Array]]:
        """The graphs and the constants in the payload."""
        return payloads.read(self.payload, len(self._parameters))

    def verify(self) -> None:
        graphs, constants = self.stored
        if graphs[0].fails:
            raise ValueError(f"The first graph of {self.name} gives no result.")
        declared = f"{self.name} is declared as {self.type_signature}"
        for graph in (x for x in graphs if not x.fails):
            if len(graph.results) != len(self._results):
                raise TypeError(f"{declared}, but its graph gives {len(graph.results):,} tensors.")
            found = shapes.results_of(graph, self._parameters, constants)
            if not all(map(_fits, found, self._results)):
                given = StructType(list(map(_type_of, found)))
                raise TypeError(f"{declared}, but its graph gives {given}.")

    def ops(self) -> Mapping[str, Reach]:
        listed, others = dict[str, Reach](), dict[str, Reach]()
        for name in sorted(payloads.op_names(self.payload)):
            if op := ops.find(name):
                listed[f"torch:{op.family}"] = "pure"
            else:
                others[f"torch:{name}"] = REFUSED.get(ops.family_of(name), "unknown")
        return listed | others

    @functools.cached_property
    def is_random(self) -> bool:
        return not self._is_listed or any(graph.needs_seed for graph in self.stored[0])

    def unread_parts(self) -> list[int]:
        if not self._is_listed:
            return []
        graphs = self.stored[0]
        read = {value for graph in graphs for node in graph.nodes for value in node.inputs()}
        read.update(value for graph in graphs for value in graph.results)
        return [at for at in range(len(self._parameters)) if at not in read]

    def run(self, parts: Sequence[Any], seed: Any) -> list[Any]:
        results = self.call([tensors.to_tensor(part) for part in parts], seed)
        return [
            tensors.to_array(result.clone() if is_shared else result.contiguous())
            for result, is_shared in zip(results, self._returns_inputs, strict=True)
        ]

    def run_eagerly(self, parts: Sequence[Any], seed: Any) -> list[Any]:
        # By now the user's code may give another graph, as when it reads a loop's variable.
        if self.retrace is not None and (again := self.retrace()).payload == self.payload:
            return again.run_eagerly(parts, seed)
        if self.function is not None:
            with contextlib.suppress(eager.NotEagerError):
                return eager.run(self.function, self.stored[0], parts, seed)
        return self.run(parts, seed)

    @property
    def records_at_once(self) -> int:
        return records.lanes()

    def for_records(self, varying: tuple[bool, ...], count: int) -> records.RecordLeaf | None:
        key = varying, count, devices.is_accelerator(), fitness.settings()
        if key not in self._for_records:
            self._for_records[key] = records.mapped_leaf(self, self._parameters, varying, count)
        if isinstance(found := self._for_records[key], str):
            note(f"not vectorized: {self.name} runs record by record. {found}")
            return None
        return found

    def call(self, inputs: Sequence[torch.Tensor], seed: Any) -> list[torch.Tensor]:
        """Like `run`, on tensors of the leaves' device. A result may share an input's memory."""
        return self.graph_and_results(inputs, seed)[1]

    def graph_and_results(
        self, inputs: Sequence[torch.Tensor], seed: Any
    ) -> tuple[Graph, list[torch.Tensor]]:
        """The graph that was traced for the inputs' sizes, and what `call` gives."""
        branch = None
        for number, interpreter in enumerate(self._interpreters):
            generator = draws.generator_for(seed, devices.device()) if self.is_random else None
            try:
                with self.repeatably():
                    results = interpreter(inputs, generator)
                return self.stored[0][number], self.checked_tensors(results)
            except NodeError as error:
                if self._kernels.make_do(cause := error.__cause__):
                    return self.graph_and_results(inputs, seed)
                line = (self.lines and self.lines[number][error.position]) or self.source
                if not isinstance(cause, ops.OtherBranchError):
                    op = self.stored[0][number].nodes[error.position].op
                    problem = str(cause) if op.is_own else f"{op.family}: {cause}"
                    raise LeafError(f"{problem}\n  {line or ''}".rstrip()) from cause
                branch = branch or line
        pairs = zip(inputs, self._parameters, strict=True)
        sizes = ", ".join(str(list(x.shape)) for x, (_, shape) in pairs if None in shape)
        problem = f"{self.name} branches on a size, and was not traced for the shapes {sizes}."
        way_out = "Declare the size, or choose with torch.where."
        raise LeafError("\n  ".join(map(str, filter(None, (problem, branch, way_out)))))

    def repeatably(self) -> contextlib.AbstractContextManager[None]:
        """The context in which this leaf's graphs must run."""
        return self._kernels.chosen() if devices.is_accelerator() else contextlib.nullcontext()

    def __reduce__(self) -> tuple[Any, ...]:
        return TorchLeaf, (self.name, self.type_signature, self.payload, self.source, self.lines)

    @functools.cached_property
    def _for_records(self) -> dict[object, records.RecordLeaf | str]:
        return {}

    @functools.cached_property
    def _kernels(self) -> repeating.Kernels:
        return repeating.Kernels()

    @functools.cached_property
    def _is_listed(self) -> bool:
        """Whether the graphs can be read. The audit reports on a leaf even if they cannot."""
        return set(self.ops().values()) <= {"pure"}

    @functools.cached_property
    def _parameters(self) -> list[tuple[torch.dtype, Any]]:
        return _declared(self.type_signature.parameter or StructType([]))

    @functools.cached_property
    def _results(self) -> list[tuple[torch.dtype, Any]]:
        return _declared(self.type_signature.result)

    @functools.cached_property
    def _interpreters(self) -> list[Interpreter]:
        graphs, arrays = self.stored
        with torch.inference_mode(False):
            constants = [tensors.to_tensor(array) for array in arrays]
        return [Interpreter(graph, constants, devices.device()) for graph in graphs]

    @functools.cached_property
    def _returns_inputs(self) -> list[bool]:
        flags = (x.returns_inputs for x in self._interpreters)
        return list(map(any, itertools.zip_longest(*flags)))

    def checked_tensors(self, results: list[torch.Tensor]) -> list[torch.Tensor]:
        """The results of a graph, or a `LeafError` if they lack the declared types."""
        for result, declared in zip(results, self._results, strict=True):
            if not _fits(result, declared):
                wanted = TensorType(tensors.numpy_dtype(declared[0]), declared[1])
                raise LeafError(f"{self.name} gave {_type_of(result)} in place of {wanted}.")
        return results


def _declared(whole: Type) -> list[tuple[torch.dtype, Any]]:
    found = []
    for part in part_types(whole):
        if not isinstance(part, TensorType) or part.shape is None:
            raise TypeError(f"A PyTorch leaf cannot take or return {part}.")
        if len(part.shape) > payloads.MAX_RANK:
            raise TypeError(
                f"A PyTorch leaf's tensors have at most {payloads.MAX_RANK} dimensions."
            )
        found.append((tensors.torch_dtype(part.dtype), tuple(part.shape)))
    return found


def _fits(tensor: Any, declared: tuple[torch.dtype, Any]) -> bool:
    dtype, shape = declared
    return tensor.dtype == dtype and (
        (found := tensor.shape) == shape
        or (
            len(found) == len(shape)
            and all(size in (None, actual) for size, actual in zip(shape, found, strict=True))
        )
    )


def _type_of(tensor: Any) -> TensorType:
    return TensorType(tensors.numpy_dtype(tensor.dtype), tuple(tensor.shape))
