"""A client on its own machine."""

from __future__ import annotations

import functools
import os
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedcontract.flower import contracts
from fedcontract.flower.client.client import Client
from fedcontract.flower.client.node import answer
from fedcontract.flower.client.numpy_client import NumPyClient
from fedcontract.flower.clientapp import ClientApp
from fedcontract.flower.clientapp.classic import ClientFn, takes_cid
from fedcontract.flower.common import GRPC_MAX_MESSAGE_LENGTH, Config, Context
from fedcontract.flower.common.logger import logger, showing_progress
from fedcontract.flower.edge_options import Pem, limits_for, pem_bytes
from fedcontract.flower.wire.classic import METHODS
from fedcontract.flower.wire.envelopes import Envelope

if TYPE_CHECKING:
    from fedcontract.deploy import Credentials


def start_client(
    *,
    server_address: str,
    client_fn: ClientFn | None = None,
    client: Client | NumPyClient | None = None,
    grpc_max_message_length: int = GRPC_MAX_MESSAGE_LENGTH,
    root_certificates: Pem | None = None,
    insecure: bool | None = None,
    transport: str | None = None,
    authentication_keys: Any = None,
    max_retries: int | None = None,
    max_wait_time: float | None = None,
    client_certificates: tuple[Pem, Pem] | None = None,
    client_id: str | None = None,
    node_config: Config | None = None,
    share_errors: bool = False,
    client_app: ClientApp | None = None,
    work_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Serve a client, or one that `client_fn` makes for each call, until the server's run is over.

    `client_certificates` are a certificate and its key, for mutual TLS. The client's id is the name
    in that certificate, or `client_id`, or else random. It dials a server that is away for
    `max_wait_time` seconds, by default for ever. `docs/guides/flower.md` has the other arguments.

    A `client_app` serves a `start_server` that has a `server_app`. Its `context.state` outlasts the
    process if there is a `work_dir`.
    """
    from fedcontract import audit, deploy
    from fedcontract.flower.client.site import Site

    if sum(x is not None for x in (client, client_fn, client_app)) != 1:
        raise ValueError("Give either a client or a client_fn, or else a client_app.")
    if not isinstance(client_app, ClientApp | None):
        raise TypeError(f"Expected a ClientApp but got {type(client_app).__name__}.")
    if transport not in (None, "grpc-bidi"):
        raise ValueError(f"The transport {transport!r} is not offered. Leave it out.")
    if authentication_keys is not None:
        raise ValueError("authentication_keys are not offered. Use client_certificates.")
    if client is not None and not isinstance(client, Client | NumPyClient):
        raise TypeError(f"Expected a Client or a NumPyClient but got {type(client).__name__}.")
    credentials = _credentials(root_certificates, client_certificates, insecure)
    if client_id is None:
        holder = credentials and credentials.holder
        client_id = holder.name if holder else secrets.token_hex(16)
    own = dict(node_config or {})
    options: dict[str, Any] = {
        "credentials": credentials,
        "insecure": credentials is None,
        "client_id": client_id,
        "work_dir": None if work_dir is None else Path(work_dir),
        "share_errors": share_errors,
        "patience": max_wait_time,
        "limits": limits_for(grpc_max_message_length),
    }
    allowing = functools.partial(audit.Policy.open, extra_ops=[])
    with showing_progress():
        if credentials is None:
            logger.warning("The connection is plain text. Give root_certificates to encrypt it.")
        if client_app is not None:
            site = Site(contracts.AppName(), client_app, own)
            site.serve(server_address, policy=allowing(python_leaves=[site.name.leaf]), **options)
        else:
            functions = _methods(client_fn or (lambda _: client), client_id, own)
            policy = allowing(python_leaves=list(functions))
            deploy.run_client(server_address, policy=policy, functions=functions, **options)


def start_numpy_client(*, server_address: str, client: NumPyClient, **options: Any) -> None:
    """The older name of `start_client`."""
    start_client(server_address=server_address, client=client, **options)


def _methods(client_fn: Any, client_id: str, node_config: Config) -> dict[str, Any]:
    """The function of each of a classic client's leaves. They share one context."""
    context = Context(node_id=contracts.node_id_of(client_id), node_config=node_config)
    cid = str(node_config.get("partition-id", client_id))
    argument = cid if takes_cid(client_fn) else context
    app = ClientApp(lambda _: client_fn(argument))

    def serve(method: str, instructions: Envelope) -> Envelope:
        try:
            return answer(app, method, instructions, context)
        except Exception:  # The server may be told only the type, so the site needs the rest.
            logger.exception("The client failed in %s.", method)
            raise

    return {contracts.leaf_name(name): functools.partial(serve, name) for name in METHODS}


def _credentials(
    root: Pem | None, own: tuple[Pem, Pem] | None, insecure: bool | None
) -> Credentials | None:
    from fedcontract.deploy import Credentials

    if root is None:
        if own is not None or insecure is False:
            raise ValueError(
                "TLS needs root_certificates: the authority that the server's is from."
            )
        return None
    if insecure:
        raise ValueError("Give either root_certificates or insecure=True.")
    match own:
        case None:
            return Credentials(authority=pem_bytes(root))
        case (certificate, key):
            return Credentials(
                authority=pem_bytes(root), certificate=pem_bytes(certificate), key=pem_bytes(key)
            )
    raise ValueError("client_certificates must be a pair: a certificate and its key.")
