"""A leaf's program changed to give each outer product among its results as the two factors.

A dense layer's gradient for one record is such a product, and is by far the largest thing in it.
Each function here also returns the *widths*: the number of arrays that stand for each result.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from fedcontract.jax import programs
from fedcontract.jax.padded import padding


def of_jaxpr(traced: Any) -> tuple[Any, list[int]]:
    """For a leaf that was traced here: a closed jaxpr with no more than its results need."""
    with jax.enable_x64(True):  # This evaluation inlines the calls, which may hide a product.
        closed = jax.make_jaxpr(lambda *x: padding.evaluate(traced, x, True)[0])(*traced.in_avals)
    makers = {id(x): equation for equation in closed.jaxpr.eqns for x in equation.outvars}

    def factors(result: Any) -> list[Any] | None:
        equation = makers.get(id(result))
        match equation and equation.primitive.name, equation:
            case "transpose", core.JaxprEqn(invars=[matrix], params={"permutation": (1, 0)}):
                return (found := factors(matrix)) and found[::-1]
            case "dot_general", core.JaxprEqn(invars=pair, params={"dimension_numbers": axes}):
                avals = [x.aval for x in pair]
                if _is_outer(result.aval, avals, *axes):
                    return list(pair)
        return None

    groups = [factors(result) or [result] for result in closed.jaxpr.outvars]
    results = [atom for group in groups for atom in group]
    live, kept = set(map(id, results)), []
    for equation in reversed(closed.jaxpr.eqns):
        if not live.isdisjoint(map(id, equation.outvars)):
            live.update(map(id, equation.invars))
            kept.append(equation)
    jaxpr = closed.jaxpr.replace(eqns=kept[::-1], outvars=results)
    return core.ClosedJaxpr(jaxpr, closed.consts), list(map(len, groups))


def of_stablehlo(exported: jax.export.Exported) -> tuple[Any, list[int]]:
    """For a leaf that was loaded: another exported function."""
    with programs.module_of(exported) as module:
        main: Any = ir.SymbolTable(module.operation)["main"]
        end = list(main.body.blocks[0])[-1]
        groups = [_factors(result) or [result] for result in end.operands]
        if (widths := list(map(len, groups))) == [1] * len(groups):
            return exported, widths
        results = [value for group in groups for value in group]
        avals = [
            jax.ShapeDtypeStruct(tuple(value.type.shape), declared.dtype)
            for group, declared in zip(groups, exported.out_avals, strict=True)
            for value in group
        ]
        ir.Operation.create("func.return", operands=results, ip=ir.InsertionPoint(end))
        end.operation.erase()
        signature = ir.FunctionType.get(main.type.inputs, [value.type for value in results])
        main.attributes["function_type"] = ir.TypeAttr.get(signature)
        main.attributes["res_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get()] * len(results))
        changed = programs.serialized(module)

    # JAX alone knows all the fields that describe a function's results.
    blank = jax.jit(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in avals])
    with jax.enable_x64(True):
        described = jax.export.export(blank, platforms=programs.PLATFORMS)(*exported.in_avals)
    own = "module_kept_var_idx", "calling_convention_version", "uses_global_constants"
    kept = {name: getattr(exported, name) for name in own}
    return dataclasses.replace(described, mlir_module_serialized=changed, **kept), widths


def _factors(result: Any) -> list[Any] | None:
    op = result.owner
    match getattr(op, "name", None):
        case "stablehlo.transpose" if list(op.attributes["permutation"]) == [1, 0]:
            return (found := _factors(op.operands[0])) and found[::-1]
        case "stablehlo.case" if len(op.results) == 1:  # JAX writes a product for each platform.
            branches = [list(region.blocks[0]) for region in op.regions]
            first, *others = (_factors(branch[-1].operands[0]) for branch in branches)
            if all(len(branch) == 2 for branch in branches) and all(x == first for x in others):
                return first
        case "stablehlo.dot_general":
            axes = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
            contracted = axes.lhs_contracting_dimensions, axes.rhs_contracting_dimensions
            avals = list(map(_aval, op.operands))
            if _is_outer(_aval(result), avals, contracted, [axes.lhs_batching_dimensions]):
                return list(op.operands)
    return None


def _aval(value: Any) -> Any:
    """As much of a value's type as `_is_outer` reads."""
    dtype = {"f32": np.float32, "f64": np.float64}.get(str(value.type.element_type), np.bool_)
    return jax.ShapeDtypeStruct(tuple(value.type.shape), dtype)


def _is_outer(result: Any, pair: Sequence[Any], contracted: Any, batched: Any) -> bool:
    """Whether a product's operands each have one axis of its result, and no other longer than 1."""
    if len(result.shape) != 2 or 0 in result.shape or any(batched):
        return False
    return result.dtype in (np.float32, np.float64) and all(
        (x.ndim, x.size, x.dtype) == (len(axes) + 1, size, result.dtype)
        for x, axes, size in zip(pair, contracted, result.shape, strict=True)
    )
