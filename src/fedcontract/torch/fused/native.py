"""A network's pass as one call, during which other threads have the interpreter's lock.

Most ops are so short that threads which call them from Python mostly wait for each other. So the
calls are listed in a graph for PyTorch's C++ interpreter. Nothing is compiled or parsed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedcontract.torch.leaf import TorchLeaf
from fedcontract.torch.running import draws
from fedcontract.torch.stored import conditions, ops
from fedcontract.torch.stored.graphs import Graph, Node, Ref
from fedcontract.torch.tensors import CPU, to_tensor
from fedcontract.types.parts import Array

_NATIVE: Any = torch._C
# The shapes of their results follow from the shapes of their arguments, whatever the values.
_FAMILIES = """
    __and__ abs adaptive_avg_pool2d add any argmax avg_pool2d binary_cross_entropy_with_logits cat
    contiguous conv1d conv2d cross_entropy_loss detach div dropout elu embedding eq expand flatten
    ge gelu group_norm gt l1_loss layer_norm le leaky_relu linear log_softmax lt masked_fill matmul
    max_pool2d mean mse_loss mul ne neg new_full nll_loss_nd permute relu reshape
    scaled_dot_product_attention select sigmoid silu slice softmax squeeze sub sum tanh to transpose
    unflatten unsqueeze view where
