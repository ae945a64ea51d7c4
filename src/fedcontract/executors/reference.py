"""The reference executor: what a program means, with no compiler in the way."""

from __future__ import annotations

import bdb
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.executors.interface import InProcessExecutor, Invocation
from fedcontract.executors.nans import NanError, holds_nan, refuse_nan
from fedcontract.ir import nodes, noise, records, secure, seeds, sums
from fedcontract.ir.arithmetic import Arithmetic, by_name, extremes
from fedcontract.ir.failures import ClientError, ComputationError, blaming
from fedcontract.ir.intrinsics import KEY_OUT_OF_RANGE, SEED, mean_dtype
from fedcontract.ir.leaves import Leaf
from fedcontract.ir.mechanism import Mechanism
from fedcontract.ir.walk import Closure, Site, Walker
from fedcontract.types.algebra import CLIENTS, FederatedType, Type
from fedcontract.types.parts import (
    Array,
    Elements,
    Listed,
    PerClient,
    Records,
    assemble,
    at_clients,
    filled,
    member_at_position,
    parts_of,
    stacked,
    tensor_types,
)

_COMBINING = {"federated_sum", "federated_mean", "federated_min", "federated_max", "sequence_sum"}


class ReferenceExecutor(InProcessExecutor):
    """Interprets the uncompiled IR, one client after another, in the calling thread.

    With `eager`, the Python function behind each `tf_computation` runs on real values, in place of
    its graph. With `check_nan`, the first step whose result holds a NaN ends the call.
    """

    def __init__(self, *, eager: bool = False, check_nan: bool = False) -> None:
        self._eager = eager
        self._interpreter = _CheckingInterpreter if check_nan else _Interpreter

    def evaluate(self, invocation: Invocation, argument: Any) -> Any:
        interpreter = self._interpreter(invocation, eager=self._eager)
        return interpreter.call(Site(invocation.seed), Closure(invocation.body), argument)


@attrs.frozen(eq=False)
class _Mapped(Elements):
    """The result of `sequence_map`, left for later because a record sum may take the map over."""

    source: Elements
    call: tuple[Site, Closure]
    client: str | None
    read: Callable[[], Elements]

    def __iter__(self) -> Iterator[Sequence[Array]]:
        return iter(self.read())


