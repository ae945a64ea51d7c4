"""The server's half of `run_simulation`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from fedcontract.flower.common.context import Context
from fedcontract.flower.server.client_manager import ClientManager
from fedcontract.flower.server.server import Server
from fedcontract.flower.server.server_config import ServerConfig
from fedcontract.flower.server.strategy import Strategy


@dataclass
class ServerAppComponents:
    """What a `server_fn` returns. Each part has the default that it has in `start_server`."""

    server: Server | None = None
    config: ServerConfig | None = None
    strategy: Strategy | None = None
    client_manager: ClientManager | None = None


class ServerApp:
    """The server's half of `run_simulation`: a `server_fn`, or the parts that one would return."""

    def __init__(
        self,
        server: Server | None = None,
        config: ServerConfig | None = None,
        strategy: Strategy | None = None,
        client_manager: ClientManager | None = None,
        server_fn: Callable[[Context], ServerAppComponents] | None = None,
    ) -> None:
        given = ServerAppComponents(server, config, strategy, client_manager)
        if server_fn is not None and given != ServerAppComponents():
            raise ValueError("Give a ServerApp either a server_fn or its parts, and not both.")
        self.server_fn = server_fn or (lambda context: given)

    def main(self, *_: Any, **__: Any) -> NoReturn:
        """Raise an error, because Flower's message API is not offered."""
        raise NotImplementedError("A main function in a ServerApp is not offered.")

    lifespan = main
