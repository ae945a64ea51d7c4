"""A dense network's pass as one call, during which other threads have the interpreter's lock.

Its ops are so short that threads which call them from Python mostly wait for each other. So the
calls are listed in a graph for PyTorch's C++ interpreter. Nothing is compiled or parsed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fedcontract.torch.leaf import TorchLeaf
from fedcontract.torch.running import draws
from fedcontract.torch.stored import conditions, ops
from fedcontract.torch.stored.graphs import Graph, Node, Ref
from fedcontract.torch.tensors import CPU, to_tensor

_NATIVE: Any = torch._C
_FAMILIES = """
    __and__ abs add any argmax binary_cross_entropy_with_logits cross_entropy_loss detach div elu eq
    flatten ge gelu gt l1_loss layer_norm le leaky_relu linear log_softmax lt mean mse_loss mul ne
    neg new_full nll_loss_nd relu reshape sigmoid silu softmax sub sum tanh to unsqueeze view where
""".split()  # noqa: SIM905
_MOST_NODES = 1000  # PyTorch analyses a graph in more than linear time.


class _NotDenseError(Exception):
    """A leaf has something that only its own interpreter runs."""


def caller_of(leaf: TorchLeaf) -> Callable[[Sequence[Tensor], Any], list[Tensor]]:
    """A function that gives what `leaf.call` gives on a CPU, in one call if the leaf allows it."""
    try:
        return _Dense(leaf)
    except (_NotDenseError, AttributeError, RuntimeError):  # A later PyTorch may lack the graphs.
        return leaf.call


class _Dense:
    def __init__(self, leaf: TorchLeaf) -> None:
        (graph, *_), constants = leaf.stored
        if len(graph.nodes) > _MOST_NODES:
            raise _NotDenseError
        built = _Builder(graph, len(constants))
        self._leaf, self._seed_at, self._draws = leaf, built.seed_at, built.draws
        self._constants = [to_tensor(array, CPU) for array in constants]
        self._function = _NATIVE._create_function_from_graph("leaf", built.native)
        self._is_usable = True

    def __call__(self, inputs: Sequence[Tensor], seed: Any) -> list[Tensor]:
        has_modes = torch.is_inference_mode_enabled() or _NATIVE._is_any_autocast_enabled()
        if has_modes or not self._is_usable:
            return self._leaf.call(inputs, seed)
        try:
            results = self._run(inputs, seed if self._seed_at is None else inputs[self._seed_at])
        except Exception:
            results = None
        if results is not None:
            return self._leaf.checked_tensors(results)
        # A leaf is pure, so it can run again, to name the op and the user's line.
        results = self._leaf.call(inputs, seed)
        self._is_usable = False  # A weight has no gradient, or the sizes need another graph.
        return results

    def _run(self, inputs: Sequence[Tensor], seed: Any) -> list[Tensor]:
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
            raise _NotDenseError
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
            case "fc.eq":
                return [self._call("eq", given["a"], given["b"], kind="Bool")]
            case ops.CHECK:
                self._require_equal(given["condition"], given["expected"])
                return []
            case ops.CHECK_SHAPE:
                tensor, shape = given["self"], given["shape"]
                self._require_equal(self._call("dim", tensor, kind="Int"), len(shape))
                for axis in (axis for axis, size in enumerate(shape) if size != -1):
                    self._require_equal(self._call("size", tensor, axis, kind="Int"), shape[axis])
                return []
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
        if op.family not in _FAMILIES or op.is_in_place or conditions.applies_to(op):
            raise _NotDenseError
        result = self._call(op.name.partition(".")[0], *map(given.get, op.parameters))
        # The arguments' types chose the overload. A number in place of a tensor means the same.
        found, wanted = (str(x).replace("*, ", "") for x in (result.node().schema(), op.schema))
        with_number = wanted.replace(".Tensor(", ".Scalar(").replace("Tensor other", "Scalar other")
        if found not in (wanted, with_number):
            raise _NotDenseError
        return [result]

    def _dropout(self, tensor: Ref, rate: float) -> Any:
        if not 0 < rate < 1:
            raise _NotDenseError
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

    def _require_equal(self, found: Any, expected: Any) -> None:
        differs = self._call("ne", found, expected, kind="Bool")
        branch = self._node("prim::If", [differs], [])
        then, _ = branch.addBlock(), branch.addBlock()
        with self.native.insert_point_guard(then):
            self._node("prim::RaiseException", ["The sizes are not those of this graph.", None], [])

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
            return self._values[argument.value]
        if isinstance(argument, list):
            items = list(map(self._value, argument))
            kind = items[0].type() if items else _NATIVE.IntType.get()
            if any(item.type() != kind for item in items):
                raise _NotDenseError
            return self._node("prim::ListConstruct", items, [_NATIVE.ListType(kind)]).output()
        is_value = isinstance(argument, _NATIVE.Value)
        return argument if is_value else self.native.insertConstant(argument)
