"""A server for clients on their own machines."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

from fedcontract.flower.common import GRPC_MAX_MESSAGE_LENGTH
from fedcontract.flower.common.logger import logger, showing_progress
from fedcontract.flower.edge_options import Pem, limits_for, pem_bytes
from fedcontract.flower.server.client_manager import ClientManager
from fedcontract.flower.server.edge import EdgeFleet
from fedcontract.flower.server.history import History
from fedcontract.flower.server.registration import registering
from fedcontract.flower.server.server import Server, assemble, run
from fedcontract.flower.server.server_config import ServerConfig
from fedcontract.flower.server.strategy import Strategy

if TYPE_CHECKING:
    from fedcontract.deploy import Credentials

# Whether a round has enough results is for the strategy to say, so the quorum is one client.
_QUORUM_OF_ONE_CLIENT = 1e-6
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
) -> History:
    """Run the rounds on the clients that connect, and then dismiss them.

    `certificates` are the authority's, the server's own, and its key. With them alone, anyone may
    join. With `require_client_certificates`, only clients that have one from that authority may.
    `revoked` is the authority's `revoked.txt`, by default the one beside the server's certificate.
    """
    from fedcontract import deploy

    server, config = assemble(server, config, strategy, client_manager)
    credentials = _credentials(certificates, require_client_certificates, revoked)
    listener = deploy.Server(
        server_address,
        credentials=credentials,
        insecure=credentials is None,
        quorum=_QUORUM_OF_ONE_CLIENT,
        deadline=config.round_timeout or math.inf,
        grace=_GRACE_SECONDS,
        limits=limits_for(grpc_max_message_length),
    )
    fleet, history = EdgeFleet(listener), None
    try:
        with showing_progress(), registering(fleet, server.client_manager()):
            logger.info("Listening on %s.", listener.address)
            if credentials is None:
                logger.warning("The server speaks plain text, and anyone who reaches it may join.")
            history = run(server, config, fleet)
    finally:
        # If the run can be resumed, its clients wait for the next server.
        listener.close(dismiss=history is not None or config.checkpoint_dir is None)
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
