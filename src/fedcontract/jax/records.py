"""A JAX leaf applied to many records, each as if it were alone.

A leaf that was traced here may run under `vmap`. StableHLO cannot, so a loaded one runs in a loop.
"""

from __future__ import annotations

import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs
import jax
import numpy as np
from jax.extend import core

from fedcontract.fusion.records import as_shares, lanes_pay, replaced
from fedcontract.ir.shares import Shares
from fedcontract.jax import devices, factors, ops
from fedcontract.types.parts import Array

# Under `vmap`, a loop runs in lanes that would never reach it, a custom rule may do anything, and
# a convolution's gradient gains less than the padding costs.
_NOT_MAPPED = frozenset({"while", "custom_vmap_call", "conv_general_dilated"})
# Under `vmap`, all lanes would draw from the first one's key.
_ONE_KEY = "stablehlo.rng_bit_generator"
# With arguments and results of so few bytes, a call takes longer than the program.
_LIGHT = 2**16

_log = logging.getLogger("fedcontract")


def over_records(name: str, exported: Any, jaxpr: Any, varying: Sequence[bool]) -> Any:
    """The fastest way that a leaf's program and types allow, or None if it must run by itself."""
    ends, reaches = [*exported.in_avals, *exported.out_avals], ops.ops_in(exported)
    is_static = all(isinstance(size, int) for aval in ends for size in aval.shape)
    if not (is_static and any(varying) and set(reaches.values()) == {"pure"}):
        return None
    function: Any
    if jaxpr is None:
        stored, widths = factors.of_stablehlo(exported)
        function, results, has_lanes = stored.call, stored.out_avals, False
    else:
        flat, widths = factors.of_jaxpr(jaxpr)
        function, results = core.jaxpr_as_fun(flat), flat.out_avals
        own_bytes = _bytes_in(x.aval for equation in flat.eqns for x in equation.outvars)
        shared_bytes = _bytes_in(itertools.compress(exported.in_avals, np.logical_not(varying)))
        has_lanes = (
            _NOT_MAPPED.isdisjoint(_primitives(jaxpr.jaxpr))
            and _ONE_KEY not in reaches
            and lanes_pay(own_bytes, shared_bytes)
            and _has_rules(function, exported.in_avals, varying)
        )
    _log.debug("records: %s runs %s", name, "in lanes" if has_lanes else "in a loop")

    def for_all(*parts: Any) -> Any:
        def for_one(own: Sequence[Any]) -> Any:
            return function(*replaced(parts, varying, own))

        columns = list(itertools.compress(parts, varying))
        return jax.vmap(for_one)(columns) if has_lanes else jax.lax.map(for_one, columns)

    takes_all = has_lanes or _bytes_in([*exported.in_avals, *results]) <= _LIGHT
    compiled = functools.partial(jax.jit, compiler_options=devices.compiler_options())
    return _OverRecords(compiled(for_all if takes_all else function), takes_all, varying, widths)


@attrs.frozen(eq=False)
class _OverRecords:
    """Calls a program once for all rows, or else for each record."""

    program: Any
    takes_all: bool
    varying: Sequence[bool]
    widths: Sequence[int]

    def __call__(self, parts: Sequence[Array], seeds: Any, rows: Array) -> list[Shares]:
        with jax.enable_x64(True):
            if self.takes_all:
                results = [np.asarray(result)[rows] for result in self.program(*parts)]
            else:
                results = self._one_by_one(parts, rows)
        return as_shares(results, self.widths)

    def _one_by_one(self, parts: Sequence[Array], rows: Array) -> list[Array]:
        columns = [column[rows] for column in itertools.compress(parts, self.varying)]
        pairs = zip(parts, self.varying, strict=True)
        shared = [None if varies else jax.device_put(part) for part, varies in pairs]
        count, results = len(columns[0]), list[Array]()
        for at, own in enumerate(zip(*columns, strict=True)):
            outputs = self.program(*replaced(shared, self.varying, own))
            results = results or [np.empty((count, *x.shape), x.dtype) for x in outputs]
            for result, output in zip(results, outputs, strict=True):
                result[at] = output
        return results


def _has_rules(function: Callable[..., Any], avals: Sequence[Any], varying: Sequence[bool]) -> bool:
    """Whether `vmap` has a rule for each primitive. It has none for the call of a loaded leaf."""
    pairs = zip(avals, varying, strict=True)
    parts = [jax.ShapeDtypeStruct((1,) * varies + x.shape, x.dtype) for x, varies in pairs]
    try:
        with jax.enable_x64(True):
            jax.eval_shape(jax.vmap(function, [0 if x else None for x in varying]), *parts)
    except NotImplementedError:
        return False
    return True


def _primitives(jaxpr: Any) -> Iterator[str]:
    yield from (equation.primitive.name for equation in jaxpr.eqns)
    for inner in core.subjaxprs(jaxpr):
        yield from _primitives(inner)


def _bytes_in(avals: Iterable[Any]) -> int:
    return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in avals)
