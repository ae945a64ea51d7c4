"""The clients' own states, as a simulation keeps them between rounds."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

from fedcontract.learning.blocks.process import LearningProcess
from fedcontract.types.source import type_error


class ClientStates(dict[Hashable, Any]):
    """A dict from client id to state, which holds only the clients that have taken part.

    Pass `states.of(ids)` to a round, and give its `client_states` to `states.update`.
    """

    def __init__(self, process: LearningProcess) -> None:
        super().__init__()
        if process.initialize_client is None:
            raise type_error("The clients of this process keep no state.")
        self._first = process.initialize_client()

    def of(self, client_ids: Iterable[Hashable]) -> dict[Hashable, Any]:
        """The state of each of these clients. A new client gets the first state."""
        return {client: self.get(client, self._first) for client in client_ids}
