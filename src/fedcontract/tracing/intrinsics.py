"""The federated and sequence operators, as users call them. Their type rules are in `ir`."""

from __future__ import annotations

import contextlib
from numbers import Real
from typing import Any

import numpy as np

from fedcontract.ir import intrinsics as rules
from fedcontract.ir import nodes
from fedcontract.ir.mechanism import Mechanism
from fedcontract.tracing import signatures
from fedcontract.tracing.computation import Computation, Polymorphic
from fedcontract.tracing.undecorated import trace_undecorated
from fedcontract.tracing.value import Value, active_trace, to_value, unpacked
from fedcontract.types import containers
from fedcontract.types.algebra import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    Placement,
    StructType,
    TensorType,
    Type,
    checked_placement,
    contains,
)
from fedcontract.types.mismatch import mismatch
from fedcontract.types.parts import in_containers, part_types, tensor_types
from fedcontract.types.values import describe, to_array


def federated_value(value: Any, placement: Placement) -> Value:
    """Place a constant or an unplaced value: `T -> T@placement`."""
    return _record("federated_value", value, placement=checked_placement(placement))


def federated_eval(fn: Any, placement: Placement) -> Value:
    """Run a function of no argument at the server, or on each client."""
    active_trace("federated_eval")
    return _record("federated_eval", _function(fn, None), placement=checked_placement(placement))


def federated_broadcast(value: Any) -> Value:
    """Give every client the server's value: `T@SERVER -> T@CLIENTS`."""
    return _record("federated_broadcast", _placed("federated_broadcast", value))


def federated_map(fn: Any, arg: Any) -> Value:
    """Apply a function where a value is placed: `{T}@CLIENTS -> {U}@CLIENTS`, or at the server.

    A tuple or dict of placed values is zipped first.
    """
    if isinstance(fn, Value) and not isinstance(fn.type_signature, FunctionType):
        raise _not_a_function(fn)
    value = _placed("federated_map", arg)
    given = value.type_signature
    function = _function(fn, rules.mapped_member(given))
    parameter = _parameter(function)
    if parameter is not None and isinstance(given, FederatedType):
        if not contains(parameter, FederatedType, FunctionType):
            value = to_value(value, FederatedType(parameter, given.placement))
    return _record("federated_map", function, value)


federated_apply = federated_map  # Its name in early releases of TensorFlow Federated.


def federated_zip(value: Any) -> Value:
    """Turn a struct of values with one placement into a placed struct."""
    return _record("federated_zip", value)


def federated_sum(value: Any) -> Value:
    """Add up the clients' values: `{T}@CLIENTS -> T@SERVER`. With no clients it is zero.

    An integer total is exact. If it does not fit its dtype, the call fails.
    """
    return _record("federated_sum", _placed("federated_sum", value))


def federated_mean(value: Any, weight: Any = None) -> Value:
    """Average the clients' floats, weighted or not. With no clients or no weight it is NaN."""
    operands = [value] if weight is None else [value, weight]
    return _record("federated_mean", *(_placed("federated_mean", each) for each in operands))


def federated_min(value: Any) -> Value:
    """The elementwise least of the clients' values. With no clients, the dtype's greatest."""
    return _record("federated_min", _placed("federated_min", value))


def federated_max(value: Any) -> Value:
    """The elementwise greatest of the clients' values. With no clients, the dtype's least."""
    return _record("federated_max", _placed("federated_max", value))


def federated_secure_sum(value: Any, max_input: Any) -> Value:
    """Add up integers from 0 to `max_input`, marking the sum as one to be kept secret in its parts.

    A simulation checks the range and adds in the clear. `max_input` is one integer, or a struct
    with one for each tensor.
    """
    return _secure_sum("federated_secure_sum", value, max_input)


def federated_secure_sum_bitwidth(value: Any, bitwidth: Any) -> Value:
    """Like `federated_secure_sum`, for integers from 0 to `2**bitwidth - 1`."""
    return _secure_sum("federated_secure_sum_bitwidth", value, bitwidth)


def federated_aggregate(value: Any, zero: Any, accumulate: Any, merge: Any, report: Any) -> Value:
    """Aggregate in a way of your own.

    The clients are split into groups. Each starts from `zero` and takes in its values with
    `accumulate`; `merge` joins two groups, and `report` turns the total into the result. The
    grouping is the executor's choice, so `zero` must be neutral and `merge` associative.
    """
    name = "federated_aggregate"
    value = _placed(name, value)
    item = rules.member_at(CLIENTS, value.type_signature, name)
    zero, accumulate = _fold(zero, accumulate, item)
    partial = rules.accumulator(zero.type_signature, item, accumulate.type_signature, name)
    merge = _function(merge, StructType([partial, partial]))
    merged = rules.accumulator(partial, partial, merge.type_signature, name)
    return _record(name, value, zero, accumulate, merge, _function(report, merged))