class _Interpreter(Walker):
    def __init__(self, invocation: Invocation, *, eager: bool) -> None:
        self._client_ids = invocation.client_ids
        self._noise_key = invocation.noise_key
        self._min_records = invocation.min_records
        self._sums_records = "sequence_record_sum" in nodes.intrinsics_in(invocation.body)
        self._client: str | None = None  # Whose work is being done, if not the server's.
        self._eager = eager
        self._has_aggregated = self._has_sent_since = False

    def _intrinsic(self, site: Site, name: str, result: Type, inputs: Sequence[Any]) -> Any:
        value = super()._intrinsic(site, name, result, inputs)
        if name in ("federated_broadcast", "federated_select"):
            self._has_sent_since = self._has_aggregated
        elif isinstance(result, FederatedType) and result.placement is not CLIENTS:
            self._has_aggregated |= any(isinstance(x, PerClient) for x in parts_of(tuple(inputs)))
        return value

    def constant(self, site: Site, array: Array) -> Array:
        return array

    def arithmetic(self, site: Site, op: Arithmetic, *operands: Array) -> Array:
        with blaming(site.origin):
            return op.evaluate(*operands)

    def leaf(self, site: Site, leaf: Leaf, parts: Sequence[Any]) -> Sequence[Any]:
        run = leaf.run_eagerly if self._eager else leaf.run
        with blaming(site.origin):
            seed = self.local_seed(site, SEED) if leaf.is_random else None
            return leaf.checked(run(parts, seed))

    def local_seed(self, site: Site, result: Type) -> Array:
        return seeds.mix(site.seed, site.salt)

    def _each_client(self, site: Site, value: Any, work: Callable[[Site, Any], Any]) -> list[Any]:
        """What `work` gives for each client's member of a value."""
        results, failures = [], list[tuple[str, Exception]]()
        for position, client in enumerate(self._client_ids):
            here, self._client = _within(site, seeds.from_text(client)), client
            try:
                results.append(work(here, member_at_position(value, position)))
            except NanError as error:
                raise error.at_client(client) from None
            except ComputationError as error:
                if isinstance(error.__cause__, bdb.BdbQuit):  # The user left the debugger.
                    raise
                failures.append((client, error))
        self._client = None
        if failures:
            failure = ClientError(failures)
            failure.follows_an_aggregate = self._has_sent_since
            raise failure
        return results

    def _members(self, value: Any) -> list[Any]:
        return [member_at_position(value, position) for position in range(len(self._client_ids))]

    def federated_map(
        self, site: Site, result: FederatedType, function: Closure, value: Any = ()
    ) -> Any:
        if result.placement is not CLIENTS:
            return self.call(site.locally(site.seed), function, value)
        members = self._each_client(
            site, value, lambda here, member: self.call(here, function, member)
        )
        return at_clients(result, members)

    federated_eval = federated_map

    def federated_client_seeds(self, site: Site, result: Type, seed: Array) -> PerClient:
        return PerClient([seeds.mix(seed, seeds.from_text(client)) for client in self._client_ids])

    federated_secret_seeds = federated_client_seeds

    def federated_sum(self, site: Site, result: Type, value: Any) -> Any:
        with blaming(site.origin):
            return _summed(result, map(parts_of, self._members(value)), sums.WideSum)

    def federated_min(self, site: Site, result: Type, value: Any) -> Any:
        return _combined(result, self._members(value), np.minimum, lambda dtype: extremes(dtype)[1])

    def federated_max(self, site: Site, result: Type, value: Any) -> Any:
        return _combined(result, self._members(value), np.maximum, lambda dtype: extremes(dtype)[0])

    def federated_mean(self, site: Site, result: Type, value: Any, weight: Any = None) -> Any:
        weights = self._members(np.asarray(1) if weight is None else weight)
        total_weight = np.sum(weights, dtype=np.float64)
        means = []
        for tensor, part in zip(tensor_types(result), parts_of(value), strict=True):
            dtype, pairs = mean_dtype(tensor.dtype), zip(self._members(part), weights, strict=True)
            with np.errstate(all="ignore"):
                total = sum((x * w.astype(dtype) for x, w in pairs), filled(tensor, 0))
                means.append(np.asarray(total / total_weight.astype(dtype), tensor.dtype))
        return assemble(result, means)

    def federated_secure_sum(self, site: Site, result: Type, value: Any, max_input: Any) -> Any:
        def checked(here: Site, member: Any) -> list[Array]:
            pairs = zip(parts_of(member), itertools.cycle(parts_of(max_input)))
            return [secure.checked_input(self, here, *pair) for pair in pairs]

        terms, totals = self._each_client(site, value, checked), []
        for index, tensor in enumerate(tensor_types(result)):
            total = filled(tensor, 0).astype(np.int64)
            for term in terms:
                total = secure.add(self, site, total, term[index])
            totals.append(secure.checked_total(self, site, total, tensor))
        return assemble(result, totals)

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
        # Two groups, so that a wrong `merge` shows in a unit test as it would on a cluster.
        groups, first_half = [zero, zero], (len(self._client_ids) + 1) // 2

        def take_in(here: Site, member: Any) -> None:
            group, item = member
            groups[group] = self.call(here, accumulate, (groups[group], item))

        halves = PerClient(
            [int(position >= first_half) for position in range(len(self._client_ids))]
        )
        self._each_client(site.at(0), (halves, value), take_in)
        total = groups[0]
        if len(self._client_ids) > 1:
            total = self.call(site.at(1).locally(site.seed), merge, tuple(groups))
        return self.call(site.at(2).locally(site.seed), report, total)

    def federated_collect(self, site: Site, result: Type, value: Any) -> Elements:
        return Listed([parts_of(member) for member in self._members(value)])

    def federated_which(self, site: Site, result: Type, flags: Any) -> Array:
        pairs = zip(self._client_ids, self._members(flags), strict=True)
        return np.array([client.encode() for client, flag in pairs if flag], object)

    def federated_noise(self, site: Site, result: Type, like: Any) -> Any:
        draws = [
            noise.standard_normal(self._noise_key, site.at(index).path, tensor)
            for index, tensor in enumerate(tensor_types(result))
        ]
        return assemble(result, draws)

    def federated_is_masked(self, site: Site, result: Type) -> Array:
        return np.asarray(False)

    def federated_select(
        self, site: Site, result: Type, keys: Any, max_key: Array, table: Any, select: Closure
    ) -> PerClient:
        def choose(here: Site, own_keys: Array) -> Elements:
            secure.in_range(self, here, own_keys, max_key, KEY_OUT_OF_RANGE)
            rows = [(_within(here, index), np.asarray(key)) for index, key in enumerate(own_keys)]
            return Listed([parts_of(self.call(there, select, (table, key))) for there, key in rows])

        return PerClient(self._each_client(site, keys, choose))

    def sequence_map(
        self, site: Site, result: Type, function: Closure, sequence: Elements
    ) -> Elements:
        element, client = function.body.type_signature.children()[0], self._client

        def read() -> Elements:
            reader, self._client = self._client, client
            try:
                with blaming(site.origin):
                    items = enumerate(assemble(element, parts) for parts in sequence)
                    calls = (self.call(_within(site, at), function, item) for at, item in items)
                    return Listed([parts_of(value) for value in calls])
            finally:
                self._client = reader

        if self._sums_records:
            return _Mapped(sequence, (site, function), client, functools.cache(read))
        return read()

    def sequence_record_sum(
        self, site: Site, result: Type, sequence: Elements, function: Closure, *numbers: float
    ) -> Any:
        chain = [(site, function)]
        while isinstance(sequence, _Mapped) and sequence.client == self._client:
            chain.insert(0, sequence.call)
            sequence = sequence.source
        element = chain[0][1].body.type_signature.children()[0]

        def share(seed: Array, *parts: Any) -> list[Array]:
            return parts_of(self.call_in_turn(chain, seed, assemble(element, parts)))

        key = records.sum_key(
            records.site_key(self._noise_key, self._client), site.path, site.turns
        )
        with blaming(site.origin):
            rules = tensor_types(result), Mechanism.of(numbers), key, self._min_records
            totals = records.record_sum(sequence, records.OneByOne(share), *rules, may_fail=True)
        return assemble(result, totals)

    def sequence_range(self, site: Site, result: Type, count: float) -> Elements:
        return Records([np.arange(int(count), dtype=np.int32)], int(count))

    def sequence_reduce(
        self, site: Site, result: Type, sequence: Elements, value: Any, step: Closure
    ) -> Any:
        element = step.body.type_signature.children()[0].children()[1]
        with blaming(site.origin):
            for index, parts in enumerate(sequence):
                value = self.call(_within(site, index), step, (value, assemble(element, parts)))
        return value

    def sequence_sum(self, site: Site, result: Type, sequence: Elements) -> Any:
        with blaming(site.origin):
            return _summed(result, sequence, sums.over_sequence)

    def sequence_stack(self, site: Site, result: Type, sequence: Elements) -> Any:
        with blaming(site.origin):
            return assemble(result, stacked(sequence, tensor_types(result)))

    def sequence_length(self, site: Site, result: Type, sequence: Elements) -> Array:
        with blaming(site.origin):
            return np.asarray(sum(1 for _ in sequence), np.int32)


