"""A stored TensorFlow graph: run by itself, or inlined into a larger graph."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import attrs
import tensorflow as tf
from google.protobuf.message import DecodeError

from fedcontract.ir.intrinsics import SEED
from fedcontract.ir.leaves import Leaf, Reach
from fedcontract.tensorflow import grappler
from fedcontract.tensorflow.data.datasets import DatasetElements, direct_reading
from fedcontract.tensorflow.data.layouts import Layout, layout_of
from fedcontract.tensorflow.data.streams import Stream
from fedcontract.tensorflow.errors import leaf_error, line_of
from fedcontract.tensorflow.records.running import over_records
from fedcontract.tensorflow.specs import BUILDING, concrete, spec_of, to_numpy, to_tensor
from fedcontract.tensorflow.stored import (
    first_values,
    graphs,
    old_memory,
    onednn,
    ops,
    reseeding,
    signature,
)
from fedcontract.tensorflow.stored.captures import refuse_python_calls
from fedcontract.types.algebra import FunctionType, SequenceType, Type
from fedcontract.types.source import Source

_OUTPUT_OPS = frozenset({"Print", "PrintV2", "WriteFile", "Save", "SaveV2"})
_CHECK_OPS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})


@attrs.frozen(eq=False, slots=False)
class TensorFlowLeaf(Leaf):
    """A GraphDef with the placeholders `arg0…` and the outputs `result0…`, one for each part.

    If it has side effects, the node `effects` waits for them.
    """

    kind: ClassVar[str] = "tensorflow"
    _is_type_safe: ClassVar[bool] = True
    line_of_node: Callable[[str], Source | None] = attrs.field(default=lambda _: None, repr=False)
    # The function as it was traced, if it can stand in for the graph. A GraphDef has no gradients
    # for inner functions, nor custom ones, so another leaf that calls this one prefers it.
    differentiable: Any = attrs.field(default=None, repr=False)
    # For a debugger: the Python function itself, from real tensors to real tensors.
    eager: Callable[[Sequence[tf.Tensor]], list[tf.Tensor]] | None = attrs.field(
        default=None, repr=False
    )
    _runners: dict[tuple[Layout | None, ...], Any] = attrs.field(
        factory=dict, init=False, repr=False
    )
    _mapped: dict[Any, Any] = attrs.field(factory=dict, init=False, repr=False)

    def graph(self) -> graphs.GraphDef:
        """A new copy of the stored graph."""
        return graphs.GraphDef.FromString(self.payload)

    @functools.cached_property
    def is_random(self) -> bool:
        return reseeding.is_random(self.graph())

    @property
    def writes_output(self) -> bool:
        """Whether the graph prints or writes a file, so that a second run would show."""
        return not self.op_names.isdisjoint(_OUTPUT_OPS)

    @property
    def has_effects(self) -> bool:
        return self.writes_output or not self.op_names.isdisjoint(_CHECK_OPS)

    @functools.cached_property
    def tag(self) -> str:
        """A mark on the names of the loaded graph's functions and of the nodes inside them."""
        return hashlib.sha256(self.payload).hexdigest()[:24]

    def verify(self) -> None:
        try:
            graph = self.graph()
            refuse_python_calls(graph, self.name)
            signature.check_nodes(graph, self.type_signature)
            reseeding.check_untouched(graph)
            self.function()
        except (DecodeError, KeyError, RecursionError, tf.errors.OpError) as error:
            raise ValueError(f"The graph of {self.name} cannot be loaded: {error}") from error

    def ops(self) -> Mapping[str, Reach]:
        return ops.ops_in(self.graph())

    def unread_parts(self) -> list[int]:
        # A search, because the loader feeds `arg0` from a tensor whose name also has that in it.
        inputs = " ".join(reference for node in self.graph().node for reference in node.input)
        read = set(re.findall(r"arg[0-9]+", inputs))
        return [position for position, name in enumerate(self._arguments) if name not in read]

    def stable_payload(self) -> bytes:
        return first_values.without_first_values(self.graph())

    def function(self) -> Any:
        """The graph as a function of the argument's parts, and then a seed if it is random."""
        with BUILDING:
            return self._function

    def inline(
        self, parts: Sequence[Any], seed: Any, *, tuned: bool = False
    ) -> Sequence[tf.Tensor]:
        """Call the graph inside another, and return a tensor for each part of the result.

        If `tuned`, it may use faster kernels, which have no gradients and must never be stored.
        """
        with BUILDING:
            function = self._tuned if tuned else self._function
        tensors = [part.variant() if isinstance(part, Stream) else part for part in parts]
        results: Sequence[tf.Tensor] = function(*tensors, *[seed] * self.is_random)
        return results

    def run(self, parts: Sequence[Any], seed: Any) -> list[Any]:
        layouts = tuple(
            layout_of(declared, [part]) if isinstance(declared, SequenceType) else None
            for declared, part in zip(self._arguments.values(), parts, strict=True)
        )
        packed = [
            x.pack([part]) if x else to_tensor(part) for x, part in zip(layouts, parts, strict=True)
        ]
        try:
            runner = self._runner(layouts)
            with grappler.calling_with(grappler.options()):
                results = runner(*packed, *([to_tensor(seed)] if self.is_random else []))
        except tf.errors.OpError as error:
            raise leaf_error(error, self.line_in(error.message) or self.source) from error
        return [_from_graph(*pair) for pair in zip(results, self._results.values(), strict=True)]

    def run_eagerly(self, parts: Sequence[Any], seed: Any) -> list[Any]:
        if self.eager is None:
            return self.run(parts, seed)
        try:
            results = self.eager(list(map(_to_graph, parts, self._arguments.values())))
        except Exception as error:
            raise leaf_error(error, line_of(error)) from error
        return list(map(_from_graph, results, self._results.values()))

    def for_records(self, varying: tuple[bool, ...], count: int) -> Any:
        with BUILDING:
            if (varying, count) not in self._mapped:
                self._mapped[varying, count] = over_records(self, varying, count)
            return self._mapped[varying, count]

    def remade(self, type_signature: FunctionType, payload: bytes) -> TensorFlowLeaf:
        """A leaf that runs in place of this one, and must never be stored."""
        return TensorFlowLeaf(self.name, type_signature, payload, self.source)

    def line_in(self, text: str) -> Source | None:
        """The user's line for the innermost of the loaded graph's nodes that a text mentions."""
        inner = re.findall(rf"\b(n\d+)_{self.tag}", text)
        top_level = re.findall(r"\bleaf/(n\d+)\b", text)
        return next(filter(None, map(self.line_of_node, [*reversed(inner), *top_level])), None)

    def __reduce__(self) -> tuple[Any, ...]:
        lines = {node.name: self.line_of_node(node.name) for node in graphs.all_nodes(self.graph())}
        fields = self.name, self.type_signature, self.payload, self.source
        return TensorFlowLeaf, (*fields, lines.get)

    @functools.cached_property
    def op_names(self) -> set[str]:
        """The kinds of op in the graph and its functions."""
        return {node.op for node in graphs.all_nodes(self.graph())}

    @functools.cached_property
    def _arguments(self) -> dict[str, Type]:
        return signature.arguments_of(self.type_signature)

    @functools.cached_property
    def _results(self) -> dict[str, Type]:
        return signature.results_of(self.type_signature)

    @functools.cached_property
    def _function(self) -> Any:
        return self.load(self.graph(), lambda _: [])

    @functools.cached_property
    def _tuned(self) -> Any:
        graph = self.graph()
        return self.load(graph, lambda _: [], "_tuned") if onednn.rewrite(graph) else self._function

    def load(
        self, graph: graphs.GraphDef, more: Callable[[tf.Graph], list[tf.Tensor]], mark: str = ""
    ) -> Any:
        """A copy of the payload as a function. It also returns what `more` adds to its graph.

        A copy whose inner functions differ from the payload's needs a `mark` for their names.
        """
        specs = {name: spec_of(part) for name, part in self._arguments.items()}
        if self.is_random:
            reseeding.reseed(graph)
            graph.node.add(name=reseeding.SEED)
            specs[reseeding.SEED] = spec_of(SEED)
        old_memory.exclude(graph)
        grappler.protect(graph)
        # All graphs share one namespace of functions, and every stored graph has an `f0`.
        graphs.rename_functions(graph, lambda name: f"{name}_{self.tag}{mark}")
        for function in graph.library.function:
            graphs.rename_inside(function, lambda name: f"{name}_{self.tag}")
        for node in graph.node:
            if node.name in specs:
                node.CopyFrom(
                    graphs.NodeDef(name=node.name, op="Identity", input=[f"fed_{node.name}:0"])
                )
                node.attr["T"].type = specs[node.name].dtype.as_datatype_enum

        def call(*tensors: tf.Tensor) -> list[tf.Tensor]:
            inputs = {f"fed_{name}:0": tensor for name, tensor in zip(specs, tensors, strict=True)}
            tf.graph_util.import_graph_def(graph, inputs, name="leaf")
            built = tf.compat.v1.get_default_graph()
            if any(node.name == graphs.EFFECTS for node in graph.node):
                built.control_outputs.append(built.get_operation_by_name(f"leaf/{graphs.EFFECTS}"))
            results = [
                signature.as_declared(built.get_tensor_by_name(f"leaf/{name}:0"), part, name)
                for name, part in self._results.items()
            ]
            return [*results, *more(built)]

        with tf.init_scope():
            return tf.compat.v1.wrap_function(call, list(specs.values()), f"leaf_{self.tag}")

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
                pairs = zip(layouts, self._arguments.values(), strict=True)
                specs = [layout.specs() if layout else spec_of(part) for layout, part in pairs]
                self._runners[layouts] = concrete(call, [*specs, *[spec_of(SEED)] * self.is_random])
            return self._runners[layouts]


def _to_graph(part: Any, declared: Type) -> tf.Tensor:
    """A part of a value as an eager tensor."""
    if not isinstance(declared, SequenceType):
        return to_tensor(part)
    layout = layout_of(declared, [part])
    return layout.unpack(layout.pack([part]), tf.constant(0, tf.int64)).variant()


def _from_graph(tensor: tf.Tensor, declared: Type) -> Any:
    """An eager tensor as a part of a value."""
    if not isinstance(declared, SequenceType):
        return to_numpy(tensor)
    reading = direct_reading(declared)
    return DatasetElements(tf.data.experimental.from_variant(tensor, reading.specs), reading)
