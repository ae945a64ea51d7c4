"""A stored TensorFlow graph: run by itself, or inlined into a larger graph."""

from __future__ import annotations

import functools
import hashlib
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import attrs
import tensorflow as tf
from google.protobuf.message import DecodeError

from fedcontract.ir.failures import LeafError
from fedcontract.ir.intrinsics import SEED
from fedcontract.ir.leaves import Leaf
from fedcontract.tensorflow import graphs, reseeding
from fedcontract.tensorflow.captures import refuse_python_calls
from fedcontract.tensorflow.datasets import DatasetElements, direct_reading
from fedcontract.tensorflow.layouts import Layout, layout_of
from fedcontract.tensorflow.specs import concrete, spec_of, to_numpy, to_tensor
from fedcontract.tensorflow.streams import Stream
from fedcontract.types.algebra import SequenceType, Type
from fedcontract.types.parts import part_types
from fedcontract.types.source import Source

# Building graphs is not safe from several threads at once.
BUILDING = threading.RLock()


@attrs.frozen(eq=False, slots=False)
class TensorFlowLeaf(Leaf):
    """A GraphDef with the placeholders `arg0…` and the outputs `result0…`, one for each part."""

    kind: ClassVar[str] = "tensorflow"
    line_of_node: Callable[[str], Source | None] | None = attrs.field(default=None, repr=False)
    _runners: dict[tuple[Layout | None, ...], Any] = attrs.field(
        factory=dict, init=False, repr=False
    )

    @functools.cached_property
    def is_random(self) -> bool:
        return reseeding.is_random(graphs.GraphDef.FromString(self.payload))

    def verify(self) -> None:
        try:
            refuse_python_calls(graphs.GraphDef.FromString(self.payload), self.name)
            self.function()
        except (DecodeError, KeyError, RecursionError, tf.errors.OpError) as error:
            raise ValueError(f"The graph of {self.name} cannot be loaded: {error}") from error

    def function(self) -> Any:
        """The graph as a function of the argument's parts, and then a seed if it is random."""
        with BUILDING:
            return self._function

    def inline(self, parts: Sequence[Any], seed: Any) -> Sequence[tf.Tensor]:
        """Call the graph inside another, and return a tensor for each part of the result."""
        tensors = [part.variant() if isinstance(part, Stream) else part for part in parts]
        results: Sequence[tf.Tensor] = self.function()(*tensors, *[seed] * self.is_random)
        return results

    def run(self, parts: Sequence[Any], seed: Any) -> list[Any]:
        layouts = tuple(
            layout_of(declared, [part]) if isinstance(declared, SequenceType) else None
            for declared, part in zip(self._parameters, parts, strict=True)
        )
        packed = [
            x.pack([part]) if x else to_tensor(part) for x, part in zip(layouts, parts, strict=True)
        ]
        try:
            results = self._runner(layouts)(*packed, *([to_tensor(seed)] if self.is_random else []))
        except tf.errors.OpError as error:
            raise LeafError(self._explain(error)) from error
        return [_from_graph(*pair) for pair in zip(results, self._results, strict=True)]

    @functools.cached_property
    def _parameters(self) -> list[Type]:
        parameter = self.type_signature.parameter
        return [] if parameter is None else part_types(parameter)

    @functools.cached_property
    def _results(self) -> list[Type]:
        return part_types(self.type_signature.result)

    @functools.cached_property
    def _function(self) -> Any:
        graph = graphs.GraphDef.FromString(self.payload)
        specs = {f"arg{index}": spec_of(part) for index, part in enumerate(self._parameters)}
        if self.is_random:
            reseeding.reseed(graph)
            graph.node.add(name=reseeding.SEED)
            specs[reseeding.SEED] = spec_of(SEED)
        # All graphs share one namespace of functions, and every stored graph has an `f0`.
        digest = hashlib.sha256(self.payload).hexdigest()[:24]
        graphs.rename_functions(graph, lambda name: f"{name}_{digest}")
        for node in graph.node:
            if node.name in specs:
                node.CopyFrom(
                    graphs.NodeDef(name=node.name, op="Identity", input=[f"fed_{node.name}:0"])
                )
                node.attr["T"].type = specs[node.name].dtype.as_datatype_enum

        def call(*tensors: tf.Tensor) -> list[tf.Tensor]:
            inputs = {f"fed_{name}:0": tensor for name, tensor in zip(specs, tensors, strict=True)}
            names = [f"result{index}:0" for index in range(len(self._results))]
            results = tf.graph_util.import_graph_def(graph, inputs, names, name="leaf") or []
            return [_as_declared(*pair) for pair in zip(results, self._results, strict=True)]

        with tf.init_scope():
            return tf.compat.v1.wrap_function(call, list(specs.values()))

    def _runner(self, layouts: tuple[Layout | None, ...]) -> Any:
        if not any(layouts):
            return self.function()

        def call(*packed: Any) -> Sequence[tf.Tensor]:
            first = tf.constant(0, tf.int64)
            parts = [
                x.unpack(part, first) if x else part
                for x, part in zip(layouts, packed, strict=False)
            ]
            return self.inline(parts, packed[-1])

        with BUILDING:
            if layouts not in self._runners:
                pairs = zip(layouts, self._parameters, strict=True)
                specs = [layout.specs() if layout else spec_of(part) for layout, part in pairs]
                self._runners[layouts] = concrete(call, [*specs, *[spec_of(SEED)] * self.is_random])
            return self._runners[layouts]

    def _explain(self, error: tf.errors.OpError) -> str:
        """TensorFlow's error without the generated names, and with the line that made the op."""
        text = re.sub(
            r"(?s)Graph execution error:.*?\n\n(?=[^\s(])(?!Detected at)",
            "",
            error.message,
            count=1,
        )
        text = re.split(r"\s*\[\[|\s*\[Op:", re.sub(r"\{\{[^}]*\}\} ?", "", text))[0].strip()
        nodes = re.findall(r"leaf/(n\d+|result\d+)\b|\b(n\d+)\}\}", error.message)
        lines = [self.line_of_node(a or b) for a, b in nodes] if self.line_of_node else []
        line = next(filter(None, lines), self.source)
        return f"{type(error).__name__}: {text}" + (f"\n  {line}" if line else "")


LEAF = TensorFlowLeaf


def _as_declared(tensor: tf.Tensor, declared: Type) -> tf.Tensor:
    spec = spec_of(declared)
    if not spec.is_compatible_with(tensor):
        raise TypeError(
            f"Expected type {declared} but got {tensor.dtype.name}{tensor.shape} from a graph."
        )
    return tf.ensure_shape(tensor, spec.shape)


def _from_graph(tensor: tf.Tensor, declared: Type) -> Any:
    if not isinstance(declared, SequenceType):
        return to_numpy(tensor)
    reading = direct_reading(declared)
    return DatasetElements(tf.data.experimental.from_variant(tensor, reading.specs), reading)