""".split()  # noqa: SIM905
_ON_SIZES = ("fc.add", "fc.floordiv", "fc.mul", "fc.sub")
_MOST_NODES = 1000  # PyTorch analyses a graph in more than linear time.
_MOST_SHAPES = 256


class _NotNativeError(Exception):
    """A graph has something that only our own interpreter runs."""


class Caller:
    """Gives what `leaf.call` gives on a CPU, in one call if the leaf allows it.

    Our interpreter runs the first batch of each shape. It picks the graph and checks the sizes,
    which therefore need no check in later batches.
    """

    def __init__(self, leaf: TorchLeaf) -> None:
        self._leaf = leaf
        self._passes: dict[Graph, _Pass | None] = {}
        self._graphs: dict[tuple[torch.Size, ...], Graph] = {}

    def __call__(self, inputs: Sequence[Tensor], seed: Any) -> list[Tensor]:
        if torch.is_inference_mode_enabled() or _NATIVE._is_any_autocast_enabled():
            return self._leaf.call(inputs, seed)
        shapes = tuple([x.shape for x in inputs])
        if (graph := self._graphs.get(shapes)) is None:
            graph, results = self._leaf.graph_and_results(inputs, seed)
            self._remember(shapes, graph)
            return results
        if native := self._passes[graph]:
            with contextlib.suppress(Exception):
                return self._leaf.checked_tensors(native(inputs, seed))
        # A leaf is pure, so it can run again, to name the op and the user's line.
        results = self._leaf.call(inputs, seed)
        self._passes[graph] = None  # Only the one call fails, as when a weight has no gradient.
        return results

    def _remember(self, shapes: tuple[torch.Size, ...], graph: Graph) -> None:
        if graph not in self._passes:
            try:
                self._passes[graph] = _Pass(graph, self._leaf.stored[1])
            except (_NotNativeError, AttributeError, RuntimeError, TypeError):
                # These graphs are private to PyTorch, so a later release may refuse any of it.
                self._passes[graph] = None
        if len(self._graphs) >= _MOST_SHAPES:
            self._graphs.clear()
        self._graphs[shapes] = graph


class _Pass:
    def __init__(self, graph: Graph, constants: Sequence[Array]) -> None:
        if len(graph.nodes) > _MOST_NODES:
            raise _NotNativeError
        built = _Builder(graph, len(constants))
        self._seed_at, self._draws = built.seed_at, built.draws
        self._constants = [to_tensor(array, CPU) for array in constants]
        self._function = _NATIVE._create_function_from_graph("leaf", built.native)

    def __call__(self, inputs: Sequence[Tensor], seed: Any) -> list[Tensor]:
        seed = seed if self._seed_at is None else inputs[self._seed_at]
        generator = draws.generator_for(seed, CPU) if self._draws else None
        had_grad = torch.is_grad_enabled()
        did_optimize = _NATIVE._get_graph_executor_optimize(False)  # It also sets, for this thread.
        try:
            return list(self._function(generator, *inputs, *self._constants))
        finally:
            _NATIVE._set_grad_enabled(had_grad)
            _NATIVE._set_graph_executor_optimize(did_optimize)


class _Builder:
    """Lists the calls that `Interpreter` makes, for a generator, the inputs and the constants."""

    def __init__(self, graph: Graph, constants: int) -> None:
        self.native = _NATIVE.Graph()
        self.seed_at: int | None = None
        self.draws = False
        self._generator = self._input(_NATIVE.OptionalType(_NATIVE._GeneratorType.get()))
        self._values = [self._input(_NATIVE.TensorType.get()) for _ in range(graph.inputs)]
        self._constants = [self._input(_NATIVE.TensorType.get()) for _ in range(constants)]
        self._inputs = graph.inputs
        gradients = [node for node in graph.nodes if node.op.name == ops.GRADIENTS]
        watched = {value for node in gradients for value in node.inputs("tensors")}
        if len(gradients) > 1 or any(value >= graph.inputs for value in watched):
            raise _NotNativeError
        for value in watched:
            self._values[value] = self._call("requires_grad_", self._detached(value), True)
        last, had_grad = graph.nodes.index(gradients[0]) if gradients else -1, None
        for position, node in enumerate(graph.nodes):
            if (with_grad := position < last and not node.no_grad) != had_grad:
                self._node("aten::set_grad_enabled", [with_grad], [])
            self._values += self._outputs(node)
            had_grad = with_grad
        self.native.registerOutput(self._value(list(map(self._detached, graph.results))))

    def _outputs(self, node: Node) -> list[Any]:
        op, given = node.op, {**node.op.defaults, **node.arguments}
        match op.name:
            case ops.CONSTANT:
                return [self._constants[given["index"]]]
            case ops.SIZE:
                return [self._call("size", given["self"], given["dim"], kind="Int")]
            case _ if op.is_about_sizes and op.name != ops.FAIL:
                return [self._size(op.name, given) for _ in node.outputs]
            case "broadcast_tensors":
                tensors = _NATIVE.ListType.ofTensors()
                whole = self._node("aten::broadcast_tensors", [given["tensors"]], [tensors])
                return self._unpacked(whole, len(node.outputs))
            case ops.SEED if not self.draws and given["seed"].value < self._inputs:
                self.seed_at = given["seed"].value
                return []
            case ops.GRADIENTS if node.outputs:
                return self._gradients(given["scalar"], given["tensors"])
            case "dropout" if op.draws(node.arguments) and isinstance(given["p"], float):
                return [self._dropout(given["input"], given["p"])]
        is_plain = op.family in _FAMILIES and op.gives_one and not op.is_in_place
        needs_ours = op.draws(node.arguments) or conditions.reads_values(op) or given.get("sparse")
        if not is_plain or needs_ours:
            raise _NotNativeError
        result = self._call(op.name.partition(".")[0], *map(given.get, op.parameters))
        # The arguments' types chose the overload. A number in place of a tensor means the same.
        found, wanted = (str(x).replace("*, ", "") for x in (result.node().schema(), op.schema))
        with_number = wanted.replace(".Tensor(", ".Scalar(").replace("Tensor other", "Scalar other")
        if found not in (wanted, with_number):
            raise _NotNativeError
        return [result]

    def _size(self, name: str, given: dict[str, Any]) -> Any:
        """Arithmetic on whole sizes, or `None` for the rest, which mostly feeds only checks."""
        operands = [self._values[x.value] if isinstance(x, Ref) else x for x in given.values()]
        if name in _ON_SIZES and all(type(x) in (int, _NATIVE.Value) for x in operands):
            return self._call(name.removeprefix("fc."), *operands, kind="Int")
        return None

    def _dropout(self, tensor: Ref, rate: float) -> Any:
        if not 0 < rate < 1:
            raise _NotNativeError
        self.draws = True
        blank = self._call("empty_like", tensor, *[None] * 5)
        kept = self._call("bernoulli_", blank, 1 - rate, self._generator)
        return self._call("mul", tensor, self._call("div_", kept, 1 - rate))

    def _gradients(self, scalar: Ref, tensors: list[Ref]) -> list[Any]:
        maybes = _NATIVE.ListType(_NATIVE.OptionalType.ofTensor())
        arguments = [[scalar], tensors, None, False, False, False]
        slopes = self._unpacked(self._node("aten::grad", arguments, [maybes]), len(tensors))
        return [self._call("_unwrap_optional", slope) for slope in slopes]

    def _unpacked(self, node: Any, count: int) -> list[Any]:
        kinds = [node.output().type().getElementType()] * count
        return list(self._node("prim::ListUnpack", [node.output()], kinds).outputs())

    def _detached(self, value: int) -> Any:
        return self._call("detach", Ref(value))

    def _input(self, kind: Any) -> Any:
        return self.native.addInput().setType(kind)

    def _call(self, name: str, *arguments: Any, kind: str = "Tensor") -> Any:
        result = getattr(_NATIVE, f"{kind}Type").get()
        return self._node(f"aten::{name}", arguments, [result]).output()

    def _node(self, name: str, arguments: Sequence[Any], results: Sequence[Any]) -> Any:
        inputs = list(map(self._value, arguments))
        node = self.native.insertNode(self.native.create(name, inputs, len(results)))
        for output, kind in zip(node.outputs(), results, strict=True):
            output.setType(kind)
        return node

    def _value(self, argument: Any) -> Any:
        if isinstance(argument, Ref):
            if (value := self._values[argument.value]) is None:
                raise _NotNativeError
            return value
        if isinstance(argument, list):
            items = list(map(self._value, argument))
            kind = items[0].type() if items else _NATIVE.IntType.get()
            if any(item.type() != kind for item in items):
                raise _NotNativeError
            return self._node("prim::ListConstruct", items, [_NATIVE.ListType(kind)]).output()
        if argument is torch.contiguous_format:
            argument = 0  # Its number in C++. Other formats leave the graph to our interpreter.
        is_value = isinstance(argument, _NATIVE.Value)
        return argument if is_value else self.native.insertConstant(argument)