class _CheckingInterpreter(_Interpreter):
    """Looks for NaN in the result of each step that computes something."""

    def arithmetic(self, site: Site, op: Arithmetic, *operands: Array) -> Array:
        return refuse_nan(site.origin, operands, super().arithmetic(site, op, *operands))

    def leaf(self, site: Site, leaf: Leaf, parts: Sequence[Any]) -> Sequence[Any]:
        results = tuple(super().leaf(site, leaf, parts))
        return refuse_nan(site.origin, tuple(parts), results, leaf.type_signature)

    def _intrinsic(self, site: Site, name: str, result: Type, inputs: Sequence[Any]) -> Any:
        value = super()._intrinsic(site, name, result, inputs)
        if name in _COMBINING and holds_nan(value):
            for client, member in zip(self._client_ids, self._members(tuple(inputs)), strict=True):
                if name.startswith("federated") and holds_nan(member):
                    raise NanError.of(site.origin, "result", "argument").at_client(client)
            refuse_nan(site.origin, tuple(inputs), value)
        return value


def _within(site: Site, salt: Any) -> Site:
    return site.locally(seeds.mix(site.seed, salt), salt)


def _summed(
    result: Type, rows: Iterable[Sequence[Array]], way: Callable[[np.dtype[Any]], sums.WideSum]
) -> Any:
    tensors, apply = tensor_types(result), by_name(Arithmetic.evaluate)
    ways = [way(tensor.dtype) for tensor in tensors]
    partials = [wide.widened(apply, filled(x, 0)) for wide, x in zip(ways, tensors, strict=True)]
    for row in rows:
        for wide, partial, term in zip(ways, partials, row, strict=True):
            pairs = zip(partial, wide.widened(apply, term), strict=True)
            partial[:] = [apply("add", *pair) for pair in pairs]
    totals = zip(ways, partials, strict=True)
    return assemble(result, [wide.narrowed(apply, partial) for wide, partial in totals])


def _combined(
    result: Type, members: Sequence[Any], combine: np.ufunc, neutral: Callable[[np.dtype[Any]], Any]
) -> Any:
    rows, totals = [parts_of(member) for member in members], []
    for column, tensor in enumerate(tensor_types(result)):
        start = filled(tensor, neutral(tensor.dtype))
        with np.errstate(all="ignore"):
            totals.append(
                np.asarray(functools.reduce(combine, (row[column] for row in rows), start))
            )
    return assemble(result, totals)
