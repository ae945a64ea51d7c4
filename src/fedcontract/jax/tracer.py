"""Tracing a Python function that uses JAX into a leaf."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fedcontract.ir.leaves import check_numeric
from fedcontract.jax import programs
from fedcontract.jax.leaf import JaxLeaf, precision_for
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.context import Context, use_context
from fedcontract.tracing.signatures import Definition
from fedcontract.types import containers
from fedcontract.types.algebra import FunctionType, StructType, TensorType, Type
from fedcontract.types.dtypes import STRING
from fedcontract.types.mismatch import expect, mismatch
from fedcontract.types.parts import in_containers, tensor_types
from fedcontract.types.source import function_line, type_error
from fedcontract.types.values import infer_type, paired_parts, to_array

# A type does not say which unknown sizes are equal, and JAX must know. These ways to group them,
# by the parameter's field, the part and the axis, are tried in turn.
_GROUPINGS: tuple[Callable[[int, int, int], Hashable], ...] = (
    lambda field, part, axis: (part, axis),
    lambda field, part, axis: (field, axis),
    lambda field, part, axis: axis,
    lambda field, part, axis: (),
)
# JAX keeps a trace of `jnp.add` and its like for each shape, for ever. Sizes of two scopes are
# never equal, so a scope for each leaf would add traces even for shapes that JAX has seen.
_SCOPE = jax.export.SymbolicScope()
# Where JAX keeps its traces of the functions that it is given for a loop, a branch or a checkpoint.
_BODY_CACHES = {
    "jax._src.interpreters.partial_eval": "trace_to_jaxpr",
    "jax._src.ad_checkpoint": "_trace_to_jaxpr",
}


class _WideConstantError(Exception):
    """A function returns a 64-bit constant, which JAX would cut to 32 bits."""


def trace_jax(definition: Definition) -> JaxLeaf:
    """Run a function on abstract arrays, and keep its StableHLO as a leaf."""
    _forget_bodies()
    try:
        return _to_leaf(definition)
    except _WideConstantError:
        pass
    with jax.enable_x64(True):
        return _to_leaf(definition)


def _forget_bodies() -> None:
    """Have JAX run the body of a loop or a branch again, since a value that it reads may be new."""
    try:
        for module, name in _BODY_CACHES.items():
            getattr(sys.modules[module], name).cache_clear()
    except (KeyError, AttributeError):  # The public way also drops all compiled programs.
        jax.clear_caches()


def _to_leaf(definition: Definition) -> JaxLeaf:
    parameter, result_types = definition.parameter or StructType([]), list[Type]()
    check_numeric(parameter, definition.name, "JAX")

    # Its name, and that of its parameter, are stored.
    def leaf(*parts: Any) -> list[Any]:
        with use_context(_Inlining()):
            result = _call_on_arrays(definition, parts)
        result_types.append(infer_type(result))
        return containers.flatten(result)

    function = jax.jit(leaf)
    with precision_for(parameter):
        arguments, traced = _trace(function, parameter)
        _refuse_callbacks(traced.jaxpr.jaxpr, definition.name)
        exported = jax.export.export(function, platforms=programs.PLATFORMS)(*arguments)
        payload = programs.write(exported)
    signature = FunctionType(definition.parameter, result_types[-1])
    source = function_line(definition.function)
    return JaxLeaf(definition.name, signature, payload, source, function, traced.jaxpr)


def _call_on_arrays(definition: Definition, parts: Sequence[Any]) -> Any:
    """What a function returns, with a JAX array for each tensor, given one for each part."""
    parameter = definition.parameter
    argument = None if parameter is None else in_containers(parameter, parts)
    result = definition.call(argument)
    return containers.map_structure(lambda leaf: _returned(leaf, definition.name), result)


def _trace(function: Any, parameter: Type) -> tuple[list[Any], Any]:
    """The most general abstract arguments that a function accepts, and its trace on them."""
    *general, narrowest = dict.fromkeys(tuple(_shapes(parameter, x)) for x in _GROUPINGS)
    for shapes in general:
        try:
            return _trace_on(function, parameter, shapes)
        except Exception:  # A fault of any other kind comes up again below.
            continue
    return _trace_on(function, parameter, narrowest)


def _trace_on(function: Any, parameter: Type, shapes: Sequence[str]) -> tuple[list[Any], Any]:
    arguments = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=_SCOPE), tensor.dtype)
        for shape, tensor in zip(shapes, tensor_types(parameter), strict=True)
    ]
    return arguments, function.trace(*arguments)


def _shapes(parameter: Type, group: Callable[[int, int, int], Hashable]) -> Iterator[str]:
    """Each part's shape in JAX's notation, with one name for each group of unknown sizes."""
    fields = parameter.children() if isinstance(parameter, StructType) else [parameter]
    tensors = [(at, tensor) for at, field in enumerate(fields) for tensor in tensor_types(field)]
    names: dict[Hashable, str] = {}
    for part, (field, tensor) in enumerate(tensors):
        yield ",".join(
            names.setdefault(group(field, part, axis), f"n{len(names)}")
            if size is None
            else str(size)
            for axis, size in enumerate(tensor.shape or ())
        )


def _refuse_callbacks(jaxpr: Any, name: str) -> None:
    for equation in jaxpr.eqns:
        if equation.primitive.name.endswith(("callback", "debug_print")):
            raise type_error(
                f"{name} calls back into Python, as jax.debug.print does, so it cannot be stored.",
                "Use a python_computation, or debug with ReferenceExecutor(eager=True) and print.",
            )
    for inner in core.subjaxprs(jaxpr):
        _refuse_callbacks(inner, name)


def _returned(leaf: Any, name: str) -> Any:
    if leaf is None:
        raise type_error(f"{name} returns None.", "Return a value, or () for nothing.")
    if jax.export.is_symbolic_dim(leaf):
        return jnp.asarray(leaf, np.int32)
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        raise type_error(f"{name} returns a random key.", "Return jax.random.key_data(key).")
    declared = infer_type(leaf)
    if not isinstance(declared, TensorType) or declared.dtype == STRING:
        raise mismatch("of a tensor of numbers", declared, f"as the result of {name}")
    if isinstance(leaf, jax.Array):
        return leaf
    if jax.dtypes.canonicalize_dtype(declared.dtype) != declared.dtype:
        raise _WideConstantError
    return jnp.asarray(to_array(leaf, declared))


def _parts(value: Any, declared: Type) -> list[Any]:
    """A JAX array for each part of a call's argument."""
    return [_part(*pair) for pair in paired_parts(value, declared)]


def _part(value: Any, declared: Type) -> Any:
    assert isinstance(declared, TensorType)
    if any(isinstance(leaf, jax.Array) for leaf in containers.flatten(value)):
        array = jnp.asarray(value)
    else:
        array = jnp.asarray(to_array(value, declared))
    expect(declared, infer_type(array))
    return array


class _Inlining(Context):
    """Calls of computations while a JAX function is being traced."""

    def invoke(self, computation: Computation, argument: Any) -> Any:
        leaf, declared = computation.body, computation.type_signature
        if not isinstance(leaf, JaxLeaf):
            raise type_error(
                f"{leaf.name} is not a JAX computation, so it cannot be called inside one.",
                "Call both from a federated computation.",
            )
        parts = [] if declared.parameter is None else _parts(argument, declared.parameter)
        results = (leaf.function or leaf.exported.call)(*parts)
        pairs = zip(results, tensor_types(declared.result), strict=True)
        # The caller may have 64-bit defaults where this leaf had none.
        return in_containers(declared.result, (x.astype(tensor.dtype) for x, tensor in pairs))
