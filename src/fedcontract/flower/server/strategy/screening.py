"""Sorting a round's results into those that count and those that are refused."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.common.logger import logger
from fedcontract.flower.failures import ClientFailure
from fedcontract.flower.server.client_proxy import ClientProxy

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
