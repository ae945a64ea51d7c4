"""One pass over a function, which notes each op that it calls.

Unknown sizes take several sample values at once. Where a branch on a size parts the samples, the
pass follows the first, and the graph checks the condition. The others are left for a later pass.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fedcontract.torch import tensors
from fedcontract.torch.running.interpreter import Interpreter
from fedcontract.torch.stored import ops, payloads, shapes
from fedcontract.torch.stored.flow import Flow
from fedcontract.torch.stored.graphs import Graph, Node, Ref, items_of, map_items
from fedcontract.torch.stored.shapes import Spec
from fedcontract.torch.tracing.rewrites import REWRITES
from fedcontract.torch.tracing.samples import SAMPLES, Shapes
from fedcontract.torch.tracing.sizes import SYMBOLS, Size
from fedcontract.torch.tracing.stand_ins import RealTensors, StandIn, insisting, refuse
from fedcontract.types.algebra import TensorType
from fedcontract.types.parts import Array
from fedcontract.types.source import user_line

# No leaf may see memory that nothing wrote, and a tensor that is made anew is a copy.
_REPLACED = {
    "empty.memory_format": "zeros",
    "empty_like": "zeros_like",
    "new_empty": "new_zeros",
    "lift_fresh": "clone",
    "_assert_async.msg": ops.REQUIRE,
}
_WAYS_OUT = {
    "_unique2": "Count with scatter_add or one_hot, whose shapes do not depend on the data.",
    "bincount": "Count with scatter_add or one_hot, whose shapes do not depend on the data.",
}


class Recorder(TorchDispatchMode):
    """`followed` are the samples that the graph is for. The rest only show which sizes vary."""

    def __init__(self, followed: Sequence[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.followed = list(followed)
        self.alive = list(range(len(SAMPLES)))  # The samples that every op so far could take.
        self.parted = list[int]()  # Those that were followed until they went another way.
        self.constants, self.nodes = list[Array](), list[Node]()
        self._inputs = self._values = 0
        self._captured: dict[int, tuple[torch.Tensor, StandIn, Array]] = {}
        self._varying: set[int] = set()  # The values whose sizes may depend on the argument.
        self._checked: set[int] = set()
        self._specs: dict[int, dict[int, Spec]] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """A block whose ops come here whole: it is autograd that would break a layer up."""
        with (
            insisting(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            RealTensors(),
            self,
        ):
            yield
        for tensor, _, array in self._captured.values():
            if tensors.to_array(tensor).tobytes() != array.tobytes():
                refuse(
                    "The memory of a tensor was changed through NumPy after the tensor was used.",
                    "Give the tensor a copy of the array, as torch.tensor(array) does.",
                )

    def graph(self, results: Sequence[int]) -> Graph:
        """The nodes so far."""
        return Graph(self._inputs, self.nodes, results)

    @property
    def captured(self) -> list[int]:
        """The values of the tensors from outside the function."""
        return [stand_in.value for _, stand_in, _ in self._captured.values()]

    def shapes(self) -> Shapes | None:
        """The shapes of all tensors, unless too few samples are left to tell which sizes vary."""
        if len(self.alive) < len(SAMPLES):
            return None
        return {
            value: np.array([spec.shape for spec in specs.values()], np.int64)
            for value, specs in self._specs.items()
        }

    def input(self, part: TensorType) -> StandIn:
        """A stand-in for the next part of the argument."""
        specs = {at: sample.spec(part) for at, sample in enumerate(SAMPLES)}
        if len(set(specs.values())) > 1:
            self._varying.add(self._values)
            self._checked.add(self._values)
        self._inputs = self._values = self._values + 1
        return self._stand_in(self._values - 1, specs, wants_grad=True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = ops.name_of(func)
        if name.startswith("profiler::"):
            return func(*args, **kwargs or {})
        given = dict(zip((x.name for x in func._schema.arguments), args, strict=False))
        given.update(kwargs or {})
        if torch.Tag.data_dependent_output in func.tags or name in ("item", "is_nonzero"):
            known = map_items(lambda x: self._known(x, name), given)
            return func(**known)
        if given.get("generator") is not None:
            refuse(
                "A traced function cannot draw from a torch.Generator of its own.",
                "Leave the generator out. Each call then draws from the run's seed.",
            )
        if name == "detach_":  # As `torch.tensor` ends. A stand-in has its own `detach_`.
            return given["self"]
        if name in REWRITES:
            with self:
                if (rewritten := REWRITES[name](**given)) is not NotImplemented:
                    return rewritten
        if name in _REPLACED:
            name = _REPLACED[name]
            given = {key: x for key, x in given.items() if key in ops.named(name).parameters}
        with torch._C.DisableTorchFunctionSubclass():
            if (plain := ops.without_out(func)) is None:
                return self.record(name, given)
            target = self.traced(given.pop(func._schema.arguments[-1].name))
            result = self.record(plain, given)
            if target.sizes != result.sizes:
                refuse("A tensor that is given as `out` would be resized.", "Leave `out` out.")
            return self.record("copy_", {"self": target, "src": result})

    def record(self, name: str, given: Mapping[str, Any]) -> Any:
        """Add an op, and return what it would, with stand-ins for tensors."""
        if (op := ops.find(name)) is None:
            refuse(
                f"The op {name} is not in the list of PyTorch's pure ops, so it cannot be stored.",
                _WAYS_OUT.get(name, "Write this step with other ops, or in a python_computation."),
            )
        given = {key: list(x) if isinstance(x, tuple) else x for key, x in given.items()}
        arguments = map_items(self._item, {x: given[x] for x in given if x not in ops.SUPPLIED})
        if op.family == "squeeze":
            self._branch_on_ones(arguments)
        outputs = self._infer(op, arguments)
        first = outputs[self.followed[0]]
        if "device" in op.parameters and "dtype" in op.parameters:
            arguments["dtype"] = first[0].dtype  # Another process may have another default.
        node = self._add(op, arguments, len(first))
        if op.is_in_place:
            return given[next(iter(op.parameters))]
        used = [x for argument in arguments.values() for x in items_of(argument)]
        wants_grad = any(isinstance(x, StandIn) and x.wants_grad for x in used)
        wants_grad &= torch.is_grad_enabled() and bool(node.carriers())
        results = [
            self._stand_in(value, {x: outputs[x][at] for x in self.alive}, wants_grad=wants_grad)
            for at, value in enumerate(node.outputs)
        ]
        if op.gives_one or not op.schema.returns:
            return next(iter(results), None)
        return results if len(op.schema.returns) == 1 else tuple(results)

    def traced(self, tensor: torch.Tensor) -> StandIn:
        """A tensor as a value of the graph. One from outside the function becomes a constant."""
        if isinstance(tensor, StandIn):
            if tensor.recorder is not self:
                refuse(
                    "A tensor of one traced function is used in another, or in a later trace.",
                    "Pass it as an argument, and keep it in nothing that outlives the function.",
                )
            return tensor
        if id(tensor) not in self._captured:
            with _disable_current_modes():
                array = tensors.to_array(tensor).copy()
            self._captured[id(tensor)] = tensor, self.constant(array), array
        return self._captured[id(tensor)][1]

    def constant(self, array: Array) -> StandIn:
        """A stand-in for an array."""
        node = self._add(ops.named(ops.CONSTANT), {"index": len(self.constants)}, 1)
        self.constants.append(array)
        spec = Spec(tensors.torch_dtype(array.dtype), array.shape)
        return self._stand_in(node.outputs[0], dict.fromkeys(self.alive, spec), wants_grad=False)

    def branch(self, condition: Size) -> bool:
        """Take the way of the first sample, and have the graph check that it is the right one."""
        self._keep([x for x in self.alive if x in condition.samples], ZeroDivisionError())
        way = bool(condition.samples[self.followed[0]])
        self._follow([x for x in self.followed if bool(condition.samples[x]) == way])
        self._add(ops.named(ops.CHECK), {"condition": condition, "expected": way}, 0)
        return way

    def fix(self, size: Size) -> Any:
        """A size as a Python number, if it is the same wherever this graph applies."""
        found = {size.samples[x] for x in self.followed if x in size.samples}
        if len(found) != 1:
            refuse(
                "An unknown size is used as a Python number, which would fix it for every call.",
                "Use n = x.shape[i] with no int() or float(), torch.arange(n) for range(n), "
                "and n ** 0.5 for math.sqrt(n). To loop over an axis, declare its size.",
            )
        self.branch(size.apply("eq", size.wrap_int(number := found.pop())))
        return number

    def check_shapes(self, read: Iterable[Any]) -> None:
        """Have the graph check the sizes that were the same in all samples, once they are read."""
        for tensor in read:
            if isinstance(tensor, StandIn) and self.traced(tensor).value in self._varying:
                shape = [size if isinstance(size, int) else -1 for size in tensor.sizes]
                if tensor.value not in self._checked and max(shape, default=-1) >= 0:
                    self._checked.add(tensor.value)
                    self._add(ops.named(ops.CHECK_SHAPE), {"self": tensor, "shape": shape}, 0)

    def known_value(self, tensor: StandIn, reader: str) -> torch.Tensor:
        """A tensor's value, if it follows from constants alone."""
        whole = self.graph([tensor.value])
        graph = whole.keeping(Flow(whole).needed(whole.results, checks=False))
        used = [*graph.results, *(value for node in graph.nodes for value in node.inputs())]
        if min(used) < graph.inputs or graph.needs_seed:
            refuse(
                f"A traced function cannot read a tensor's values or branch on them ({reader}), "
                "since it is traced once for all data.",
                "Choose with torch.where, and keep numbers in tensors and out of NumPy.",
            )
        with _disable_current_modes():
            constants = [tensors.to_tensor(array, tensors.CPU) for array in self.constants]
            return Interpreter(graph, constants, tensors.CPU)([], None)[0]

    def _known(self, item: Any, reader: str) -> Any:
        if isinstance(item, torch.Tensor):
            return self.known_value(self.traced(item), reader)
        return item

    def _item(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return self.traced(item)
        if isinstance(item, SYMBOLS):
            return item.node if item.node.op else item.node.hint
        return item

    def _infer(self, op: ops.Op, arguments: Mapping[str, Any]) -> dict[int, Sequence[Spec]]:
        """The outputs in each sample. A sample that the op cannot take is given up."""
        outputs, errors = {}, {}
        for sample in self.alive:
            try:
                given = map_items(lambda x: _in_sample(x, sample), arguments)  # noqa: B023
                with _disable_current_modes():
                    outputs[sample] = shapes.infer(op, given, sparse=SAMPLES[sample].sparse_masks)
            except shapes.NeedsValuesError as error:
                refuse(f"The shape that {op.family} gives would depend on the data.", str(error))
            except Exception as error:
                errors[sample] = error
        self._keep(list(outputs), errors.get(self.followed[0]))
        forms = {x: [(y.dtype, len(y.shape)) for y in outputs[x]] for x in outputs}
        form = forms[self.followed[0]]
        if op.family in ("split", "unbind") and any(forms[x] != form for x in self.followed):
            refuse(
                "A loop over an axis of unknown size would fix that size for every call.",
                "Work on the whole tensor at once, or declare the size.",
            )
        self._follow([x for x in self.followed if forms[x] == form])
        self.alive = [x for x in self.alive if forms[x] == form]
        return outputs

    def _keep(self, samples: list[int], error: Exception | None) -> None:
        """Give up the other samples. The error is raised if that leaves only sizes of 1."""
        followed = [x for x in self.followed if x in samples]
        if not followed or (SAMPLES[followed[0]].has_one and not SAMPLES[self.followed[0]].has_one):
            assert error is not None
            self.parted += followed
            raise error
        self.alive, self.followed = samples, followed

    def _follow(self, samples: list[int]) -> None:
        self.parted += [x for x in self.followed if x not in samples]
        self.followed = samples

    def _branch_on_ones(self, arguments: Mapping[str, Any]) -> None:
        """The rank that `squeeze` gives depends on the sizes, and Python may read it."""
        self.check_shapes([tensor := arguments["self"]])
        for axis in items_of(arguments.get("dim", list(range(len(tensor.sizes))))):
            if tensor.sizes:
                bool(tensor.sizes[axis] == 1)

    def _add(self, op: ops.Op, arguments: Mapping[str, Any], outputs: int) -> Node:
        stored = map_items(self._stored, arguments)
        if len(self.nodes) >= payloads.MAX_NODES:
            refuse(f"A function may call at most {payloads.MAX_NODES:,} ops.", "Split it up.")
        no_grad = not (torch.is_grad_enabled() or op.is_about_sizes or op.name == ops.CONSTANT)
        values = range(self._values, self._values + outputs)
        self.nodes.append(node := Node(op, stored, values, no_grad, user_line()))
        self._values += outputs
        if self._varying.intersection(node.inputs()) or op.name in shapes.MASKED:
            self._varying.update(values)
        return node

    def _stored(self, item: Any) -> Any:
        if not isinstance(item, Size):
            return Ref(item.value) if isinstance(item, StandIn) else item
        if not item.op:
            return item.hint
        if item.judge is not self:
            refuse(
                "An unknown size from an earlier trace is used again.",
                "Keep it in no variable or module that outlives the function.",
            )
        if item.value is None:
            op = ops.named(item.op)
            arguments = dict(zip(op.parameters, item.operands, strict=True))
            item.value = self._add(op, arguments, 1).outputs[0]
        return Ref(item.value)

    def _stand_in(self, value: int, specs: dict[int, Spec], *, wants_grad: bool) -> StandIn:
        dtype, shape = specs[self.followed[0]]
        sizes: list[Any] = list(shape)
        for axis in range(len(shape)):
            samples = {sample: spec.shape[axis] for sample, spec in specs.items()}
            if len(set(samples.values())) > 1:
                sizes[axis] = Size(self, samples, ops.SIZE, (Ref(value), axis)).symbol()
        tensor, self._specs[value] = StandIn.of(dtype, sizes), specs
        tensor.recorder, tensor.value, tensor.specs = self, value, specs
        tensor.wants_grad = wants_grad and dtype.is_floating_point
        return tensor


def _in_sample(item: Any, sample: int) -> Any:
    if isinstance(item, StandIn):
        return item.specs[sample]
    return item.samples[sample] if isinstance(item, Size) else item
