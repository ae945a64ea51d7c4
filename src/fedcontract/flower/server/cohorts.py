"""Calling one method on the clients of a round, and sorting their answers."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from fedcontract.flower.aggregation.layouts import Layout
from fedcontract.flower.aggregation.updates import RunningMean
from fedcontract.flower.common.logger import logger
from fedcontract.flower.common.typing import Code
from fedcontract.flower.failures import ClientFailure
from fedcontract.flower.fleet import Fleet
from fedcontract.flower.server.client_proxy import ClientProxy
from fedcontract.flower.server.fleet_proxy import FleetProxy, ask

Instructions = Sequence[tuple[ClientProxy, Any]]


class Answers(NamedTuple):
    """A call's results and failures, ordered by client id. With a `mean`, results lack models."""

    results: list[Any]
    failures: list[Any]
    mean: RunningMean | None


def fleet_of(instructions: Instructions) -> Fleet | None:
    """The fleet that can serve all these instructions in one call, if there is one."""
    fleets = {x.fleet if isinstance(x, FleetProxy) else None for x, _ in instructions}
    is_once_each = len({proxy.cid for proxy, _ in instructions}) == len(instructions)
    return fleets.pop() if len(fleets) == 1 and is_once_each else None


def call_clients(
    method: str,
    instructions: Instructions,
    server_round: int,
    timeout: float | None,
    max_workers: int | None,
    layout: Layout | None = None,
) -> Answers:
    """Call a method on each client. With a `layout`, a fleet averages the models as they come."""
    ordered = sorted(instructions, key=lambda pair: _rank(str(pair[0].cid)))

    def call_one(pair: tuple[ClientProxy, Any]) -> Any:
        try:
            return getattr(pair[0], method)(pair[1], timeout=timeout, group_id=server_round)
        except Exception as error:  # A proxy of the user's own may raise anything.
            return ClientFailure.of(pair[0].cid, server_round, error)

    if fleet := fleet_of(ordered):
        by_id = {proxy.cid: ins for proxy, ins in ordered}
        replies, mean = ask(fleet, method, by_id, server_round, timeout, layout)
        outcomes = [replies[client] for client in by_id]
    else:
        with ThreadPoolExecutor(max_workers) as threads:
            outcomes, mean = list(threads.map(call_one, ordered)), None
    answers = Answers([], [], mean)
    for (proxy, _), outcome in zip(ordered, outcomes, strict=True):
        if isinstance(outcome, ClientFailure):
            logger.warning("%s", outcome)
            answers.failures.append(outcome)
        else:
            is_ok = outcome.status.code is Code.OK
            (answers.results if is_ok else answers.failures).append((proxy, outcome))
    return answers


def _rank(cid: str) -> tuple[int, int, str]:
    """The sort key of a client's id: numbers come first, by value, and then names."""
    return (0, len(cid), cid) if cid.isdecimal() else (1, 0, cid)
