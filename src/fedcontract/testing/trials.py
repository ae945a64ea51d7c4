"""One call of a computation, with its seed fixed so that it can be repeated in other ways."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.compiler.staging import plan_of
from fedcontract.executors.arguments import Cohort, from_python, to_python
from fedcontract.executors.interface import Executor, Invocation
from fedcontract.ir import nodes, noise, seeds
from fedcontract.tracing import signatures
from fedcontract.tracing.computation import Computation, closed_body
from fedcontract.tracing.context import current_context
from fedcontract.types.algebra import FunctionType, SequenceType, TensorType, Type, contains
from fedcontract.types.dtypes import STRING
from fedcontract.types.parts import Listed, PerClient, assemble, part_types, parts_of
from fedcontract.types.source import type_error


@attrs.frozen(eq=False)
class Trial:
    """A computation with its argument. Every run has the same seed, and draws the same noise."""

    body: nodes.Body
    argument: Any
    cohort: Cohort

    @classmethod
    def of(cls, computation: Computation, args: Sequence[Any]) -> Trial:
        """The trial of `computation(*args)`. Arguments are read once, so they may be generators."""
        body, cohort = closed_body(computation), Cohort()
        parameter = body.type_signature.parameter
        if any(contains(side, FunctionType) for side in body.type_signature.children()):
            raise type_error(
                f"{body.name} takes or returns a function, so it cannot be checked by itself.",
                "Call it from another federated computation, and check that.",
            )
        given = signatures.bind(body.name, parameter, tuple(args), {})
        argument = () if parameter is None else from_python(given, parameter, cohort)
        if cohort.count is None:
            cohort.count = getattr(current_context(), "default_num_clients", 0)
        return cls(body, argument, cohort)

    def run(self, executor: Executor, client_ids: Sequence[str] | None = None) -> Any:
        """The result with the clients in this order. An id that is new is an empty client.

        Whatever the order, outputs at the clients come back as they would for the trial's own.
        """
        executor.check(plan_of(self.body))
        signature, own = self.body.type_signature, self.cohort.ids()
        order = own if client_ids is None else client_ids
        argument = None
        if signature.parameter is not None:
            rearranged = _rearranged(self.argument, signature.parameter, own, order)
            argument = executor.create_value(rearranged, signature.parameter)
        invocation = Invocation(self.body, order, seeds.from_text(""), bytes(noise.KEY_BYTES))
        result = executor.create_call(executor.create_value(invocation, signature), argument)
        restored = _rearranged(result.compute(), signature.result, order, own)
        return to_python(restored, signature.result, self.cohort)


def _rearranged(value: Any, whole: Type, before: Sequence[str], after: Sequence[str]) -> Any:
    def moved(part: Any, declared: Type) -> Any:
        if not isinstance(part, PerClient) or before == after:
            return part
        held = dict(zip(before, part.fetch(), strict=True))
        like = next(iter(held.values()), None)
        return PerClient([held[id_] if id_ in held else _empty(declared, like) for id_ in after])

    return assemble(whole, map(moved, parts_of(value), part_types(whole)))


def _empty(part: Type, like: Any) -> Any:
    """An empty client's part: an empty sequence, a tensor with no rows, or else zeros."""
    if isinstance(part, SequenceType):
        return Listed([])
    assert isinstance(part, TensorType)
    shape = like.shape
    if shape and (part.shape is None or part.shape[0] is None):
        shape = (0, *shape[1:])
    return np.full(shape, b"", object) if part.dtype == STRING else np.zeros(shape, part.dtype)
