"""Identifying a caller: the id that it declares is checked against its certificate."""

from __future__ import annotations

import ipaddress
import logging
import urllib.parse
from typing import Any

import grpc

from fedcontract.deploy import protocol
from fedcontract.deploy.credentials import (
    Credentials,
    Holder,
    check_certificate_in_date,
    check_in_date,
    holder_of,
    is_revoked,
)

_log = logging.getLogger("fedcontract")


class Authenticator:
    """Checks each caller. If the credentials name no authority, ids are taken on trust."""

    def __init__(self, credentials: Credentials | None) -> None:
        self._credentials = credentials

    def client(self, context: Any) -> str:
        """The id of the calling client. The call is aborted if the caller is not that client."""
        metadata = _checked_metadata(context)
        try:
            client = protocol.checked_id(metadata.get(protocol.CLIENT_KEY, b"").decode())
        except ValueError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        holder = self._holder(context)
        if holder is not None and (holder.is_server or holder.name != client):
            owner = "the server" if holder.is_server else repr(holder.name)
            problem = f"The certificate is that of {owner}, and not of the client {client!r}."
            context.abort(grpc.StatusCode.PERMISSION_DENIED, problem)
        return client

    def check_operator(self, context: Any) -> None:
        """Abort the call of anyone but the server's operator."""
        _checked_metadata(context)
        holder = self._holder(context)
        if not (_is_loopback(context.peer()) if holder is None else holder.is_server):
            problem = "The status needs the server's credentials or, without any, its machine."
            context.abort(grpc.StatusCode.PERMISSION_DENIED, problem)

    def _holder(self, context: Any) -> Holder | None:
        if self._credentials is None:
            return None
        certificate = certificate_of(context)
        try:  # TLS looks at dates only when a connection is made.
            check_in_date(self._credentials)
            if not self._credentials.is_mutual:
                return None
            check_certificate_in_date(certificate)
        except ValueError as error:
            _log.error("A caller is shut out: %s", error)
            context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        holder = holder_of(certificate)
        try:
            is_shut_out = is_revoked(self._credentials, holder)
        except ValueError as error:
            # Clients try again after this code, so they outlast a slip in copying the file.
            _log.error("No client is let in until this is mended: %s", error)
            context.abort(grpc.StatusCode.UNAVAILABLE, "The server cannot read its revocations.")
        if is_shut_out:
            problem = f"The certificate of {holder.name!r} is revoked. Ask the server's operator."
            context.abort(grpc.StatusCode.PERMISSION_DENIED, problem)
        return holder


def certificate_of(context: Any) -> bytes:
    """The caller's certificate in PEM, which is empty without mutual TLS."""
    return next(iter(context.auth_context().get("x509_pem_cert", ())), b"")


def _checked_metadata(context: Any) -> dict[str, Any]:
    metadata = dict(context.invocation_metadata())
    version = metadata.get(protocol.VERSION_KEY)
    if version not in [str(known) for known in range(1, protocol.VERSION + 1)]:
        context.abort(
            grpc.StatusCode.FAILED_PRECONDITION,
            f"The server speaks the protocol up to version {protocol.VERSION}, "
            f"but the client's {protocol.VERSION_KEY} is {version!r:.20}.",
        )
    return metadata


def _is_loopback(peer: str) -> bool:
    """Whether a peer such as `ipv4:127.0.0.1:50312` or `ipv6:%5B::1%5D:50312` is this machine."""
    host = urllib.parse.unquote(peer).partition(":")[2].rpartition(":")[0]
    return ipaddress.ip_address(host.strip("[]")).is_loopback
