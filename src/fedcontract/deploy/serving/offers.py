"""Asking sites whether they will run a contract, and waiting while their officers decide."""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Iterable, Mapping

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.contracts import Contract
from fedcontract.deploy.failures import DeadlinePassed
from fedcontract.deploy.serving.gathering import TICK_SECONDS, Gatherer, is_undecided
from fedcontract.deploy.serving.tasks import Assignment
from fedcontract.executors.remote import Disconnected, Revoked
from fedcontract.executors.turnout import Turnout

_LONGEST_PAUSE_SECONDS = 2.0

_log = logging.getLogger("fedcontract")


class Offers:
    """Which sites have accepted each of a study's contracts, for one way of reading their data.

    This only saves work. A site checks each task for itself, whatever it has said before.
    """

    def __init__(self, gatherer: Gatherer) -> None:
        self._gatherer = gatherer
        self._accepted = weakref.WeakKeyDictionary[Contract, set[str]]()
        self._settled = weakref.WeakSet[Contract]()

    def settle(self, contract: Contract, turnout: Turnout) -> None:
        """Wait for the sites' decisions, and leave out those that do not accept.

        A new contract waits for every site. One that has run waits only for a quorum, so that a
        site that joins later, or thinks again, does not hold up a training.
        """
        record, pause = self._gatherer.record, TICK_SECONDS
        undecided: dict[str, Exception] = {}
        try:
            while failed := self.make(contract, turnout.left):
                undecided = {
                    client: undecided.get(client, error)
                    for client, error in failed.items()
                    if is_undecided(error) or (client in undecided and _may_return(error))
                }
                if refused := {x: error for x, error in failed.items() if x not in undecided}:
                    turnout.leave_out(refused)
                if not undecided:
                    break
                if contract in self._settled and _can_do_without(turnout, undecided):
                    turnout.leave_out(undecided)
                    break
                if (names := sorted(undecided)) != record.undecided:
                    record.undecided = names
                    _log.warning("%s is waiting for approval at %s.", record.subject, names)
                self._sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        finally:
            record.undecided = ()
        self._settled.add(contract)

    def make(self, contract: Contract, clients: Iterable[str]) -> dict[str, Exception]:
        """Offer a contract once to the sites that have yet to accept. It returns who did not."""
        accepted, members = self._accepted.setdefault(contract, set()), self._gatherer.members
        asked = [x for x in clients if x not in accepted and members.hello_of(x).wants_offers]
        if not asked:
            return {}
        offer = pb.Offer(contract=contract.sha256)
        failed = self._gatherer.gather({x: Assignment(pb.Task(offer=offer)) for x in asked})
        accepted.update(client for client in asked if client not in failed)
        return failed

    def take_as_settled(self, contract: Contract) -> None:
        """Treat a contract as one that has run, since it did on an earlier server."""
        self._settled.add(contract)

    def ask_again(self, contract: Contract, clients: Iterable[str]) -> None:
        """Forget that these sites have accepted, since they have failed and may have changed."""
        self._accepted.get(contract, set()).difference_update(clients)

    def _sleep(self, seconds: float) -> None:
        ends_at = time.monotonic() + seconds
        while time.monotonic() < ends_at:
            self._gatherer.check_going()
            time.sleep(TICK_SECONDS)


def _may_return(error: Exception) -> bool:
    """An officer may take days, and the site's machine may be off for some of them."""
    cause = error.__cause__
    return isinstance(cause, Disconnected | DeadlinePassed) and not isinstance(cause, Revoked)


def _can_do_without(turnout: Turnout, undecided: Mapping[str, Exception]) -> bool:
    terms, left = turnout.terms, len(turnout.left) - len(undecided)
    invited = len(turnout.left) + len(turnout.failures)
    return terms.is_round and left >= terms.min_cohort and not terms.shortfall(left, invited)
