"""The certificates and key with which a server or a client takes part in TLS."""

from __future__ import annotations

import datetime
import functools
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import attrs
import grpc
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization

from fedcontract.deploy import revocations
from fedcontract.deploy.file_versions import stamp_of

AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE = "ca.pem", "cert.pem", "key.pem"
REVOKED_FILE = "revoked.txt"
SERVER_NAME = "fedcontract server"
# In a server's certificate, this says that its list is signed. An emptied file is then noticed.
SIGNED_LIST = x509.NameAttribute(x509.NameOID.ORGANIZATIONAL_UNIT_NAME, "signed revocations")
NOTICE = datetime.timedelta(days=30)  # How long before its end a certificate is warned of.

Role = Literal["server", "site", "analyst", "operator"]
# A person's certificate has one of these, and the person's name as its user id. It has no common
# name, since that is a site's id: a party that knows nothing of roles then finds no site in it.
ROLE_MARKS: dict[Role, Any] = {
    "analyst": x509.NameAttribute(x509.NameOID.ORGANIZATIONAL_UNIT_NAME, "fedcontract analyst"),
    "operator": x509.NameAttribute(x509.NameOID.ORGANIZATIONAL_UNIT_NAME, "fedcontract operator"),
}

_MINUTE = "%Y-%m-%d %H:%M UTC"
_EPOCH = datetime.datetime.fromtimestamp(0, datetime.UTC)
_RENEW = "renew it with `fedcontract certs FOLDER --renew`, and copy the new folder over the old"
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
    whenever it changes. Credentials that were loaded from a folder follow its renewals.
    """

    authority: bytes | None = attrs.field(default=None, repr=False)
    certificate: bytes | None = attrs.field(default=None, repr=False)
    key: bytes | None = attrs.field(default=None, repr=False)
    revoked: Path | None = attrs.field(default=None, converter=attrs.converters.optional(Path))
    # A revocation is permanent, so an older copy of the file does not undo one that has been read.
    _known_revoked: set[int] = attrs.field(factory=set, init=False, repr=False, eq=False)
    _folder: _Folder | None = attrs.field(default=None, init=False, repr=False, eq=False)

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
        try:
            return _Folder(Path(folder)).latest()
        except (OSError, ValueError) as error:
            raise ValueError(
                f"Cannot use the credentials in {folder}: {error}\n  A server's or client's folder "
                f"holds {AUTHORITY_FILE}, {CERTIFICATE_FILE} and {KEY_FILE}: see fedcontract certs."
            ) from error

    def current(self) -> Credentials:
        """The newest sound credentials of this party in its folder, or these if it has no folder.

        The result is the same object until the folder is renewed.
        """
        return self if self._folder is None else self._folder.latest()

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


class _Folder:
    """A party's folder. Its files are copied one by one, so at times they do not fit together."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._files = [self._path / name for name in (AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE)]
        self._stamps = self._warned_of = [stamp_of(file) for file in self._files]
        self._known_revoked: set[int] = set()
        self._latest = self._read()

    def latest(self) -> Credentials:
        stamps = [stamp_of(file) for file in self._files]
        if stamps != self._stamps:
            try:
                self._adopt(self._read())
                self._stamps = stamps
            except (OSError, ValueError) as error:
                if stamps != self._warned_of:
                    self._warned_of = stamps
                    _log.warning("The earlier credentials of %s stay in use: %s", self._path, error)
        return self._latest

    def _read(self) -> Credentials:
        authority, certificate, key = (file.read_bytes() for file in self._files)
        revoked = self._path / REVOKED_FILE
        found = Credentials(
            authority=authority,
            certificate=certificate,
            key=key,
            revoked=revoked if holder_of(certificate).is_server or revoked.exists() else None,
        )
        object.__setattr__(found, "_folder", self)
        object.__setattr__(found, "_known_revoked", self._known_revoked)
        return found

    def _adopt(self, found: Credentials) -> None:
        old, new = (holder_of(x.certificate) for x in (self._latest, found))
        if (old.role, old.name) != (new.role, new.name):
            raise ValueError(f"The new certificate is that of {new}, and not of {old}.")
        # Open connections were let in by this authority, and would outlast a change of it.
        _check_issued(_certificates(found.certificate, "certificate")[0], self._latest.authority)
        if found != self._latest:
            self._latest = found
            _log.info("The renewed credentials of %s are now in use.", self._path)


