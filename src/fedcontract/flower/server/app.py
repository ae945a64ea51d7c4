"""A server for clients on their own machines."""

from __future__ import annotations

import math
import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
    checkpoint_dir: str | os.PathLike[str] | None = None,
    allow_changes: Collection[str] = (),
) -> History:
    """Run the rounds on the clients that connect, and then dismiss them.

    `certificates` are the authority's, the server's own, and its key. With them alone, anyone may
    join. With `require_client_certificates`, only clients that have one from that authority may.
    `revoked` is the authority's `revoked.txt`, by default the one beside the server's certificate.

    A `server_app` takes the place of the four classic parts, and its clients have a `client_app`.
    The arguments after it are its own. It waits for all enrolled sites, or for `min_clients`.
    """
    from fedcontract import deploy

    if server_app is None and (run_config or min_clients or checkpoint_dir or allow_changes):
        raise ValueError(
            "run_config, min_clients, checkpoint_dir and allow_changes are for a server_app. "
            "Without one, give the last two to ServerConfig."
        )
    parts = server, config, strategy, client_manager
    if server_app is not None and any(part is not None for part in parts):
        raise ValueError("A server_app has its own server, config, strategy and client_manager.")
    server, config = assemble(*parts)
    saving: dict[str, Any] = {"checkpoint_dir": checkpoint_dir, "allow_changes": allow_changes}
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
                if listener.enrolled or min_clients:
                    listener.clients.ready()
                fleet = SiteFleet(listener, AppName(), shared := run_config or {})
                history = run_app(server_app, fleet, shared, **saving) or History()
    finally:
        # If the run can be resumed, its clients wait for the next server.
        listener.close(dismiss=history is not None or not (checkpoint_dir or config.checkpoint_dir))
    return history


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
