"""Sorting a round's results into those that count and those that are refused."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.common.logger import logger
from fedcontract.flower.common.typing import Parameters
from fedcontract.flower.failures import ClientFailure
from fedcontract.flower.server.client_proxy import ClientProxy
from fedcontract.flower.updates import Shapes, shapes_of

_Result = TypeVar("_Result")


def screen(
    server_round: int,
    results: Sequence[tuple[ClientProxy, _Result]],
    failures: list[Any],
    take: Callable[[_Result], object],
) -> list[tuple[ClientProxy, _Result]]:
    """The results that `take` accepts. Each that it refuses is logged, and added to `failures`."""
    accepted = []
    for position, (proxy, result) in enumerate(results):
        try:
            take(result)
        except UpdateRefused as error:
            client = getattr(proxy, "cid", f"at position {position}")
            failures.append(ClientFailure.of(client, server_round, error))
            logger.warning("%s", failures[-1])
        else:
            accepted.append((proxy, result))
    return accepted


def expected_shapes(models: Sequence[Parameters], known: Shapes | None) -> Shapes | None:
    """The shapes that the clients' models must have, or None if nothing tells.

    They are those of the server's model, if any client has them. Otherwise a majority decides, for
    a first model may be a placeholder. But one client alone cannot overrule the server.
    """
    votes = collections.Counter(shapes_of(model) for model in models)
    del votes[None]
    if not votes or known in votes:
        return known or ()
    ((shapes, count),) = votes.most_common(1)
    return shapes if 2 * count > votes.total() and (count > 1 or known is None) else known
