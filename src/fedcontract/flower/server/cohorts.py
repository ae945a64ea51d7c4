"""Calling one method on the clients of a round, and sorting their answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fedcontract.flower.common.logger import logger
from fedcontract.flower.common.typing import Code
from fedcontract.flower.failures import ClientFailure
from fedcontract.flower.fleet import Fleet
from fedcontract.flower.server.client_proxy import ClientProxy
from fedcontract.flower.server.fleet_proxy import FleetProxy, ask
from fedcontract.safe_files import DiskError

Instructions = Sequence[tuple[ClientProxy, Any]]
ResultsAndFailures = tuple[list[Any], list[Any]]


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
    take: Callable[[ClientProxy, Any], None] = lambda proxy, result: None,
) -> ResultsAndFailures:
    """The results and failures of a call, by client id. `take` sees each result as it arrives."""
    ordered = sorted(instructions, key=lambda pair: _rank(str(pair[0].cid)))

    def call_one(pair: tuple[ClientProxy, Any]) -> Any:
        try:
            return getattr(pair[0], method)(pair[1], timeout=timeout, group_id=server_round)
        except DiskError:
            raise
        except Exception as error:  # A proxy of the user's own may raise anything.
            return ClientFailure.of(pair[0].cid, server_round, error)

    outcomes: list[Any] = [None] * len(ordered)

    def note(position: int, outcome: Any) -> None:
        outcomes[position] = outcome
        if _is_result(outcome):
            take(ordered[position][0], outcome)

    if fleet := fleet_of(ordered):
        by_id = {proxy.cid: ins for proxy, ins in ordered}
        positions = {client: position for position, client in enumerate(by_id)}
        for client, outcome in ask(fleet, method, by_id, server_round, timeout):
            note(positions[client], outcome)
    else:
        with ThreadPoolExecutor(max_workers) as threads:
            for position, outcome in enumerate(threads.map(call_one, ordered)):
                note(position, outcome)
    results, failures = list[Any](), list[Any]()
    for (proxy, _), outcome in zip(ordered, outcomes, strict=True):
        if isinstance(outcome, ClientFailure):
            logger.warning("%s", outcome)
            failures.append(outcome)
        else:
            (results if _is_result(outcome) else failures).append((proxy, outcome))
    return results, failures


def _is_result(outcome: Any) -> bool:
    return not isinstance(outcome, ClientFailure) and outcome.status.code is Code.OK


def _rank(cid: str) -> tuple[int, int, str]:
    """The sort key of a client's id: numbers come first, by value, and then names."""
    return (0, len(cid), cid) if cid.isdecimal() else (1, 0, cid)
