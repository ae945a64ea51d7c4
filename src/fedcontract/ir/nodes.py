"""Programs: flat lists of typed nodes, each an operation on the values of earlier nodes."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.intrinsics import RULES
from fedcontract.ir.leaves import Leaf
from fedcontract.types.algebra import (
    FederatedType,
    FunctionType,
    Placement,
    StructType,
    TensorType,
    Type,
)
from fedcontract.types.mismatch import expect, mismatch
from fedcontract.types.parts import Array
from fedcontract.types.source import Source

MAX_DEPTH = 64
MAX_NODES = 5_000_000


@attrs.frozen
class Parameter:
    """The program's argument."""

    type: Type

    def infer(self) -> Type:
        return self.type


@attrs.frozen
class Capture:
    """The next of the values that the program closes over."""

    type: Type

    def infer(self) -> Type:
        return self.type


@attrs.frozen(eq=False)
class Constant:
    """A tensor that is known when the program is defined."""

    value: Array

    def infer(self) -> TensorType:
        return TensorType(self.value.dtype, self.value.shape)


@attrs.frozen
class Pack:
    """A struct of the inputs."""

    names: tuple[str | None, ...]
    container: type | None

    def infer(self, *members: Type) -> Type:
        return StructType(list(zip(self.names, members, strict=True)), self.container)


@attrs.frozen
class Select:
    """One field of a struct, which may be placed."""

    index: int

    def infer(self, source: Type) -> Type:
        if isinstance(source, FederatedType):
            return FederatedType(self.infer(source.member), source.placement, source.all_equal)
        if not isinstance(source, StructType) or not 0 <= self.index < len(source):
            raise mismatch(f"of a struct with a field {self.index}", source)
        return source[self.index]


@attrs.frozen
class Function:
    """A program or a leaf as a value. The inputs are what it captures."""

    body: Body

    def infer(self, *captured: Type) -> Type:
        declared = self.body.captures if isinstance(self.body, Program) else ()
        for expected, got in zip(declared, captured, strict=True):
            expect(expected, got, f"captured by {self.body.name}")
        return self.body.type_signature


@attrs.frozen
class Call:
    """The first input, applied to the second if there is one."""

    def infer(self, function: Type, argument: Type | None = None) -> Type:
        if not isinstance(function, FunctionType) or (function.parameter is None) != (
            argument is None
        ):
            raise mismatch(f"({'' if argument is None else argument} -> T)", function, "in a call")
        if function.parameter is not None and argument is not None:
            expect(function.parameter, argument)
        return function.result


@attrs.frozen
class Intrinsic:
    """A federated or sequence operator. `numbers` are constants that no value can change."""

    name: str
    placement: Placement | None = None
    numbers: tuple[float, ...] = ()

    def infer(self, *inputs: Type) -> Type:
        if self.name not in RULES:
            raise ValueError(f"Unknown intrinsic {self.name!r}.")
        options = {"placement": self.placement, "numbers": self.numbers}
        return RULES[self.name](self.name, *inputs, **{k: x for k, x in options.items() if x})


Op = Parameter | Capture | Constant | Pack | Select | Function | Call | Intrinsic | Arithmetic


@attrs.frozen
class Node:
    """An operation, the indices of the nodes that it reads, and the type of its value."""

    op: Op
    inputs: tuple[int, ...]
    type: Type
    source: Source | None = None


@attrs.frozen(eq=False, repr=False)
class Program:
    """A closed function. `depth` and `size` count the programs inside it too."""

    name: str
    type_signature: FunctionType
    captures: tuple[Type, ...]
    nodes: tuple[Node, ...]
    result: int
    depth: int
    size: int


Body = Program | Leaf


class Builder:
    """Makes a program node by node, inferring each type. There is no other way to make one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.nodes: list[Node] = []

    def add(self, op: Op, inputs: Sequence[int] = (), source: Source | None = None) -> int:
        """Append a node and return its index, or raise if it is ill-typed."""
        inferred = op.infer(*(self._type_of(index) for index in inputs))
        self.nodes.append(Node(op, tuple(inputs), inferred, source))
        return len(self.nodes) - 1

    def finish(self, result: int) -> Program:
        """The program that returns the value of the given node."""
        ops = [node.op for node in self.nodes]
        parameters = [op.type for op in ops if isinstance(op, Parameter)]
        if len(parameters) > 1:
            raise ValueError(f"{self.name} has more than one parameter.")
        inner = [op.body for op in ops if isinstance(op, Function) and isinstance(op.body, Program)]
        depth = 1 + max((program.depth for program in inner), default=0)
        size = len(ops) + sum(program.size for program in inner)
        if depth > MAX_DEPTH:
            raise ValueError(f"{self.name} is nested too deeply: the limit is {MAX_DEPTH} levels.")
        if size > MAX_NODES:
            raise ValueError(f"{self.name} is too large: the limit is {MAX_NODES:,} nodes.")
        signature = FunctionType(parameters[0] if parameters else None, self._type_of(result))
        captures = tuple(op.type for op in ops if isinstance(op, Capture))
        return Program(self.name, signature, captures, tuple(self.nodes), result, depth, size)

    def _type_of(self, index: int) -> Type:
        if not 0 <= index < len(self.nodes):
            raise ValueError(f"{self.name} reads node {index} before it is defined.")
        return self.nodes[index].type


def bodies_in(root: Body) -> list[Body]:
    """Every program and leaf in `root`, once, each after those that it holds. `root` is last."""
    found: dict[Body, None] = {}

    def visit(body: Body) -> None:
        if body not in found:
            for node in body.nodes if isinstance(body, Program) else ():
                if isinstance(node.op, Function):
                    visit(node.op.body)
            found[body] = None

    visit(root)
    return list(found)


def intrinsics_in(root: Body) -> set[str]:
    """The names of the intrinsics that `root` uses, at any depth."""
    programs = [body for body in bodies_in(root) if isinstance(body, Program)]
    ops = (node.op for program in programs for node in program.nodes)
    return {op.name for op in ops if isinstance(op, Intrinsic)}
