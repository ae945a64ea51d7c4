"""What the factories share: checks of their arguments, and the frame of a process."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators.factory import UnweightedAggregationFactory
from fedcontract.ir.intrinsics import SECURE_SUMS
from fedcontract.ir.nodes import intrinsics_in
from fedcontract.templates import (
    AggregationProcess,
    EstimationProcess,
    IterativeProcess,
    MeasuredProcessOutput,
)
from fedcontract.templates.processes import parameters_of
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import federated_value, federated_zip
from fedcontract.types.algebra import (
    CLIENTS,
    SERVER,
    FederatedType,
    StructType,
    TensorType,
    Type,
    to_type,
)
from fedcontract.types.dtypes import is_real_number, kind_of
from fedcontract.types.mismatch import expect, fields_by_path, mismatch
from fedcontract.types.parts import in_containers, is_static, tensor_types
from fedcontract.types.source import type_error

_KINDS = {"floating-point": "f", "integer or floating-point": "iuf", "numeric": "iufc"}


def aggregation_process(
    initialize: Callable[[], Any],
    aggregate: Callable[..., MeasuredProcessOutput],
    value_type: Type,
    weight_type: Type | None = None,
) -> AggregationProcess:
    """Trace two Python functions into a process. With a `weight_type`, it takes a weight."""
    initialize_fn = federated_computation(initialize)
    types = [initialize_fn.type_signature.result, FederatedType(value_type, CLIENTS)]
    if weight_type is not None:
        types.append(FederatedType(weight_type, CLIENTS))
    return AggregationProcess(initialize_fn, federated_computation(aggregate, *types))


def nothing() -> Any:
    """An empty struct at the server: no state, or no measurements."""
    return federated_value((), SERVER)


def record(**fields: Any) -> Any:
    """Zip placed values into one placed struct with these field names."""
    return federated_zip(collections.OrderedDict(fields))


def shape_of(tensor: TensorType) -> list[int]:
    """The shape of a tensor type that `checked_values` has accepted."""
    return [size or 0 for size in tensor.shape or ()]


def cast_to(whole: Type, tensors: Iterable[Any]) -> Any:
    """Tensors in the dtypes and the containers of a type."""
    return in_containers(whole, map(arrays.cast, tensors, (x.dtype for x in tensor_types(whole))))


def is_secure(process: IterativeProcess) -> bool:
    """Whether a process has a secure sum. Factories around it then use secure sums too."""
    return not intrinsics_in(process.next.body).isdisjoint(SECURE_SUMS)


def checked_values(value_type: Any, kind: str, factory: str) -> Type:
    """The type of a factory's values. It must hold only tensors of one kind and known shape."""
    whole = to_type(value_type)
    for path, part in fields_by_path(whole, "value"):
        if not isinstance(part, TensorType):
            way_out = "Give the type of one client's tensors, with no placement."
        elif kind_of(part.dtype) not in _KINDS[kind]:
            way_out = "Cast it on the clients, or aggregate it apart, as with SumFactory."
        elif not is_static(part):
            way_out = "All clients' tensors must have one known shape."
        else:
            continue
        raise mismatch(f"of a {kind} tensor", part, f"at {path} in {factory}", way_out)
    return whole


def checked_weight(weight_type: Any, factory: str) -> TensorType:
    """The type of a factory's weights, which must be a real scalar."""
    weight = to_type(weight_type)
    if not (
        isinstance(weight, TensorType) and weight.shape == () and kind_of(weight.dtype) in "iuf"
    ):
        raise mismatch("of an integer or float scalar", weight, f"as the weight of {factory}")
    return weight


def checked_sum_factory(factory: Any, name: str) -> UnweightedAggregationFactory:
    """Return the argument if it is an unweighted factory, and raise an error otherwise."""
    if not isinstance(factory, UnweightedAggregationFactory):
        raise type_error(
            f"Expected an UnweightedAggregationFactory as {name}, but got {type(factory).__name__}."
        )
    return factory


def check_number(
    number: Any, name: str, wanted: str = "", holds: Callable[[Any], bool] = lambda _: True
) -> None:
    """Refuse an argument unless it is a finite number for which a condition holds."""
    if isinstance(number, bool) or not is_real_number(number):
        raise type_error(f"Expected a number as {name}, but got {type(number).__name__}.")
    if not math.isfinite(number) or not holds(number):
        raise ValueError(f"{name} must be {wanted or 'finite'}, but got {number}.")


def check_whole(number: Any, name: str, least: int, most: int = 2**31 - 1) -> None:
    """Refuse an argument unless it is an integer in a range."""
    wanted = f"an integer from {least} to {most}"
    check_number(number, name, wanted, lambda x: least <= x <= most and x == int(x))


def check_estimator(process: EstimationProcess, name: str) -> None:
    """Refuse a process unless it learns a float32 bound from a float32 on each client."""
    wanted = StructType([process.state_type, FederatedType(np.float32, CLIENTS)])
    expect(parameters_of(process), wanted, f"as the arguments of the next of {name}")
    reported = process.report.type_signature.result
    expect(FederatedType(np.float32, SERVER), reported, f"from the report of {name}")
