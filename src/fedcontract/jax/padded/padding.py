"""Evaluating a jaxpr on padded arrays, with the result that it has on the rows that are real.

A leaf is traced with a symbol for each unknown size. Here the symbol has two values: the padded
size for shapes, and the true one wherever the function reads it as a number, as a mean does.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fedcontract.fusion.driver import NotFusableError
from fedcontract.jax.padded import masks

_CALLS = frozenset({"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"})


class Padded(NamedTuple):
    """An array of which only the first `rows` are real. The others hold anything."""

    array: Any
    rows: Any


def evaluate(jaxpr: Any, arguments: Sequence[Any], is_active: Any) -> tuple[list[Any], Any]:
    """A closed jaxpr's results, and a flag that is true if sizes which must be equal differ.

    Its loops stop at once unless `is_active`, since they might never end on made-up values.
    """
    sizes: dict[str, int] = {}
    counts: dict[str, Any] = {}
    differ: Any = np.False_
    for argument, aval in zip(arguments, jaxpr.in_avals, strict=True):
        array, rows = argument if isinstance(argument, Padded) else (argument, None)
        for axis, (size, symbol) in enumerate(zip(array.shape, aval.shape, strict=True)):
            if isinstance(symbol, int):
                continue
            count = None if axis else rows
            known = sizes.setdefault(str(symbol), size), counts.setdefault(str(symbol), count)
            if not size or known[0] != size or (known[1] is None) != (count is None):
                raise NotFusableError("sizes that are zero, or differ")
            differ |= count is not None and known[1] != count
    padded = {symbol: count for symbol, count in counts.items() if count is not None}
    evaluator = _Evaluator(sizes, padded, is_active)
    results = evaluator.run(jaxpr, [x.array if isinstance(x, Padded) else x for x in arguments])
    return list(map(evaluator.marked, results, jaxpr.out_avals)), differ


@attrs.frozen(eq=False)
class _Evaluator:
    """Evaluates a jaxpr. `sizes` has each symbol's padded size, and `counts` its true size."""

    sizes: Mapping[str, int]
    counts: Mapping[str, Any]
    is_active: Any

    def run(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr = closed.jaxpr if isinstance(closed, core.ClosedJaxpr) else closed
        values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
        values.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> Any:
            value = atom.val if isinstance(atom, core.Literal) else values[atom]
            return value if isinstance(value, jax.Array) else jnp.asarray(value, atom.aval.dtype)

        for equation in jaxpr.eqns:
            results = self._equation(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def marked(self, array: Any, aval: Any) -> Any:
        counts = self._padding(aval)
        if counts.keys() - {0}:
            raise NotFusableError("a result that is padded along a later axis")
        return Padded(array, counts[0]) if counts else array

    def _equation(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        name, given = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.run(given.get("jaxpr") or given["call_jaxpr"], operands)
        match name:
            case "dim_as_value":
                size = self._count(given["dim"])
                size = self._concrete(given["dim"]) if size is None else size
                return [jnp.asarray(size, equation.outvars[0].aval.dtype)]
            case "scan":
                return self._scan(equation, operands)
            case "while":
                return self._while(given, operands)
            case "cond":
                branches = [lambda *x, own=own: self.run(own, x) for own in given["branches"]]
                return list(jax.lax.switch(operands[0], branches, *operands[1:]))
        if self.sizes and list(core.jaxprs_in_params(given)) and not name.startswith("scatter"):
            raise NotFusableError(f"{name}, which has a function inside")
        params = {key: self._concrete(value) for key, value in given.items()}
        inputs = [self._padding(atom.aval) for atom in equation.invars]
        outputs = [self._padding(atom.aval) for atom in equation.outvars]
        if any(inputs) or any(outputs):
            use = masks.Use(equation, operands, params, inputs, outputs)
            with jax.disable_jit():  # Or JAX keeps a trace of each mask's ops, for ever.
                masks.protect(use)
        if name == "conv_general_dilated":
            return [_convolve(*operands, **params)]
        results = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(params))
        return results if equation.primitive.multiple_results else [results]

    def _scan(self, equation: Any, operands: list[Any]) -> list[Any]:
        params = equation.params
        if self._count(params["length"]) is not None:
            raise NotFusableError("a scan over the padded rows")
        # JAX's releases record these counts in different ways, but shapes always show them.
        carried = _unscanned(equation.outvars, params["jaxpr"].out_avals)
        start = _unscanned(equation.invars, params["jaxpr"].in_avals) - carried
        constants, rest = operands[:start], operands[start:]

        def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.run(params["jaxpr"], [*constants, *carry, *row])
            return results[:carried], results[carried:]

        length, reverse = self._concrete(params["length"]), params["reverse"]
        last, rows = jax.lax.scan(step, rest[:carried], rest[carried:], length, reverse)
        return [*last, *rows]

    def _while(self, params: Mapping[str, Any], operands: list[Any]) -> list[Any]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return jax.lax.while_loop(
            lambda x: self.is_active & self.run(params["cond_jaxpr"], [*operands[:first], *x])[0],
            lambda x: self.run(params["body_jaxpr"], [*operands[first:second], *x]),
            operands[second:],
        )

    def _padding(self, aval: Any) -> dict[int, Any]:
        """The true size of each axis that is padded."""
        counts = {axis: self._count(size) for axis, size in enumerate(aval.shape)}
        return {axis: count for axis, count in counts.items() if count is not None}

    def _count(self, size: Any) -> Any:
        """The true value of a size, or None if it is the same as the padded one."""
        padded = [name for name in re.findall(r"\w+", str(size)) if name in self.counts]
        if not padded:
            return None
        if len(padded) > 1 or not re.fullmatch(r"[\w*]+", str(size)):
            raise NotFusableError(f"the size {size}, which is no multiple of the padded one")
        others = [factor for factor in str(size).split("*") if factor != padded[0]]
        if not others:  # A product with 1 would be traced for each operand of each op.
            return self.counts[padded[0]]
        return self.counts[padded[0]] * math.prod(self.sizes.get(x) or int(x) for x in others)

    def _concrete(self, param: Any) -> Any:
        if type(param) in (tuple, list):
            return type(param)(map(self._concrete, param))
        if not jax.export.is_symbolic_dim(param):
            return param
        text = re.sub(r"\w+", lambda word: str(self.sizes.get(word[0], word[0])), str(param))
        return jax.export.symbolic_shape(text)[0]


def _unscanned(outside: Sequence[Any], inside: Sequence[Any]) -> int:
    """How many of a scan's operands or results have no more axes than in its body."""
    pairs = zip(outside, inside, strict=True)
    return sum(len(atom.aval.shape) == len(aval.shape) for atom, aval in pairs)


def _convolve(left: Any, right: Any, *, dimension_numbers: Any, **params: Any) -> Any:
    """A convolution with its channels last. Inside a loop, XLA on a CPU is fast for no other."""
    inputs, kernel, outputs = dimension_numbers
    space = range(len(inputs) - 2)
    channels_last = (0, len(space) + 1, *(axis + 1 for axis in space))
    kernel_last = (len(space) + 1, len(space), *space)
    result = jax.lax.conv_general_dilated_p.bind(
        left.transpose(inputs[0], *inputs[2:], inputs[1]),
        right.transpose(*kernel[2:], kernel[1], kernel[0]),
        dimension_numbers=jax.lax.ConvDimensionNumbers(channels_last, kernel_last, channels_last),
        **params,
    )
    return result.transpose(np.argsort([outputs[0], *outputs[2:], outputs[1]]).tolist())
