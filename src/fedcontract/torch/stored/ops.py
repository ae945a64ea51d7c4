"""An op by its name: its schema, its function, and what it reads and writes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import attrs
import torch

from fedcontract.torch.stored import listed

CONSTANT, GRADIENTS, CHECK, CHECK_SHAPE = "fc.constant", "fc.gradients", "fc.check", "fc.has_shape"
DATA, REQUIRE, SEED, SIZE = "fc.data", "fc.require", "fc.manual_seed", "fc.size"
FAIL, NO_BACKWARD, LAYOUT = "fc.fail", "fc.no_backward", "fc.require_layout"

# Where a tensor lives, and what it draws from, is for the process that runs the leaf to say.
SUPPLIED = frozenset({"device", "generator", "layout", "non_blocking", "pin_memory"})


class OtherBranchError(Exception):
    """The sizes of an argument are not among those that a graph was traced for."""


def _check(condition: Any, expected: bool) -> tuple[()]:
    if bool(condition) != expected:
        raise OtherBranchError
    return ()


def _check_shape(tensor: Any, shape: list[int]) -> tuple[()]:
    found = tensor.shape
    is_same = len(found) == len(shape) and all(
        size in (-1, actual) for size, actual in zip(shape, found, strict=True)
    )
    return _check(is_same, True)


def _require(condition: Any, message: str) -> tuple[()]:
    if not condition:
        raise ValueError(message)
    return ()


def _require_layout(tensor: Any, memory_format: Any, expected: bool) -> tuple[()]:
    return _require(
        tensor.is_contiguous(memory_format=memory_format) == expected,
        f"is_contiguous() was traced as {expected}, but is {not expected} for this tensor. "
        "Call contiguous() without asking, since it copies only if it must.",
    )


def _data(tensor: Any) -> Any:
    # Autograd does not notice a write to `data`, and its kernels trust the indices that it saved.
    return tensor.data if tensor.is_floating_point() else tensor.detach()


def _fail(message: str) -> NoReturn:
    raise ValueError(message)


def _bounded(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*numbers: Any) -> Any:
        result = function(*numbers)
        if isinstance(result, complex) or (isinstance(result, int) and abs(result) >= 2**63):
            raise OverflowError("A size is out of range.")
        return result

    return apply


def _power(base: Any, exponent: Any) -> Any:
    math.pow(base, exponent)  # It overflows at once, where integers would grow without end.
    return base**exponent


_UNARY: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "ceil": math.ceil,
    "float": float,
    "floor": math.floor,
    "neg": operator.neg,
    "not": operator.not_,
    "round": round,
    "sqrt": math.sqrt,
    "trunc": math.trunc,
}
_OPERATORS = "add and eq floordiv ge gt le lt mod mul ne or sub truediv"
_BINARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, f"__{name}__") for name in _OPERATORS.split()},
    "max": max,
    "min": min,
    "pow": _power,
}
# The interpreter has its own way to run those with no function.
_OWN: dict[str, tuple[str, Any]] = {
    CONSTANT: ("(int index) -> Tensor", None),
    GRADIENTS: ("(Tensor scalar, Tensor[] tensors) -> Tensor[]", None),
    SEED: ("(Tensor seed) -> ()", None),
    DATA: ("(Tensor(a) self) -> Tensor(a)", _data),
    REQUIRE: ("(Tensor self, str assert_msg) -> ()", _require),
    LAYOUT: ("(Tensor self, MemoryFormat memory_format, bool expected) -> ()", _require_layout),
    NO_BACKWARD: ("(Tensor(a) self, Tensor[] inputs) -> Tensor(a)", lambda x, _: x.detach()),
    FAIL: ("(str message) -> ()", _fail),
    CHECK: ("(Scalar condition, bool expected) -> ()", _check),
    CHECK_SHAPE: ("(Tensor self, int[] shape) -> ()", _check_shape),
    SIZE: ("(Tensor self, int dim) -> Scalar", lambda tensor, dim: tensor.shape[dim]),
    **{f"fc.{name}": ("(Scalar a) -> Scalar", _bounded(f)) for name, f in _UNARY.items()},
    **{
        f"fc.{name}": ("(Scalar a, Scalar b) -> Scalar", _bounded(f)) for name, f in _BINARY.items()
    },
}


@attrs.frozen(eq=False, slots=False)
class Op:
    """One overload. `family` is its name in the list, which it shares with its in-place form."""

    name: str
    family: str
    schema: Any
    function: Any

    @property
    def is_own(self) -> bool:
        """Whether the op belongs to the format, and not to ATen."""
        return self.name in _OWN

    @property
    def is_about_sizes(self) -> bool:
        """Whether the op reads, computes or checks sizes, and so needs no tensor's values."""
        return self.name in (CHECK, CHECK_SHAPE, FAIL) or not self.gives_tensors

    @functools.cached_property
    def parameters(self) -> dict[str, Any]:
        """The arguments of the schema, by name."""
        return {argument.name: argument for argument in self.schema.arguments}

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """The value of each argument that may be left out."""
        return {
            name: parameter.default_value
            for name, parameter in self.parameters.items()
            if parameter.has_default_value()
        }

    @functools.cached_property
    def gives_tensors(self) -> bool:
        """Whether the outputs are tensors, and not numbers."""
        return all(str(x.type) in ("Tensor", "List[Tensor]") for x in self.schema.returns)

    @functools.cached_property
    def gives_one(self) -> bool:
        """Whether the function returns its one output as it is, and not in a list or a tuple."""
        return [str(x.type).startswith("List") for x in self.schema.returns] == [False]

    @functools.cached_property
    def is_in_place(self) -> bool:
        """Whether the op writes its result to its first argument."""
        return bool(self.schema.is_mutable)

    @functools.cached_property
    def viewed(self) -> str | None:
        """The argument whose memory the outputs may share."""
        declared = [name for name, x in self.parameters.items() if x.alias_info is not None]
        if not declared and self.family in listed.UNDECLARED_VIEWS:
            declared = [name for name, x in self.parameters.items() if "Tensor" in str(x.type)]
        return next(iter(declared), None)

    def written(self, arguments: Mapping[str, Any]) -> list[str]:
        """The arguments that the op writes to."""
        # The schemas of the norms do not tell of their running statistics.
        flag = {"batch_norm": "training", "instance_norm": "use_input_stats"}.get(self.family)
        if flag and arguments[flag]:
            return ["running_mean", "running_var"]
        return [next(iter(self.parameters))] if self.is_in_place else []

    def draws(self, arguments: Mapping[str, Any]) -> bool:
        """Whether the op needs random numbers."""
        if self.family in listed.DROPOUT:
            rate = next(filter(None, map(arguments.get, ("p", "dropout", "dropout_p"))), 0)
            return bool(rate and arguments.get("train", True))
        return self.family in listed.DRAWS

    def supplied(self, device: torch.device) -> dict[str, Any]:
        """The arguments that no file gives, but for a generator."""
        return {"device": device} if "device" in self.parameters else {}


