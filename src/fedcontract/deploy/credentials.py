"""The certificates and key with which a server or a client takes part in TLS."""

from __future__ import annotations

import datetime
import functools
import logging
import os
from pathlib import Path
from typing import Any, Literal

import attrs
import grpc
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization

from fedcontract.deploy import revocations

AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE = "ca.pem", "cert.pem", "key.pem"
REVOKED_FILE = "revoked.txt"
SERVER_NAME = "fedcontract server"
# In a server's certificate, this says that its list is signed. An emptied file is then noticed.
SIGNED_LIST = x509.NameAttribute(x509.NameOID.ORGANIZATIONAL_UNIT_NAME, "signed revocations")

Role = Literal["server", "site", "analyst", "operator"]
# A person's certificate has one of these, and the person's name as its user id. It has no common
# name, since that is a site's id: a party that knows nothing of roles then finds no site in it.
ROLE_MARKS: dict[Role, Any] = {
    "analyst": x509.NameAttribute(x509.NameOID.ORGANIZATIONAL_UNIT_NAME, "fedcontract analyst"),
    "operator": x509.NameAttribute(x509.NameOID.ORGANIZATIONAL_UNIT_NAME, "fedcontract operator"),
}

_MINUTE = "%Y-%m-%d %H:%M UTC"
# A server looks at its callers' certificates and its own for each request.
_parsed = functools.lru_cache(maxsize=4096)(x509.load_pem_x509_certificates)

_log = logging.getLogger("fedcontract")


@attrs.frozen
class Holder:
    """The party that a certificate names. One name in two roles is two parties."""

    name: str
    serial: int
    role: Role

    def __str__(self) -> str:
        return "the server" if self.is_server else f"the {self.role} {self.name!r}"

    @property
    def is_server(self) -> bool:
        """Whether the certificate is one with which to run a server."""
        return self.role == "server"


@attrs.frozen(kw_only=True)
class Credentials:
    """The federation's certificate authority, and this party's certificate and key, all in PEM.

    Mutual TLS needs all three at both ends. For one-way TLS, which takes clients' ids on trust, a
    server has no `authority` and a client has nothing else. A server reads the file `revoked` again
    whenever it changes.
    """

    authority: bytes | None = attrs.field(default=None, repr=False)
    certificate: bytes | None = attrs.field(default=None, repr=False)
    key: bytes | None = attrs.field(default=None, repr=False)
    revoked: Path | None = attrs.field(default=None, converter=attrs.converters.optional(Path))
    # A revocation is permanent, so an older copy of the file does not undo one that has been read.
    _known_revoked: set[int] = attrs.field(factory=set, init=False, repr=False, eq=False)

    def __attrs_post_init__(self) -> None:
        if (self.certificate is None) != (self.key is None) or not (self.authority or self.key):
            raise ValueError("Credentials need an authority, a certificate with its key, or both.")
        if self.authority is not None:
            _certificates(self.authority, "authority")
        if self.certificate is not None:
            self._check_own(self.certificate)
        check_in_date(self)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Credentials:
        """Read the credentials in a folder that `fedcontract certs` has made."""
        folder = Path(folder)
        try:
            certificate, revoked = (folder / CERTIFICATE_FILE).read_bytes(), folder / REVOKED_FILE
            return cls(
                authority=(folder / AUTHORITY_FILE).read_bytes(),
                certificate=certificate,
                key=(folder / KEY_FILE).read_bytes(),
                revoked=revoked if holder_of(certificate).is_server or revoked.exists() else None,
            )
        except (OSError, ValueError) as error:
            raise ValueError(
                f"Cannot use the credentials in {folder}: {error}\n  A server's or client's folder "
                f"holds {AUTHORITY_FILE}, {CERTIFICATE_FILE} and {KEY_FILE}: see fedcontract certs."
            ) from error

    @property
    def holder(self) -> Holder | None:
        """The party that the certificate names, or None if there is no certificate."""
        return None if self.certificate is None else holder_of(self.certificate)

    @property
    def is_mutual(self) -> bool:
        """Whether these credentials are for mutual TLS, in which clients have certificates too."""
        return self.authority is not None and self.certificate is not None

    def _check_own(self, certificate: bytes) -> None:
        """Check the key and the issuer, since TLS would report a fault only as a closed socket."""
        own = _certificates(certificate, "certificate")[0]
        if private_key(self).public_key() != own.public_key():
            raise ValueError("The key does not belong to the certificate. Copy both anew.")
        if self.authority is not None:
            _check_issued(own, self.authority)


def chosen(
    credentials: Credentials | str | os.PathLike[str] | None, insecure: bool
) -> Credentials | None:
    """The credentials that the arguments `credentials` and `insecure` mean. None is plain text."""
    if (credentials is None) != insecure:
        raise ValueError(
            "Give either credentials, which fedcontract certs makes, "
            "or insecure=True (--insecure) for plain text."
        )
    if credentials is None or isinstance(credentials, Credentials):
        return credentials
    return Credentials.load(credentials)


def for_server(credentials: Credentials) -> Any:
    """The credentials as a gRPC server takes them."""
    holder, authority = credentials.holder, credentials.authority
    if holder is None or (authority is not None and not holder.is_server):
        raise ValueError("A server needs a server's certificate, and these credentials lack it.")
    should_have_list = credentials.is_mutual and holder.name == SERVER_NAME
    if should_have_list and credentials.revoked is None:
        raise ValueError(
            "Without the authority's list, the server would let revoked clients in. Give it the "
            f"path of server/{REVOKED_FILE} as revoked=, or give that folder as its credentials."
        )
    if credentials.revoked is not None and not credentials.is_mutual:
        raise ValueError("Without an authority, a server cannot tell which clients are revoked.")
    is_unsigned = _lists_of(credentials).enrolled is None
    if should_have_list and is_unsigned:
        _log.warning(
            "%s has no signature, so the server cannot tell whether it has lost lines, or which "
            "sites to wait for. Run `fedcontract certs FOLDER --server HOST`, and copy server/ "
            "here again.",
            credentials.revoked,
        )
    own = credentials.key, credentials.certificate
    return grpc.ssl_server_credentials([own], authority, authority is not None)


