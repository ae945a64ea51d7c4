"""A server for clients on their own machines."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

from fedcontract.flower.common import GRPC_MAX_MESSAGE_LENGTH, Config
from fedcontract.flower.common.logger import logger, showing_progress
from fedcontract.flower.contracts import AppName
from fedcontract.flower.edge_options import Pem, limits_for, pem_bytes
from fedcontract.flower.server.client_manager import ClientManager
from fedcontract.flower.server.edge import EdgeFleet
from fedcontract.flower.server.history import History
from fedcontract.flower.server.registration import registering
from fedcontract.flower.server.server import Server, assemble, run
from fedcontract.flower.server.server_app import ServerApp, run_app
from fedcontract.flower.server.server_config import ServerConfig
from fedcontract.flower.server.sites import SiteFleet
from fedcontract.flower.server.strategy import Strategy

if TYPE_CHECKING:
    from fedcontract.deploy import Credentials
    from fedcontract.deploy import Server as Listener

_GRACE_SECONDS = 10.0


def start_server(
    *,
    server_address: str = "127.0.0.1:8080",
    server: Server | None = None,
    config: ServerConfig | None = None,
    strategy: Strategy | None = None,
    client_manager: ClientManager | None = None,
    grpc_max_message_length: int = GRPC_MAX_MESSAGE_LENGTH,
    certificates: tuple[Pem, Pem, Pem] | None = None,
    require_client_certificates: bool = False,
    revoked: str | os.PathLike[str] | None = None,
    server_app: ServerApp | None = None,
    run_config: Config | None = None,
    min_clients: int | None = None,
) -> History:
    """Run the rounds on the clients that connect, and then dismiss them.

    `certificates` are the authority's, the server's own, and its key. With them alone, anyone may
    join. With `require_client_certificates`, only clients that have one from that authority may.
    `revoked` is the authority's `revoked.txt`, by default the one beside the server's certificate.

    A `server_app` takes the place of the server, the strategy and the manager, and its clients have
    a `client_app`. It starts once all enrolled sites are there, or else `min_clients` of them. Of
    `config`, it uses `checkpoint_dir` and `allow_changes`.
    """
    from fedcontract import deploy

    if server_app is None and (run_config, min_clients) != (None, None):
        raise ValueError("run_config and min_clients are for a server_app.")
    if server_app is not None and any(x is not None for x in (server, strategy, client_manager)):
        raise ValueError("Give either a server_app, or a server, a strategy and a client_manager.")
    server, config = assemble(server, config, strategy, client_manager)
    credentials = _credentials(certificates, require_client_certificates, revoked)
    listener = deploy.Server(
        server_address,
        credentials=credentials,
        insecure=credentials is None,
        contracts=[] if server_app is None else [AppName().contract],
        min_clients=min_clients,
        deadline=config.round_timeout or math.inf,
        grace=_GRACE_SECONDS,
        limits=limits_for(grpc_max_message_length),
    )
    history = None
    try:
        with showing_progress():
            logger.info("Listening on %s.", listener.address)
            if credentials is None:
                logger.warning("The server speaks plain text, and anyone who reaches it may join.")
            if server_app is None:
                with registering(fleet := EdgeFleet(listener), server.client_manager()):
                    history = run(server, config, fleet)
            else:
                history = _run_app(
                    server_app, listener, dict(run_config or {}), config, min_clients
                )
    finally:
        # If the run can be resumed, its clients wait for the next server.
        listener.close(dismiss=history is not None or config.checkpoint_dir is None)
    return history


def _run_app(
    app: ServerApp, listener: Listener, run_config: Config, config: ServerConfig, fewest: int | None
) -> History:
    fleet = SiteFleet(listener, AppName(), run_config)
    if listener.enrolled or fewest:
        listener.clients.ready()
    folder, allowed = config.checkpoint_dir, config.allow_changes
    return (
        run_app(app, fleet, run_config, checkpoint_dir=folder, allow_changes=allowed) or History()
    )


def _credentials(
    certificates: tuple[Pem, Pem, Pem] | None,
    is_mutual: bool,
    revoked: str | os.PathLike[str] | None,
) -> Credentials | None:
    from fedcontract.deploy.credentials import REVOKED_FILE, Credentials

    match certificates:
        case None if not is_mutual and revoked is None:
            return None
        case (authority, certificate, key):
            if is_mutual and revoked is None and not isinstance(certificate, bytes):
                beside = Path(certificate).with_name(REVOKED_FILE)
                revoked = beside if beside.exists() else None
            return Credentials(
                authority=pem_bytes(authority) if is_mutual else None,
                certificate=pem_bytes(certificate),
                key=pem_bytes(key),
                revoked=revoked,
            )
    raise ValueError("certificates must be three: the authority's, the server's, and its key.")