def family_of(name: str) -> str:
    """An op's name without its overload, and without the mark of an in-place op."""
    if name.startswith("fc."):
        return name
    packet = name.partition(".")[0]
    return packet if packet.endswith("__") else packet.removesuffix("_")


@functools.lru_cache(4096)
def find(name: str) -> Op | None:
    """The op of this name, if a leaf may hold it."""
    if name in _OWN:
        signature, function = _OWN[name]
        return Op(name, name, torch._C.parse_schema(f"fc::op{signature}"), function)
    packet, _, overload = name.partition(".")
    if family_of(name) not in listed.PURE or name in listed.EXCLUDED:
        return None
    overloads = getattr(torch.ops.aten, packet, None)
    if overloads is None or (overload or "default") not in overloads.overloads():
        return None
    found = getattr(overloads, overload or "default")
    # TorchScript has ops of the same names, for lists and strings, which the dispatcher lacks.
    if name_of(found) != name or not torch._C._dispatch_has_kernel(found.name()):
        return None
    op = Op(name, family_of(name), found._schema, found._op)
    writes = [x.alias_info is not None and x.alias_info.is_write for x in op.schema.arguments]
    is_plain = not any(writes[1:]) and not any(x.is_out for x in op.schema.arguments)
    return (
        op if is_plain and op.gives_tensors and torch.Tag.inplace_view not in found.tags else None
    )


def named(name: str) -> Op:
    """Like `find`, but an op that is not listed is an error."""
    if (op := find(name)) is None:
        raise ValueError(f"The op {name!r:.100} is not in the list of PyTorch's pure ops.")
    return op


def without_out(overload: Any) -> str | None:
    """For an overload that writes its one result to `out`, the listed one that returns it."""
    *arguments, last = overload._schema.arguments or [None]
    if last is None or not last.is_out:
        return None
    wanted, packet = [(x.name, x.type) for x in arguments], overload.overloadpacket
    for name in (name_of(getattr(packet, x)) for x in packet.overloads()):
        if (op := find(name)) and [(x.name, x.type) for x in op.schema.arguments] == wanted:
            return name
    return None


def name_of(overload: Any) -> str:
    """The stored name of one of PyTorch's overloads."""
    return str(overload.name()).removeprefix("aten::")