def for_channel(credentials: Credentials) -> Any:
    """The credentials as a gRPC channel takes them."""
    return grpc.ssl_channel_credentials(
        credentials.authority, credentials.key, credentials.certificate
    )


def private_key(credentials: Credentials) -> Any:
    """This party's private key, for signing."""
    try:
        return serialization.load_pem_private_key(credentials.key or b"", None)
    except (TypeError, ValueError) as error:
        raise ValueError("The key is not a private key in PEM with no password.") from error


def vouched_key(credentials: Credentials, client_id: str, certificate: bytes) -> Any:
    """The public key in a client's certificate. Raises unless the certificate is valid."""
    own = _certificates(certificate, "certificate")[0]
    check_certificate_in_date(certificate)
    _check_issued(own, credentials.authority or b"")
    holder = holder_of(certificate)
    if (holder.role, holder.name) != ("site", client_id) or is_revoked(credentials, holder):
        raise ValueError("The certificate is another party's, or is revoked.")
    return own.public_key()


def check_in_date(credentials: Credentials) -> None:
    """Raise a `ValueError` unless the authority's and this party's certificates are in date."""
    if credentials.authority is not None:
        remedy = "make a new authority, and new certificates for all, with fedcontract certs"
        issuers = _certificates(credentials.authority, "authority")
        _check_any_in_date(issuers, "The authority's certificate", remedy)
    if credentials.certificate is not None:
        check_certificate_in_date(credentials.certificate)


def check_certificate_in_date(certificate: bytes) -> None:
    """Raise a `ValueError` unless a server's or a client's certificate is in date."""
    holder = holder_of(certificate)
    whose, flag = ("the server", "server") if holder.is_server else (repr(holder.name), "client")
    remedy = f"have a new one issued with fedcontract certs --{flag}, and start again with that"
    own = _certificates(certificate, "certificate")[:1]
    _check_any_in_date(own, f"The certificate of {whose}", remedy)


def has_expired(certificate: bytes) -> bool:
    """Whether a certificate has expired."""
    end = _certificates(certificate, "certificate")[0].not_valid_after_utc
    return bool(datetime.datetime.now(datetime.UTC) > end)


def is_revoked(credentials: Credentials, holder: Holder) -> bool:
    """Whether the file `revoked` lists a certificate. An invalid file is a `ValueError`."""
    _lists_of(credentials)
    return holder.serial in credentials._known_revoked


def enrolled(credentials: Credentials | None) -> list[str] | None:
    """The sorted ids of the clients that the file `revoked` lists as enrolled.

    This is None if there is no signed list. An invalid file is a `ValueError`.
    """
    clients = None if credentials is None else _lists_of(credentials).enrolled
    return None if clients is None else list(clients)


@functools.lru_cache(maxsize=4096)
def holder_of(certificate: bytes) -> Holder:
    """The party that a certificate in PEM names."""
    own = _certificates(certificate, "certificate")[0]
    usages = [x.value for x in own.extensions if isinstance(x.value, x509.ExtendedKeyUsage)]
    role: Role = next((role for role, mark in ROLE_MARKS.items() if mark in own.subject), "site")
    if any(x509.oid.ExtendedKeyUsageOID.SERVER_AUTH in usage for usage in usages):
        role = "server"
    field = x509.NameOID.USER_ID if role in ROLE_MARKS else x509.NameOID.COMMON_NAME
    names = own.subject.get_attributes_for_oid(field)
    return Holder(str(names[0].value) if len(names) == 1 else "", own.serial_number, role)


def _certificates(pem: bytes, name: str) -> Any:
    try:
        return _parsed(pem)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The {name} is not the bytes of a certificate in PEM.") from error


def _check_any_in_date(certificates: Any, subject: str, remedy: str) -> None:
    now = datetime.datetime.now(datetime.UTC)
    periods = [(x.not_valid_before_utc, x.not_valid_after_utc) for x in certificates]
    if not any(start <= now <= end for start, end in periods):
        start, end = periods[0]
        fault = f"expired on {end:{_MINUTE}}" if now > end else f"holds only from {start:{_MINUTE}}"
        raise ValueError(
            f"{subject} {fault}, and it is now {now:{_MINUTE}}. Unless a clock is wrong, {remedy}."
        )


def _check_issued(certificate: Any, authority: bytes) -> None:
    for issuer in _certificates(authority, "authority"):
        try:
            certificate.verify_directly_issued_by(issuer)
        except (InvalidSignature, TypeError, ValueError):
            continue
        return
    raise ValueError("The certificate was issued by another authority than the one trusted here.")


def _lists_of(credentials: Credentials) -> revocations.ClientLists:
    path, authority, own = credentials.revoked, credentials.authority, credentials.certificate
    if path is None or authority is None or own is None:
        return revocations.ClientLists(frozenset(), None)
    try:
        found = revocations.read(path, authority)
        if found.enrolled is None and SIGNED_LIST in _certificates(own, "certificate")[0].subject:
            raise ValueError(f"{path} is empty, or lacks the authority's signature.")
    except ValueError as error:
        raise ValueError(
            f"{error}\n  Copy server/{REVOKED_FILE} there again from the authority's folder."
        ) from error
    credentials._known_revoked.update(found.revoked)
    return found