def federated_collect(value: Any) -> Value:
    """Send every client's value to the server as it is: `{T}@CLIENTS -> T*@SERVER`."""
    return _record("federated_collect", _placed("federated_collect", value))


def federated_reduce(value: Any, zero: Any, op: Any) -> Value:
    """Fold the clients' values at the server, in the clients' order.

    With no way to merge partial results, every value travels to the server as it is. Prefer
    `federated_aggregate`.
    """
    return sequence_reduce(federated_collect(value), zero, op)


def federated_which(flag: Any) -> Value:
    """The ids of the clients whose flag is true, in order: `{bool}@CLIENTS -> str[?]@SERVER`."""
    return _record("federated_which", flag)


def federated_noise(like: Any) -> Value:
    """Standard normal noise with the dtypes and shapes of a value: `T@SERVER -> T@SERVER`.

    It comes from a secret key that is new for each call, so no seed repeats it. Only the type of
    `like` is used.
    """
    return _record("federated_noise", _placed("federated_noise", like))


def federated_is_masked() -> Value:
    """Whether this call hides the terms of its secure sums from the server: `-> bool@SERVER`."""
    return _record("federated_is_masked")


def federated_select(client_keys: Any, max_key: Any, server_val: Any, select_fn: Any) -> Value:
    """Give each client the sequence of `select_fn(server_val, key)` for its int32 keys.

    Keys run from 0 to `max_key`, which is at the server. Clients receive all of `server_val` and
    choose from it themselves, so the server does not learn their keys.
    """
    name = "federated_select"
    operands = [_placed(name, each) for each in (client_keys, max_key, server_val)]
    table = rules.member_at(SERVER, operands[-1].type_signature, name)
    return _record(name, *operands, _function(select_fn, StructType([table, np.int32])))


def federated_client_seeds(seed: Any) -> Value:
    """A seed for each client, from a server's and its id: `int64@SERVER -> {int64}@CLIENTS`."""
    return _record("federated_client_seeds", seed)


def federated_secret_seeds(seed: Any) -> Value:
    """A seed for each client that a server cannot know: `int64@SERVER -> {int64}@CLIENTS`.

    A deployed client draws it anew from its operating system. A simulation gives what
    `federated_client_seeds(seed)` gives, and so repeats.
    """
    return _record("federated_secret_seeds", seed)


def sequence_map(fn: Any, arg: Any) -> Value:
    """Apply a function to each element of a sequence, which may be placed: `T* -> U*`."""
    value = _start("sequence_map", arg)
    if isinstance(value.type_signature, FederatedType):
        return federated_map(lambda sequence: sequence_map(fn, sequence), value)
    element = rules.element_of(value.type_signature, "sequence_map")
    return _record("sequence_map", _function(fn, element), value)


def sequence_reduce(value: Any, zero: Any, op: Any) -> Value:
    """Fold a sequence in order, as `op(op(zero, first), second)`. It and `zero` may be placed."""
    value = _start("sequence_reduce", value)
    if not isinstance(value.type_signature, FederatedType):
        element = rules.element_of(value.type_signature, "sequence_reduce")
        return _record("sequence_reduce", value, *_fold(zero, op, element))
    if contains(to_value(zero).type_signature, FederatedType):
        return federated_map(
            lambda sequence, start: sequence_reduce(sequence, start, op), (value, zero)
        )
    return federated_map(lambda sequence: sequence_reduce(sequence, zero, op), value)


def sequence_sum(value: Any) -> Value:
    """Add up the elements of a sequence, which may be placed: `T* -> T`.

    An integer total is exact. If it does not fit its dtype, the step fails.
    """
    return _of_sequence("sequence_sum", value)


def sequence_record_sum(
    records: Any,
    fn: Any,
    *,
    clip: float | None = None,
    noise_multiplier: float = 0.0,
    sampling_rate: float = 1.0,
) -> Value:
    """Add up `fn(record)` over a sequence, which may be placed, in a way that a site can trust.

    The site takes each record with chance `sampling_rate`, scales its result down to an L2 norm of
    `clip`, adds up, and adds Gaussian noise with deviation `noise_multiplier * clip`. The sampling
    and the noise come from the site's own secret. The total is float32 if `fn` gives float32 or a
    narrower float, and float64 otherwise.

    With noise, a record on which `fn` fails or is not finite adds nothing. Without, an element to
    which some records, but fewer than the site's `min_records`, added something is withheld as NaN.

    >>> @fc.federated_computation(fc.SequenceType(np.float32))
    ... def total(records):
    ...     return fc.sequence_record_sum(records, lambda x: 2 * x, clip=5.0)
    >>> print(total([1.0, 2.0, 100.0]))
    11.0
    """
    name = "sequence_record_sum"
    numbers = Mechanism(
        None if clip is None else _constant(clip, "clip"),
        _constant(noise_multiplier, "noise_multiplier"),
        _constant(sampling_rate, "sampling_rate"),
    ).numbers

    def summed(sequence: Any) -> Value:
        sequence = to_value(sequence)
        function = _function(fn, rules.element_of(sequence.type_signature, name))
        return _record(name, sequence, function, numbers=numbers)

    value = _start(name, records)
    is_placed = isinstance(value.type_signature, FederatedType)
    return federated_map(lambda sequence: summed(sequence), value) if is_placed else summed(value)


