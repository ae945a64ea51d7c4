"""Identifying a caller, and its role, by its certificate."""

from __future__ import annotations

import ipaddress
import logging
import urllib.parse
from typing import Any

import attrs
import grpc

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy import protocol
from fedcontract.deploy.credentials import (
    Credentials,
    Holder,
    Role,
    check_certificate_in_date,
    check_in_date,
    end_of,
    endings,
    holder_of,
    is_revoked,
    own_ends,
)

# The name of an analyst or an operator where callers have no certificates.
LOCAL_NAME = "local"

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
        if holder is not None and (holder.role, holder.name) != ("site", client):
            owner = repr(holder.name) if holder.role == "site" else holder
            problem = f"The certificate is that of {owner}, and not of the client {client!r}."
            context.abort(grpc.StatusCode.PERMISSION_DENIED, problem)
        return client

    def caller(self, context: Any, *roles: Role) -> Holder:
        """The calling analyst or operator. The call is aborted unless it has one of the roles.

        The server's own certificate is an operator's. Where callers have no certificates, one on
        the server's machine has both roles. A stream should ask again now and then, since a
        certificate may end or be revoked while it is open.
        """
        _checked_metadata(context)
        holder, needed = self._holder(context), " or ".join(f"an {role}" for role in roles)
        if holder is None:
            if not _is_loopback(context.peer()):
                problem = f"Without mutual TLS, only a caller on the server's machine is {needed}."
                context.abort(grpc.StatusCode.PERMISSION_DENIED, problem)
            return Holder(LOCAL_NAME, 0, "operator" if "operator" in roles else "analyst")
        caller = attrs.evolve(holder, role="operator") if holder.is_server else holder
        if caller.role not in roles or not (caller.name or holder.is_server):
            problem = (
                f"Only {needed} may do this, and the certificate is that of {holder}. "
                f"To have one issued: fedcontract certs FOLDER --{roles[0]} NAME"
            )
            context.abort(grpc.StatusCode.PERMISSION_DENIED, problem)
        return caller

    def warnings(self, status: pb.Status, context: Any = None) -> list[str]:
        """Which certificates end soon: the server's, its authority's, a site's or the caller's."""
        if self._credentials is None:
            return []
        ends = own_ends(self._credentials)
        for site in status.clients:
            if site.certificate_ends and site.state != "revoked":
                ends[f"the site {site.id!r}"] = site.certificate_ends
        if context is not None and (certificate := certificate_of(context)):
            ends.setdefault(str(holder_of(certificate)), end_of(certificate))
        return endings(ends)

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
            problem = f"The certificate of {holder} is revoked. Ask the server's operator."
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
