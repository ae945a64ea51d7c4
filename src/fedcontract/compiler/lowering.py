"""Each intrinsic in terms of the plan's few primitives."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedcontract.compiler.plan import (
    Aggregate,
    Block,
    Collect,
    Fold,
    IsMasked,
    Kind,
    Label,
    Noise,
    RecordSum,
    SiteSlots,
    Slot,
    Stack,
    Transform,
    Unstack,
    Which,
)
from fedcontract.compiler.recorder import Recorder
from fedcontract.ir import secure, sums
from fedcontract.ir.arithmetic import extremes
from fedcontract.ir.intrinsics import KEY_OUT_OF_RANGE, MAX_RANGE, SEED, mean_dtype
from fedcontract.ir.leaves import Leaf
from fedcontract.ir.mechanism import Mechanism
from fedcontract.ir.nodes import MAX_NODES, Program
from fedcontract.ir.noise import KEY_BYTES
from fedcontract.ir.walk import Closure, Site
from fedcontract.types.algebra import CLIENTS, FederatedType, SequenceType, TensorType, Type
from fedcontract.types.dtypes import dtype_name
from fedcontract.types.parts import Array, assemble, filled, part_types, parts_of, tensor_types

_COMBINE: dict[Kind, str] = {"sum": "add", "min": "minimum", "max": "maximum"}


class Lowering(Recorder):
    """Walks a program, and records it as steps and aggregates."""

    def __init__(self) -> None:
        super().__init__()
        (self.seed,) = self.slots([SEED])
        (self.client_seeds,) = self.slots([SEED], at_clients=True)
        self.labels: list[Label] = []
        # The slots of the clients (True) and of the server, once they take a record sum.
        self.sites: dict[bool, SiteSlots] = {}
        self._maps: dict[Slot, tuple[Site, Closure, Slot, int]] = {}
        self._walked = self._walked_again = 0

    def call(self, site: Site, function: Closure, argument: Any = ()) -> Any:
        self._walked += len(function.body.nodes) if isinstance(function.body, Program) else 1
        return super().call(site, function, argument)

    def _intrinsic(self, site: Site, name: str, result: Type, inputs: Sequence[Any]) -> Any:
        """Lower an intrinsic, and keep the names of its fields and function, which slots lack."""
        value = super()._intrinsic(site, name, result, inputs)
        if site.is_local:
            return value
        if name in ("federated_map", "federated_eval"):
            function, *argument = inputs
            self.labels.append(Label("result", function.body.name, result, value))
            if argument and isinstance(result, FederatedType) and result.placement is CLIENTS:
                self.labels.append(Label("argument", "", _parameter(function), *argument))
        elif name in ("federated_value", "federated_zip", "federated_broadcast"):
            self.labels.append(Label("result", "", result, value))
        else:
            self.labels.append(Label("aggregate", name, result, value))
        return value

    def leaf(self, site: Site, leaf: Leaf, parts: Sequence[Any]) -> Sequence[Slot]:
        record = super().leaf
        if part_types(leaf.type_signature.result):
            return record(site, leaf, parts)
        # Only its outputs say where a step runs, so a leaf with none goes in a loop of one turn.
        row = self.constant(site, np.zeros(1, bool))
        (once,) = self.record(site.origin, Unstack(), [row], [SequenceType(np.bool_)])
        self._fold(site, leaf.type_signature.result, once, [], lambda *_: record(site, leaf, parts))
        return ()

    def federated_map(
        self, site: Site, result: FederatedType, function: Closure, value: Any = ()
    ) -> Any:
        if result.placement is not CLIENTS:
            return self.call(site.locally(site.seed), function, value)
        with self.on_clients():
            return self.call(self.within(site, self.client_seeds), function, value)

    federated_eval = federated_map

    def federated_client_seeds(self, site: Site, result: Type, seed: Slot) -> Slot:
        with self.on_clients():
            return self.apply(site, "mix_seed", seed, self.client_seeds)

    def federated_secret_seeds(self, site: Site, result: Type, seed: Slot) -> Slot:
        self.secrets.add(own := self.federated_client_seeds(site, result, seed))
        return own

    def federated_sum(self, site: Site, result: Type, value: Any) -> Any:
        return assemble(result, [self._aggregate(site, "sum", x) for x in parts_of(value)])

    def federated_min(self, site: Site, result: Type, value: Any) -> Any:
        return assemble(result, [self._aggregate(site, "min", x) for x in parts_of(value)])

    def federated_max(self, site: Site, result: Type, value: Any) -> Any:
        return assemble(result, [self._aggregate(site, "max", x) for x in parts_of(value)])

    def federated_mean(
        self, site: Site, result: Type, value: Any, weight: Slot | None = None
    ) -> Any:
        tensors = tensor_types(result)
        dtypes = [mean_dtype(tensor.dtype) for tensor in tensors]
        with self.on_clients():
            terms = [self._cast(site, *pair) for pair in zip(parts_of(value), dtypes, strict=True)]
            if weight is None:
                weight = self.constant(site, np.asarray(1, np.int64))
            else:
                factors = {each: self._cast(site, weight, each) for each in dict.fromkeys(dtypes)}
                terms = [
                    self.apply(site, "multiply", term, factors[dtype])
                    for term, dtype in zip(terms, dtypes, strict=True)
                ]
            weight = self._cast(site, weight, np.dtype(np.float64))
        *totals, total_weight = [self._aggregate(site, "sum", term) for term in (*terms, weight)]
        means = []
        for total, dtype, tensor in zip(totals, dtypes, tensors, strict=True):
            mean = self.apply(site, "divide", total, self._cast(site, total_weight, dtype))
            means.append(self._cast(site, mean, tensor.dtype))
        return assemble(result, means)

    def federated_secure_sum(self, site: Site, result: Type, value: Any, max_input: Any) -> Any:
        limits = [secure.as_bound(self, site, limit) for limit in parts_of(max_input)]
        parts = parts_of(value)
        bounds = list(itertools.islice(itertools.cycle(limits), len(parts)))
        with self.on_clients():
            terms = [
                secure.checked_input(self, site, *pair) for pair in zip(parts, bounds, strict=True)
            ]
        totals = [self._aggregate(site, "secure_sum", *x) for x in zip(terms, bounds, strict=True)]
        pairs = zip(totals, tensor_types(result), strict=True)
        return assemble(result, [secure.checked_total(self, site, *pair) for pair in pairs])

    def federated_secure_sum_bitwidth(self, site: Site, result: Type, value: Any, bits: Any) -> Any:
        bounds = tuple(secure.bound_of_bitwidth(self, site, width) for width in parts_of(bits))
        return self.federated_secure_sum(site, result, value, bounds)

    def federated_aggregate(
        self,
        site: Site,
        result: Type,
        value: Any,
        zero: Any,
        accumulate: Closure,
        merge: Closure,
        report: Closure,
    ) -> Any:
        partial, merged = _parameter(accumulate).children()[0], _parameter(merge).children()[0]
        count = len(part_types(merged))

        def take_in(*so_far: Slot) -> list[Slot]:
            here = self.within(site.at(0), self.client_seeds)
            return parts_of(self.call(here, accumulate, (assemble(partial, so_far), value)))

        def join(*both: Slot) -> list[Slot]:
            pair = assemble(merged, both[:count]), assemble(merged, both[count:])
            return parts_of(self.call(site.at(1).locally(site.seed), merge, pair))

        with self.on_clients():
            step = self.block(part_types(partial), take_in)
        totals = self.slots(part_types(_parameter(report)))
        start = self.block([], lambda: parts_of(zero))
        join_block = self.block(2 * part_types(merged), join)
        self.items.append(
            Aggregate("custom", tuple(parts_of(value)), totals, start, step, join_block)
        )
        return self.call(site.at(2).locally(site.seed), report, assemble(merged, totals))

    def federated_collect(self, site: Site, result: FederatedType, value: Any) -> Slot:
        return self.record(site.origin, Collect(), parts_of(value), [result.member])[0]

    def federated_which(self, site: Site, result: FederatedType, flag: Slot) -> Slot:
        return self.record(site.origin, Which(), [flag], [result.member])[0]

    def federated_noise(self, site: Site, result: Type, like: Any) -> Any:
        draws = [
            self.record(site.origin, Noise(site.at(index).path), (), [tensor])[0]
            for index, tensor in enumerate(tensor_types(result))
        ]
        return assemble(result, draws)

    def federated_is_masked(self, site: Site, result: FederatedType) -> Slot:
        return self.record(site.origin, IsMasked(), (), [result.member])[0]

    def federated_select(
        self,
        site: Site,
        result: FederatedType,
        keys: Slot,
        max_key: Slot,
        table: Any,
        select: Closure,
    ) -> Slot:
        def choose(index: Slot, key: Slot) -> list[Slot]:
            return parts_of(self.call(self.within(here, index), select, (table, key)))

        with self.on_clients():
            here = self.within(site, self.client_seeds)
            keys = secure.in_range(self, site, keys, max_key, KEY_OUT_OF_RANGE)
            rows = self.record(site.origin, Unstack(), [keys], [SequenceType(np.int32)])
            body = self.block([SEED, TensorType(np.int32)], choose)
            return self.record(site.origin, Transform(body), rows, [result.member])[0]

    def sequence_map(self, site: Site, result: Type, function: Closure, sequence: Slot) -> Slot:
        (element,) = sequence.type.children()

        def convert(index: Slot, *parts: Slot) -> list[Slot]:
            return parts_of(self.call(self.within(site, index), function, assemble(element, parts)))

        before = self._walked
        body = self.block([SEED, *part_types(element)], convert)
        (mapped,) = self.record(site.origin, Transform(body), [sequence], [result])
        self._maps[mapped] = site, function, sequence, self._walked - before
        return mapped

    def sequence_record_sum(
        self, site: Site, result: Type, sequence: Slot, function: Closure, *numbers: float
    ) -> Any:
        # The maps that made the records become part of the function, and so fail as it does.
        chain = [(site, function)]
        while sequence in self._maps and sequence.at_clients == self.at_clients:
            self.absorbed.add(sequence)
            there, earlier, sequence, size = self._maps[sequence]
            chain.append((there, earlier))
            self._walked_again += size
        if self._walked_again > MAX_NODES:
            raise ValueError(f"The maps before record sums come to over {MAX_NODES:,} nodes.")
        (element,) = sequence.type.children()

        def share(seed: Slot, *parts: Slot) -> list[Slot]:
            return parts_of(self.call_in_turn(chain[::-1], seed, assemble(element, parts)))

        if self.at_clients not in self.sites:
            types = TensorType(np.uint8, [KEY_BYTES]), TensorType(np.int64), TensorType(np.bool_)
            self.sites[self.at_clients] = SiteSlots(*self.slots(types))
        own, body = self.sites[self.at_clients], self.block([SEED, *part_types(element)], share)
        op = RecordSum(body, Mechanism.of(numbers), site.path)
        inputs = sequence, own.key, own.min_records, own.may_fail, *site.turns
        return assemble(result, self.record(site.origin, op, inputs, part_types(result)))

    def sequence_range(self, site: Site, result: Type, count: float) -> Slot:
        rows = self.constant(site, _numbers_in_order()[: int(count)])
        return self.record(site.origin, Unstack(), [rows], [result])[0]

    def sequence_reduce(
        self, site: Site, result: Type, sequence: Slot, zero: Any, step: Closure
    ) -> Any:
        (element,) = sequence.type.children()

        def take_in(index: Slot, parts: Sequence[Slot], carried: Sequence[Slot]) -> list[Slot]:
            pair = assemble(result, carried), assemble(element, parts)
            return parts_of(self.call(self.within(site, index), step, pair))

        return self._fold(site, result, sequence, parts_of(zero), take_in)

    def sequence_sum(self, site: Site, result: Type, sequence: Slot) -> Any:
        return self._sum_along(site, result, sequence, lambda parts: parts)

    def sequence_stack(self, site: Site, result: Type, sequence: Slot) -> Any:
        return assemble(result, self.record(site.origin, Stack(), [sequence], part_types(result)))

    def sequence_length(self, site: Site, result: Type, sequence: Slot) -> Any:
        one = np.asarray(1, np.int32)
        return self._sum_along(site, result, sequence, lambda _: [self.constant(site, one)])

    def _sum_along(
        self, site: Site, result: Type, sequence: Slot, terms: Callable[..., Sequence[Slot]]
    ) -> Any:
        """The sum of what `terms` makes of each element's parts.

        It is one step, since the two ends of a deployment compare the outline of a client's steps.
        """
        tensors, apply = tensor_types(result), functools.partial(self.apply, site)
        ways = [sums.over_sequence(tensor.dtype) for tensor in tensors]

        def widen(*parts: Slot) -> list[Slot]:
            pairs = zip(ways, parts, strict=True)
            return [slot for wide, part in pairs for slot in wide.widened(apply, part)]

        def add(_: Slot, parts: Sequence[Slot], carried: Sequence[Slot]) -> list[Slot]:
            return [apply("add", *pair) for pair in zip(carried, widen(*terms(parts)), strict=True)]

        def narrow(*carried: Slot) -> list[Slot]:
            rest = iter(carried)
            return [wide.narrowed(apply, [next(rest) for _ in wide.dtypes]) for wide in ways]

        zeros = [self.constant(site, filled(tensor, 0)) for tensor in tensors]
        before = self.block(tensors, widen)
        after = self.block([slot.type for slot in before.results], narrow)
        return self._fold(site, result, sequence, zeros, add, before, after)

    def _fold(
        self,
        site: Site,
        result: Type,
        sequence: Slot,
        start: Sequence[Slot],
        step: Any,
        widen: Block | None = None,
        narrow: Block | None = None,
    ) -> Any:
        element, outputs = part_types(sequence.type.children()[0]), part_types(result)
        if not outputs:  # A loop that is there for its effects still needs an output.
            flag = self.constant(site, np.asarray(True))
            self._fold(site, flag.type, sequence, [flag], lambda i, x, same: step(i, x, ()) or same)
            return assemble(result, [])
        body = self.block(
            [SEED, *element, *([slot.type for slot in widen.results] if widen else outputs)],
            lambda index, *rest: step(index, rest[: len(element)], rest[len(element) :]),
        )
        fold = Fold(body, widen, narrow)
        return assemble(result, self.record(site.origin, fold, [sequence, *start], outputs))

    def _cast(self, site: Site, slot: Slot, dtype: np.dtype[Any]) -> Slot:
        if isinstance(slot.type, TensorType) and slot.type.dtype == dtype:
            return slot
        return self.apply(site, "cast", slot, text=dtype_name(dtype))

    def _aggregate(self, site: Site, kind: Kind, part: Slot, *bounds: Slot) -> Slot:
        """Each part has its own aggregate, so that one which nothing reads never leaves a client.

        A term of a plain sum travels in its own dtype, and is widened on arrival.
        """
        (tensor,), apply = tensor_types(part.type), functools.partial(self.apply, site)
        wide = sums.WideSum(tensor.dtype) if kind == "sum" else None
        types = [TensorType(dtype, tensor.shape) for dtype in wide.dtypes] if wide else [tensor]
        neutral = extremes(tensor.dtype)[kind == "min"] if kind in ("min", "max") else 0

        def combine(*both: Slot) -> list[Slot]:
            if kind == "secure_sum":
                return [secure.add(self, site, *both)]
            pairs = zip(both[: len(types)], both[len(types) :], strict=True)
            return [apply(_COMBINE[kind], *pair) for pair in pairs]

        def take_in(*so_far: Slot) -> list[Slot]:
            term = wide.widened(apply, part) if wide else [part]
            return combine(*so_far, *term)

        zero = self.block([], lambda: [self.constant(site, filled(x, neutral)) for x in types])
        merge = self.block(2 * types, combine)
        with self.on_clients():
            step = self.block(types, take_in)
        totals = self.slots(types)
        self.items.append(Aggregate(kind, (part,), totals, zero, step, merge, bounds))
        return wide.narrowed(apply, totals) if wide else totals[0]


@functools.cache
def _numbers_in_order() -> Array:
    """One array for every `sequence_range`, so that a short file cannot ask for much memory."""
    return np.broadcast_to(np.arange(MAX_RANGE, dtype=np.int32), MAX_RANGE)


def _parameter(function: Closure) -> Type:
    return function.body.type_signature.children()[0]