def sequence_range(count: int) -> Value:
    """The sequence 0, 1, ... of `count` numbers, for a loop whose length the audit can see."""
    return _record("sequence_range", numbers=(_constant(count, "count"),))


def local_seed() -> Value:
    """An int64 seed that differs by call, client and element of a sequence, as a leaf's does."""
    return _record("local_seed")


def sequence_length(value: Any) -> Value:
    """Count the elements of a sequence, which may be placed: `T* -> int32`."""
    return _of_sequence("sequence_length", value)


def sequence_stack(value: Any) -> Value:
    """Make the elements of a sequence, which may be placed, the rows of tensors: `T* -> T[?]`."""
    return _of_sequence("sequence_stack", value)


def _secure_sum(name: str, value: Any, bound: Any) -> Value:
    value, bound = _placed(name, value), unpacked(bound)
    member = rules.member_at(CLIENTS, value.type_signature, name)
    if isinstance(member, StructType) and containers.fields_of(bound) is not None:
        # The IR pairs tensors with bounds by position, so named bounds are put in that order.
        tensors = in_containers(member, part_types(member))
        bound = tuple(containers.flatten(containers.map_structure(lambda _, x: x, tensors, bound)))
    return _record(name, value, bound)


def _of_sequence(name: str, value: Any) -> Value:
    value = _start(name, value)
    if isinstance(value.type_signature, FederatedType):
        return federated_map(lambda sequence: _record(name, sequence), value)
    return _record(name, value)


def _record(
    name: str, *operands: Any, placement: Placement | None = None, numbers: tuple[float, ...] = ()
) -> Value:
    op = nodes.Intrinsic(name, placement, numbers)
    return active_trace(name).emit(op, *map(to_value, operands))


def _constant(number: Any, name: str) -> float:
    if isinstance(number, bool) or not isinstance(number, Real):
        way_out = "It is fixed in the contract, so that a site can check it before anything runs."
        raise mismatch("of a Python number", describe(number), f"as {name}", way_out)
    return float(number)


def _start(name: str, operand: Any) -> Value:
    active_trace(name)
    return to_value(operand)


def _placed(name: str, operand: Any) -> Value:
    value = _start(name, operand)
    given = value.type_signature
    is_unzipped = isinstance(given, StructType) and contains(given, FederatedType)
    return federated_zip(value) if is_unzipped else value


def _parameter(function: Value) -> Type | None:
    declared = function.type_signature
    return declared.parameter if isinstance(declared, FunctionType) else None


def _not_a_function(given: Any) -> TypeError:
    return mismatch("of a function", describe(given), way_out="Check the order of the arguments.")


def _function(function: Any, argument: Type | None) -> Value:
    """A function value. One with no declared types is traced for the given argument."""
    if isinstance(function, Polymorphic):
        return to_value(function.fn_for_argument_type(argument))
    if isinstance(function, Computation | Value):
        return to_value(function)
    if not callable(function):
        raise _not_a_function(function)
    return to_value(
        trace_undecorated(signatures.define(function, [] if argument is None else [argument]))
    )


def _fold(zero: Any, step: Any, item: Type) -> tuple[Value, Value]:
    """The start and the step of a fold, with a constant start in the dtype that the step needs."""
    if isinstance(step, Computation | Value):
        function = to_value(step)
        pair = _parameter(function)
        is_pair = isinstance(pair, StructType) and len(pair) == 2
        return to_value(zero, pair.children()[0] if pair and is_pair else None), function
    start = to_value(zero)
    try:
        function = _function(step, StructType([start.type_signature, item]))
    except TypeError:
        # `0` and `np.zeros(2)` have their dtypes by default, and the step may want the items'.
        start = to_value(containers.map_structure(lambda x: _number_like(x, item), zero))
        function = _function(step, StructType([start.type_signature, item]))
    result = function.type_signature.children()[-1]
    if start.type_signature.is_assignable_from(result):
        return start, function
    with contextlib.suppress(TypeError):  # The type rule has the better message.
        start = to_value(zero, result)
    if result.is_assignable_from(start.type_signature):
        function = _function(step, StructType([result, item]))
    return start, function


def _number_like(number: Any, item: Type) -> Any:
    """A constant in the first of the item's dtypes that can hold it."""
    if isinstance(number, int | float | np.ndarray):
        for tensor in tensor_types(item):
            with contextlib.suppress(TypeError):
                return to_array(number, TensorType(tensor.dtype, None))
    return number
