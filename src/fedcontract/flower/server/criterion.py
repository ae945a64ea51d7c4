"""Which clients may be sampled."""

from __future__ import annotations

import abc

from fedcontract.flower.server.client_proxy import ClientProxy


class Criterion(abc.ABC):
    """A condition that `ClientManager.sample` puts on clients."""

    @abc.abstractmethod
    def select(self, client: ClientProxy) -> bool:
        """Whether this client may be sampled."""
