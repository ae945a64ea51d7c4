"""Which values a client holds to a bound before they leave.

Only the arithmetic that the client runs counts as evidence, and no name does. Clipping inside a
leaf, or by a formula that is not matched here, goes unreported.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import attrs
import numpy as np

from fedcontract.compiler.disclosure import flow
from fedcontract.compiler.plan import Plan, Slot, Step
from fedcontract.types.algebra import TensorType
from fedcontract.types.dtypes import is_float

Norm = Literal["L1", "L2", "max"]
Then = Literal["unchanged", "encoded", "weighted"]

_THEN: tuple[Then, ...] = ("unchanged", "encoded", "weighted")
# Below this bound, the squares in a float32 norm can underflow, and the value escapes the clip.
_LEAST_BOUND = 1e-12
_MOST_CLIPPINGS = 4
# Integers are held to a range this wide only to encode floats. That is no bound worth reporting.
_RANGE_OF_AN_ENCODING = 2**32
_REDUCTIONS = ("sum", "min", "max", "all", "argmin", "length")


@attrs.frozen
class Clipping:
    """One way in which a client bounds a value.

    A value is `scaled` down or `zeroed` if its `norm` is above `high`, or each element is `clamped`
    between `low` and `high`. A bound is None unless the contract fixes it. If `bound_is_sent`, the
    client uses whatever bound the server sends. Tensors with the same `group` have one norm.

    With `skips_nan`, nothing is scaled if any tensor under that norm holds a NaN. `then` tells what
    follows: nothing, steps that read no other data of the client's, or also a factor that does.
    """

    kind: Literal["scaled", "zeroed", "clamped"]
    norm: Norm | None
    low: float | None
    high: float | None
    bound_is_sent: bool
    group: int | None = None
    skips_nan: bool = False
    then: Then = "unchanged"

    @property
    def is_changed_later(self) -> bool:
        """Whether the value that leaves may be larger than the bound."""
        return self.then != "unchanged"

    def followed(self, then: Then) -> Clipping:
        """This clipping after a further step. Of all the steps after it, the worst one counts."""
        return attrs.evolve(self, then=max(then, self.then, key=_THEN.index))


def clippings_of(plan: Plan) -> dict[Slot, tuple[Clipping, ...]]:
    """The bounds that each client value has been held to, in the order in which they apply."""
    return _Search(plan).run()


class _Search:
    """One pass over the steps, in which each output gets its findings from those of its inputs."""

    def __init__(self, plan: Plan) -> None:
        self._steps = [item for item in flow.items_of(plan) if isinstance(item, Step)]
        self._makers = {slot: step for step in self._steps for slot in step.outputs}
        self._private = flow.private_slots(plan)
        self._numbers = flow.known_numbers(plan)
        self._sent: set[Slot] = set()
        self._uncast: dict[Slot, Slot] = {}
        self._norms: dict[Slot, tuple[Norm, set[Slot]] | None] = {}
        self._found: dict[Slot, tuple[Clipping, ...]] = {}
        self._summaries: set[Slot] = set()
        # Many norms can share one long sum, so the work of reading them is limited as a whole.
        self._terms_left = 8 * len(self._steps)

    def run(self) -> dict[Slot, tuple[Clipping, ...]]:
        for step in self._steps:
            output, operation = step.outputs[0], flow.operation_of(step)
            if any(not slot.at_clients or slot in self._sent for slot in step.reads):
                self._sent.update(step.outputs)
            if operation == "cast" and _is_float(step.inputs[0]) and _is_float(output, 32):
                self._uncast[output] = self._source(step.inputs[0])
            if operation and output in self._private:
                self._found[output] = found = self._clippings(step, operation)[:_MOST_CLIPPINGS]
                private = [slot for slot in step.inputs if slot in self._private]
                is_summary = operation in _REDUCTIONS or self._summaries.issuperset(private)
                if is_summary and found and found[-1].is_changed_later:
                    self._summaries.add(output)
        # A bound says little about a mere summary of the bounded value, such as its least element.
        return {slot: found for slot, found in self._found.items() if slot not in self._summaries}

    def _clippings(self, step: Step, operation: str) -> tuple[Clipping, ...]:
        """What is known of a step's output, given what is known of its inputs."""
        inputs = step.inputs
        if operation == "require" or flow.keeps_value(step):
            return self._of(inputs[-1])
        if operation == "where" and self._is_choice_of_zeros(step):
            return self._after_zeroing(*inputs[:2])
        if operation == "minimum" and (clamped := self._after_clamping(*inputs)):
            return clamped
        for value, factor in _both_ways(inputs if operation == "multiply" else ()):
            if flow.is_scalar(factor) and (scaled := self._scaling(value, factor)):
                found = self._shrunk(value)
                if scaled.bound_is_sent:  # A negative bound scales the value up, past a fixed one.
                    found = tuple(x if x.bound_is_sent else x.followed("weighted") for x in found)
                return (*found, scaled)
        for value, factor in _both_ways(inputs if operation == "multiply" else ()):
            if flow.is_scalar(factor) and factor in self._private and self._of(value):
                return _then("weighted", self._of(value))
        # Any other step keeps a clipping only if all the client's data in it went through that one.
        first, *others = (self._of(slot) for slot in inputs if slot in self._private)
        for other in others:
            later = {attrs.evolve(x, then="unchanged"): x.then for x in other}
            pairs = ((x, later.get(attrs.evolve(x, then="unchanged"))) for x in first)
            first = tuple(x.followed(then) for x, then in pairs if then)
        return _then("encoded", first)

    def _scaling(self, value: Slot, factor: Slot) -> Clipping | None:
        """The clipping, if the factor is `min(1, bound / norm)` for a norm that covers `value`."""
        quotient: Sequence[Slot] = ()
        for one, other in _both_ways(self._operands(factor, "minimum")):
            quotient = self._operands(other, "divide") if self._is(one, 1) else quotient
        if choice := self._operands(factor, "where"):
            quotient, test = self._operands(choice[1], "divide"), self._operands(choice[0], "less")
            is_same = len(quotient) == len(test) and all(map(self._are_equal, quotient, test))
            quotient = quotient if is_same and self._is(choice[2], 1) else ()
        return self._by_norm("scaled", value, *quotient) if quotient else None

    def _after_zeroing(self, is_kept: Slot, value: Slot) -> tuple[Clipping, ...]:
        found = self._shrunk(value)
        for test in self._operands(is_kept, "logical_and") or [is_kept]:
            for norm in map(self._source, self._operands(test, "isfinite")):
                found = tuple(
                    attrs.evolve(x, skips_nan=False) if x.group == norm.number else x for x in found
                )
            if compared := self._operands(test, "less_equal"):
                zeroed = self._by_norm("zeroed", value, *compared[::-1])
                found += (zeroed,) if zeroed else ()
        return found

    def _after_clamping(self, raised: Slot, high: Slot) -> tuple[Clipping, ...]:
        """The clippings of `minimum(maximum(value, low), high)`, or none for any other formula."""
        if not (operands := self._operands(raised, "maximum", through_casts=False)):
            return ()
        value, low = operands
        bounds = self._numbers.get(low), self._numbers.get(high)
        is_encoding = not _is_float(value) and (bounds[1] or 0) >= _RANGE_OF_AN_ENCODING
        if is_encoding or not (self._is_bound(low) and self._is_bound(high)):
            return ()
        clamped = Clipping("clamped", None, *bounds, self._is_sent(low) or self._is_sent(high))
        return (*_then("encoded", self._of(value)), clamped)

    def _by_norm(
        self, kind: Literal["scaled", "zeroed"], value: Slot, bound: Slot, norm: Slot
    ) -> Clipping | None:
        norm, number = self._source(norm), self._numbers.get(bound)
        if norm not in self._norms:
            self._norms[norm] = self._read_norm(norm)
        order, covered = self._norms[norm] or (None, set())
        is_fit = self._is_bound(bound) and (number is None or number >= _LEAST_BOUND)
        if not is_fit or self._source(value) not in covered:
            return None
        is_sent = self._is_sent(bound)
        return Clipping(kind, order, None, number, is_sent, norm.number, kind == "scaled")

    def _read_norm(self, norm: Slot) -> tuple[Norm, set[Slot]] | None:
        """The order of a norm and the tensors under it, if the slot holds one."""
        order: Norm = "L1"
        join, reduction = "add", "sum"
        if root := self._operands(norm, "sqrt"):
            order, norm = "L2", root[0]
        elif self._operands(norm, "maximum") or self._operands(norm, "max"):
            order, join, reduction = "max", "maximum", "max"
        terms, covered = [norm], set[Slot]()
        while terms:
            term, self._terms_left = terms.pop(), self._terms_left - 1
            if self._terms_left < 0 or not (flow.is_scalar(term) and _is_float(term, 32)):
                return None
            if joined := self._operands(term, join):
                terms += joined
            elif not self._is(term, 0):
                (elements,) = self._operands(term, reduction) or [term]
                factors = self._operands(elements, "multiply" if order == "L2" else "abs")
                if len(tensors := set(map(self._source, factors))) != 1:
                    return None
                if not _is_float(factors[0], 32):
                    return None
                covered |= tensors
        return order, covered

    def _is_choice_of_zeros(self, step: Step) -> bool:
        test, value, other = step.inputs
        has_rank = isinstance(value.type, TensorType) and value.type.shape is not None
        is_same_shape = has_rank and value.type == step.outputs[0].type
        return flow.is_scalar(test) and is_same_shape and self._is(other, 0)

    def _shrunk(self, value: Slot) -> tuple[Clipping, ...]:
        """The clippings of a value once it is scaled down. Its elements may leave their range."""
        found = self._of(value)
        return tuple(x.followed("weighted") if x.kind == "clamped" else x for x in found)

    def _of(self, slot: Slot) -> tuple[Clipping, ...]:
        return self._found.get(slot, ())

    def _source(self, slot: Slot) -> Slot:
        """The slot before any casts that keep a float's value, but for rounding."""
        return self._uncast.get(slot, slot)

    def _operands(self, slot: Slot, name: str, *, through_casts: bool = True) -> Sequence[Slot]:
        """The operands of a slot that the client itself computes by the named operation."""
        step = self._makers.get(slot := self._source(slot) if through_casts else slot)
        return step.inputs if step and slot.at_clients and flow.operation_of(step) == name else ()

    def _is(self, slot: Slot, number: float) -> bool:
        """Whether all of a tensor is this number, whatever the server sends."""
        return self._numbers.get(slot) == number and not self._is_sent(slot)

    def _are_equal(self, one: Slot, other: Slot) -> bool:
        """Whether two slots have one source, or are the same constant written twice."""
        one, other = self._source(one), self._source(other)
        number = self._numbers.get(one)
        is_fixed = number is not None and self._is(one, number) and self._is(other, number)
        return one is other or is_fixed

    def _is_sent(self, slot: Slot) -> bool:
        return not slot.at_clients or slot in self._sent

    def _is_bound(self, slot: Slot) -> bool:
        """Whether a slot has a finite constant or a number of the server's, and no client data."""
        number = self._numbers.get(slot)
        is_given = self._is_sent(slot) if number is None else math.isfinite(number)
        return is_given and flow.is_scalar(slot) and slot not in self._private


def _then(then: Then, clippings: Sequence[Clipping]) -> tuple[Clipping, ...]:
    return tuple(x.followed(then) for x in clippings)


def _both_ways(pair: Sequence[Slot]) -> Iterator[tuple[Slot, Slot]]:
    if pair:
        yield from ((pair[0], pair[1]), (pair[1], pair[0]))


def _is_float(slot: Slot, least_bits: int = 0) -> bool:
    dtype = slot.type.dtype if isinstance(slot.type, TensorType) else np.dtype(object)
    return is_float(dtype) and 8 * dtype.itemsize >= least_bits
