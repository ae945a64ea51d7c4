"""The range checks around a secure sum, in arithmetic that any walker can do."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.walk import Site, Walker
from fedcontract.types.algebra import TensorType
from fedcontract.types.dtypes import dtype_name

_WIDEN = Arithmetic("cast", text="int64")
_MAX_BITS = 62


def in_range(walker: Walker, site: Site, value: Any, bound: Any, message: str) -> Any:
    """The value, if all of it lies from 0 to `bound`; otherwise the step fails."""
    wide, bound = walker.arithmetic(site, _WIDEN, value), walker.arithmetic(site, _WIDEN, bound)
    zero = walker.constant(site, np.asarray(0, np.int64))
    above = walker.arithmetic(site, Arithmetic("less_equal"), zero, wide)
    below = walker.arithmetic(site, Arithmetic("less_equal"), wide, bound)
    inside = walker.arithmetic(site, Arithmetic("logical_and"), above, below)
    everywhere = walker.arithmetic(site, Arithmetic("all"), inside)
    return walker.arithmetic(site, Arithmetic("require", text=message), everywhere, value)


def as_bound(walker: Walker, site: Site, max_input: Any) -> Any:
    """A secure sum's greatest input, as int64."""
    return walker.arithmetic(site, _WIDEN, max_input)


def bound_of_bitwidth(walker: Walker, site: Site, bitwidth: Any) -> Any:
    """The greatest input that has the given number of bits."""
    one, two, most = (walker.constant(site, np.asarray(n, np.int64)) for n in (1, 2, _MAX_BITS))
    message = f"The bitwidth of a secure sum must be from 0 to {_MAX_BITS}."
    bits = as_bound(walker, site, in_range(walker, site, bitwidth, most, message))
    power = walker.arithmetic(site, Arithmetic("power"), two, bits)
    return walker.arithmetic(site, Arithmetic("subtract"), power, one)


def checked_input(walker: Walker, site: Site, value: Any, bound: Any) -> Any:
    """A client's term of a secure sum, as int64."""
    message = (
        "An input of a secure sum is negative or above the sum's bound, "
        "or one of the two overflows int64."
    )
    return walker.arithmetic(site, _WIDEN, in_range(walker, site, value, bound, message))


def add(walker: Walker, site: Site, left: Any, right: Any) -> Any:
    """The sum of two int64 terms. Once it overflows it stays negative, and never wraps back."""
    total = walker.arithmetic(site, Arithmetic("add"), left, right)
    least = walker.arithmetic(site, Arithmetic("minimum"), left, right)
    zero = walker.constant(site, np.asarray(0, np.int64))
    has_overflowed = walker.arithmetic(site, Arithmetic("less"), least, zero)
    return walker.arithmetic(site, Arithmetic("where"), has_overflowed, least, total)


def checked_total(walker: Walker, site: Site, total: Any, declared: TensorType) -> Any:
    """A secure sum's int64 total in the declared dtype, if it fits."""
    name = dtype_name(declared.dtype)
    limit = "int64" if name == "uint64" else name  # The protocol has no room for more.
    most = walker.constant(site, np.asarray(np.iinfo(limit).max, np.int64))
    message = f"The secure sum overflows: its total does not fit in {limit}."
    total = in_range(walker, site, total, most, message)
    return walker.arithmetic(site, Arithmetic("cast", text=name), total)
