"""The walk over a program that the reference executor and the compiler share.

It deals with structs, closures and calls. What a tensor is, and what is done to it, is up to the
subclass: the reference executor computes values, and the compiler records steps.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

import attrs

from fedcontract.ir import nodes, seeds
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf
from fedcontract.types.algebra import FederatedType, Type, contains
from fedcontract.types.parts import Array, assemble, part_types, parts_of
from fedcontract.types.source import Source, explain


@attrs.frozen
class Closure:
    """A function value."""

    body: nodes.Body
    captured: tuple[Any, ...] = ()


@attrs.frozen
class Origin:
    """What a step is called, and where the user wrote it."""

    names: tuple[str, ...] = ()
    source: Source | None = None

    def __str__(self) -> str:
        return " > ".join(self.names)


@attrs.frozen
class Site:
    """One place in a walk.

    `seed` differs by call, client and element of a sequence, and `path` by node, so together they
    give each run of a leaf a seed of its own. `turns` has the client and the elements themselves,
    so that a secret key can tell the runs apart whatever the seed is.
    """

    seed: Any
    path: tuple[int, ...] = ()
    origin: Origin = Origin()
    is_local: bool = False
    turns: tuple[Any, ...] = ()

    @property
    def salt(self) -> Array:
        """The path as a number."""
        return seeds.from_text(repr(self.path))

    def named(self, name: str) -> Site:
        """This site with a name added to its origin."""
        origin = Origin((*self.origin.names, name), self.origin.source)
        return Site(self.seed, self.path, origin, self.is_local, self.turns)

    def at(self, index: int, source: Source | None = None) -> Site:
        """The place of one of the nodes or functions here."""
        origin = Origin(self.origin.names, source or self.origin.source)
        return Site(self.seed, (*self.path, index), origin, self.is_local, self.turns)

    def locally(self, seed: Any, *turn: Any) -> Site:
        """This site, marked as inside a function that runs at one client or at the server."""
        return Site(seed, self.path, self.origin, is_local=True, turns=(*self.turns, *turn))


class Walker(abc.ABC):
    """Walks programs. An intrinsic goes to the method of its name, as `(site, type, *inputs)`.

    Its `numbers`, if it has any, follow the inputs.
    """

    def call(self, site: Site, function: Closure, argument: Any = ()) -> Any:
        """Apply a function value."""
        body, site = function.body, site.named(function.body.name)
        if isinstance(body, Leaf):
            return assemble(body.type_signature.result, self.leaf(site, body, parts_of(argument)))
        captured = iter(function.captured)
        values: list[Any] = []
        for index, node in enumerate(body.nodes):
            inputs = [values[earlier] for earlier in node.inputs]
            match node.op:
                case nodes.Parameter():
                    value = argument
                case nodes.Capture():
                    value = next(captured)
                case nodes.Pack():
                    value = tuple(inputs)
                case nodes.Select(field):
                    value = inputs[0][field]
                case nodes.Function(inner):
                    value = Closure(inner, tuple(inputs))
                case nodes.Call():
                    value = self.call(site.at(index, node.source), *inputs)
                case nodes.Constant(array):
                    value = self.constant(site, array)
                case Arithmetic() as op:
                    value = self.arithmetic(site.at(index, node.source).named(op.name), op, *inputs)
                case nodes.Intrinsic(name, _, numbers):
                    here = site.at(index, node.source).named(name)
                    value = self._intrinsic(here, name, node.type, [*inputs, *numbers])
            values.append(value)
        return values[body.result]

    def call_in_turn(self, chain: Sequence[tuple[Site, Closure]], seed: Any, value: Any) -> Any:
        """Pass a record through several local functions, each at its own site."""
        for site, function in chain:
            value = self.call(site.locally(seed, seed), function, value)
        return value

    def _intrinsic(self, site: Site, name: str, result: Type, inputs: Sequence[Any]) -> Any:
        if site.is_local and contains(result, FederatedType):
            # No rule takes a placement off a value, so a local function cannot use this one.
            return assemble(result, [None] * len(part_types(result)))
        if name == "sequence_record_sum" and "federated_aggregate" in site.origin.names:
            problem = "The functions of federated_aggregate cannot use sequence_record_sum."
            way_out = "They may run at the server. Take the sum in federated_map, before it."
            raise TypeError(explain(problem, way_out, site.origin.source))
        return getattr(self, name)(site, result, *inputs)

    def federated_value(self, site: Site, result: Type, value: Any) -> Any:
        """Each part carries its own placement, so placing and zipping change only the type."""
        return value

    federated_broadcast = federated_zip = federated_value

    @abc.abstractmethod
    def constant(self, site: Site, array: Array) -> Any:
        """A tensor that is known already."""

    @abc.abstractmethod
    def arithmetic(self, site: Site, op: Arithmetic, *operands: Any) -> Any:
        """The result of an arithmetic operation."""

    @abc.abstractmethod
    def leaf(self, site: Site, leaf: Leaf, parts: Sequence[Any]) -> Sequence[Any]:
        """The parts of a leaf's result."""
