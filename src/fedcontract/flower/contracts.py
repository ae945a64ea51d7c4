"""Flower's calls as contracts. In each, a client runs one Python leaf on the message it is sent."""

from __future__ import annotations

import functools
from typing import Any

from fedcontract.flower import messages, updates
from fedcontract.flower.common.typing import Code, FitRes
from fedcontract.flower.layouts import Layout, LayoutMismatch
from fedcontract.flower.messages import MESSAGE, Message
from fedcontract.flower.updates import RunningMean
from fedcontract.python.decorator import pure, python_computation
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import federated_aggregate, federated_map
from fedcontract.types.algebra import CLIENTS, FederatedType

AT_SERVER = ("flower.add_update", "flower.merge_means")
_FOR_EACH_CLIENT = FederatedType(MESSAGE, CLIENTS)


class SetAside(Exception):
    """A reply that does not fit the mean. It is kept whole, so that the strategy can judge it."""

    def __init__(self, reply: Message) -> None:
        super().__init__("It is unlike the server's model, and is compared with the others first.")
        self.reply = reply


def leaf_name(method: str) -> str:
    """The name under which an edge client serves one of its methods."""
    return f"flower.{method}"


@functools.cache
def calling(method: str) -> Computation:
    """The contract `instructions -> replies`, which calls a method on edge clients."""

    def call(instructions: Any) -> Any:
        return federated_map(_edge_leaf(method), instructions)

    call.__name__ = f"flower_{method}"
    contract: Computation = federated_computation(call, _FOR_EACH_CLIENT)
    return contract


@functools.cache
def averaging() -> Computation:
    """The contract `(zero, instructions) -> (mean, replies without models)`, for edge clients."""

    def flower_fit_and_average(zero: Any, instructions: Any) -> Any:
        return averaged(zero, federated_map(_edge_leaf("fit"), instructions))

    contract: Computation = federated_computation(flower_fit_and_average, MESSAGE, _FOR_EACH_CLIENT)
    return contract


def averaged(zero: Any, replies: Any) -> Any:
    """Inside a contract: the `RunningMean` of the replies' models, and the replies without them."""
    add, merge = (
        pure(python_computation(function, MESSAGE, MESSAGE, result=MESSAGE, name=name))
        for function, name in zip((_add_update, _merge_means), AT_SERVER, strict=True)
    )
    mean = federated_aggregate(replies, zero, add, merge, lambda total: total)
    return mean, federated_map(lambda reply: (reply.fields, reply.attachments), replies)


def is_misfit(reply: Message, layout: Layout) -> bool:
    """Whether the mean would set this reply aside. If it would refuse the reply, this raises."""
    result = messages.decode(reply, FitRes)
    if result.status.code is Code.OK and result.num_examples:
        updates.check_count(result.num_examples)
        try:
            layout.check(updates.readable(result.parameters))
        except LayoutMismatch:
            return True
    return False


def _add_update(total: Message, reply: Message) -> Message:
    if reply.fields == messages.NOTHING.fields:  # The client has failed.
        return total
    result = messages.decode(reply, FitRes)
    if result.status.code is not Code.OK or not result.num_examples:
        return total
    mean = RunningMean.from_message(total)
    try:
        mean.add(updates.readable(result.parameters), result.num_examples)
    except LayoutMismatch:
        raise SetAside(reply) from None
    return mean.to_message()


def _merge_means(first: Message, second: Message) -> Message:
    mean = RunningMean.from_message(first)
    mean.merge(RunningMean.from_message(second))
    return mean.to_message()


def _edge_leaf(method: str) -> Any:
    def on_the_client(instructions: Message) -> Message:
        raise NotImplementedError("start_client binds this name to its client's method.")

    return python_computation(on_the_client, MESSAGE, result=MESSAGE, name=leaf_name(method))
