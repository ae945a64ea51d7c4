"""The gradient of a term that a user adds to the loss.

The term is traced once into the IR, where whatever it closes over, such as the server's weights,
becomes an input. The model's framework then runs that arithmetic under its own differentiation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fedcontract import arrays
from fedcontract.ir import nodes
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf
from fedcontract.ir.walk import Closure, Site, Walker
from fedcontract.learning.models.local import LocalModel
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.value import NeedsTensorsError
from fedcontract.types.algebra import TensorType
from fedcontract.types.dtypes import is_float
from fedcontract.types.mismatch import mismatch
from fedcontract.types.parts import Array, assemble
from fedcontract.types.source import type_error
from fedcontract.types.values import infer_type

_ALLOWED = "can use only operators, fc.arrays and trees"


def gradient_function(model: LocalModel, term: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The function from traced trainable weights to the gradient of `term` at those weights."""

    def loss_term(weights: Any) -> Any:
        return call_hook(term, weights)

    weights_type = infer_type(model.initial_weights.trainable)
    try:
        traced = federated_computation(loss_term, weights_type)
    except NeedsTensorsError as error:
        # The error's last line advises a framework's computation, which `_check` would refuse.
        problem = str(error).rsplit("\n", 1)[0]
        raise TypeError(f"{problem}\n  A loss_term {_ALLOWED}.") from None
    _check(traced.body)
    captured = arrays.flatten(list(traced.captured))

    def evaluate(apply: Callable[..., Any], weights: Any, inputs: Any) -> Any:
        remaining = iter(inputs)
        closed_over = tuple(assemble(x.type_signature, remaining) for x in traced.captured)
        return _InFramework(apply).call(Site(None), Closure(traced.body, closed_over), weights)

    gradient = model.differentiate(evaluate, weights_type, infer_type(captured))
    return lambda weights: gradient(weights, captured)


def call_hook(hook: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function of the trainable weights. Explain a mix-up with all the weights."""
    try:
        return hook(*arguments)
    except TypeError as error:
        if "structures differ" not in str(error) or "non_trainable" not in str(error):
            raise
        way_out = "The function gets only the trainable weights, so use client.weights.trainable."
        raise TypeError(f"{error}\n  {way_out}") from None


def _check(body: nodes.Body) -> None:
    result = body.type_signature.result
    if not (isinstance(result, TensorType) and result.shape == () and is_float(result.dtype)):
        way_out = "Reduce it to one number, with trees.dot, trees.squared_norm or arrays.sum."
        raise mismatch("of a float scalar", result, "from loss_term", way_out)
    leaves = [x.name for x in nodes.bodies_in(body) if isinstance(x, Leaf)]
    if others := sorted(nodes.intrinsics_in(body)) + leaves:
        raise type_error(
            f"loss_term uses {others[0]}, but it {_ALLOWED}.",
            "Compute that value outside loss_term, or move the term into the model's own loss.",
        )


class _InFramework(Walker):
    """Runs a program of arithmetic on a framework's tensors, with that framework's `apply`."""

    def __init__(self, apply: Callable[..., Any]) -> None:
        self._apply = apply

    def constant(self, site: Site, array: Array) -> Array:
        return array

    def arithmetic(self, site: Site, op: Arithmetic, *operands: Any) -> Any:
        return self._apply(op, *operands)

    def leaf(self, site: Site, leaf: Leaf, parts: Sequence[Any]) -> Sequence[Any]:
        raise AssertionError("A loss term with a leaf is refused before it is run.")
