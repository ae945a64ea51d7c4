"""The clients that are available, and samples of them."""

from __future__ import annotations

import abc
import math
import random
import threading
import time
from collections.abc import Callable

from fedcontract.flower.common.logger import logger
from fedcontract.flower.server.client_proxy import ClientProxy
from fedcontract.flower.server.criterion import Criterion

# Waits are cut into these, so that Ctrl-C works on every system.
_TICK_SECONDS = 0.2


class ClientManager(abc.ABC):
    """Knows which clients are available. Edge clients are registered from another thread."""

    @abc.abstractmethod
    def num_available(self) -> int:
        """How many clients there are."""

    @abc.abstractmethod
    def register(self, client: ClientProxy) -> bool:
        """Add a client. Returns False if its id is known already."""

    @abc.abstractmethod
    def unregister(self, client: ClientProxy) -> None:
        """Remove a client, if it is there."""

    @abc.abstractmethod
    def all(self) -> dict[str, ClientProxy]:
        """The clients, by id."""

    @abc.abstractmethod
    def wait_for(self, num_clients: int, timeout: float) -> bool:
        """Wait for so many clients. Returns whether they came in time."""

    @abc.abstractmethod
    def sample(
        self,
        num_clients: int,
        min_num_clients: int | None = None,
        criterion: Criterion | None = None,
    ) -> list[ClientProxy]:
        """Wait for `min_num_clients`, and then sample `num_clients` that meet the criterion."""


class SimpleClientManager(ClientManager):
    """Samples evenly and without replacement, from the global generator of `random`."""

    # A run sets this to tell how many clients it can ever have, if it knows.
    most_clients: Callable[[], int | None] | None = None

    def __init__(self) -> None:
        self.clients: dict[str, ClientProxy] = {}
        self._cv = threading.Condition()

    def __len__(self) -> int:
        return len(self.clients)

    def num_available(self) -> int:
        return len(self)

    def register(self, client: ClientProxy) -> bool:
        with self._cv:
            if client.cid in self.clients:
                return False
            self.clients[client.cid] = client
            self._cv.notify_all()
        return True

    def unregister(self, client: ClientProxy) -> None:
        with self._cv:
            self.clients.pop(client.cid, None)

    def all(self) -> dict[str, ClientProxy]:
        with self._cv:
            return dict(self.clients)

    def wait_for(self, num_clients: int, timeout: float = 86400) -> bool:
        ends_at = time.monotonic() + timeout
        with self._cv:
            if len(self) < num_clients <= self._most():
                logger.info("Waiting for %d clients; %d are here.", num_clients, len(self))
                while len(self) < num_clients and (left := ends_at - time.monotonic()) > 0:
                    self._cv.wait(min(left, _TICK_SECONDS))
            return len(self) >= num_clients

    def sample(
        self,
        num_clients: int,
        min_num_clients: int | None = None,
        criterion: Criterion | None = None,
    ) -> list[ClientProxy]:
        needed = num_clients if min_num_clients is None else min_num_clients
        if not self.wait_for(needed) and (most := self._most()) < needed:
            raise ValueError(
                f"The strategy waits for {needed} clients, but the run has {most}. "
                "Lower min_available_clients, min_fit_clients and min_evaluate_clients."
            )
        eligible = [x for x in self.all().values() if criterion is None or criterion.select(x)]
        if len(eligible) < num_clients:
            logger.warning("Cannot sample %d clients from %d.", num_clients, len(eligible))
            return []
        return random.sample(eligible, num_clients)

    def _most(self) -> float:
        most = self.most_clients() if self.most_clients else None
        return math.inf if most is None else max(most, len(self))