def chosen(
    credentials: Credentials | str | os.PathLike[str] | None, insecure: bool
) -> Credentials | None:
    """The credentials that the arguments `credentials` and `insecure` mean. None is plain text."""
    if (credentials is None) != insecure:
        raise ValueError(
            "Give either credentials, which fedcontract certs makes, "
            "or insecure=True (--insecure) for plain text."
        )
    if credentials is None:
        return None
    own = credentials if isinstance(credentials, Credentials) else Credentials.load(credentials)
    if (holder := own.holder) and holder.role in ("site", "analyst"):  # They cannot see the status.
        for warning in endings({str(holder): end_of(own.current().certificate or b"")}):
            _log.warning("%s", warning)
    return own


def for_server(credentials: Credentials) -> Any:
    """The credentials as a gRPC server takes them. Each new connection gets the current ones."""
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
    served = credentials.current()

    def configuration() -> Any:
        own = served.key, served.certificate
        return grpc.ssl_server_certificate_configuration([own], served.authority)

    def if_renewed() -> Any:
        nonlocal served
        earlier, served = served, credentials.current()
        return None if served is earlier else configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), if_renewed, authority is not None)


def for_channel(credentials: Credentials) -> Any:
    """The current credentials as a gRPC channel takes them. The channel keeps to those."""
    own = credentials.current()
    return grpc.ssl_channel_credentials(own.authority, own.key, own.certificate)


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
    _check_issued(own, credentials.authority)
    holder = holder_of(certificate)
    if (holder.role, holder.name) != ("site", client_id) or is_revoked(credentials, holder):
        raise ValueError("The certificate is another party's, or is revoked.")
    return own.public_key()


def check_in_date(credentials: Credentials) -> None:
    """Raise a `ValueError` unless the authority's and this party's certificates are in date."""
    credentials = credentials.current()
    if credentials.authority is not None:
        issuers = _certificates(credentials.authority, "authority")
        _check_any_in_date(issuers, "The authority's certificate")
    if credentials.certificate is not None:
        check_certificate_in_date(credentials.certificate)


def check_certificate_in_date(certificate: bytes) -> None:
    """Raise a `ValueError` unless a party's certificate is in date."""
    own = _certificates(certificate, "certificate")[:1]
    _check_any_in_date(own, f"The certificate of {holder_of(certificate)}")


def end_of(certificate: bytes) -> int:
    """When a certificate ends, in seconds since 1970."""
    return int(_certificates(certificate, "certificate")[0].not_valid_after_utc.timestamp())


def own_ends(credentials: Credentials) -> dict[str, int]:
    """When a server's current certificate and its authority's end, in the form for `endings`."""
    own = credentials.current()
    ends = {"the server": end_of(own.certificate or b"")}
    if own.authority is not None:
        issuers = _certificates(own.authority, "authority")
        ends["the authority"] = int(max(x.not_valid_after_utc for x in issuers).timestamp())
    return ends


def endings(ends: Mapping[str, int]) -> list[str]:
    """A warning for each party whose certificate ends within 30 days, with the soonest first."""
    now, warnings = datetime.datetime.now(datetime.UTC), []
    for party in sorted(ends, key=ends.__getitem__):
        end = _EPOCH + datetime.timedelta(seconds=ends[party])
        if end - now <= NOTICE:
            fact = f"{'ends' if now <= end else 'ended'} on {end:{_MINUTE}}"
            warnings.append(f"The certificate of {party} {fact}. Renew it with certs --renew.")
    return warnings


def has_expired(certificate: bytes) -> bool:
    """Whether a certificate has expired."""
    return datetime.datetime.now(datetime.UTC).timestamp() > end_of(certificate)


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


def no_longer_enrolled(credentials: Credentials | None) -> frozenset[str]:
    """The clients that the file `revoked` names, and does not enrol. It raises as `enrolled`."""
    return frozenset() if credentials is None else _lists_of(credentials).former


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


def _certificates(pem: bytes | None, name: str) -> Any:
    try:
        return _parsed(pem)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The {name} is not the bytes of a certificate in PEM.") from error


def _check_any_in_date(certificates: Any, subject: str) -> None:
    now = datetime.datetime.now(datetime.UTC)
    periods = [(x.not_valid_before_utc, x.not_valid_after_utc) for x in certificates]
    if not any(start <= now <= end for start, end in periods):
        start, end = periods[0]
        fault = f"expired on {end:{_MINUTE}}" if now > end else f"holds only from {start:{_MINUTE}}"
        raise ValueError(
            f"{subject} {fault}, and it is now {now:{_MINUTE}}. Unless a clock is wrong, {_RENEW}."
        )


def _check_issued(certificate: Any, authority: bytes | None) -> None:
    for issuer in _certificates(authority, "authority"):
        try:
            certificate.verify_directly_issued_by(issuer)
        except (InvalidSignature, TypeError, ValueError):
            continue
        return
    raise ValueError("The certificate was issued by another authority than the one trusted here.")


def _lists_of(credentials: Credentials) -> revocations.ClientLists:
    credentials = credentials.current()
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
