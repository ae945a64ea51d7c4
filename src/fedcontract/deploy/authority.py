"""A federation's own certificate authority, kept in a folder."""

from __future__ import annotations

import datetime
import ipaddress
import os
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import filelock
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedcontract.deploy import protocol, revocations
from fedcontract.deploy.credentials import (
    AUTHORITY_FILE,
    CERTIFICATE_FILE,
    KEY_FILE,
    NOTICE,
    REVOKED_FILE,
    ROLE_MARKS,
    SERVER_NAME,
    SIGNED_LIST,
    Holder,
    Role,
    holder_of,
)
from fedcontract.safe_files import open_private, replacing

_AUTHORITY_DAYS = 3650
_CLOCK_SKEW = datetime.timedelta(days=1)
_OWN_FILES = AUTHORITY_FILE, KEY_FILE, REVOKED_FILE, "issued"
_FOLDERS = {"site": "clients", "analyst": "analysts", "operator": "operators"}


@attrs.frozen
class _Issued:
    """A certificate in the authority's records. Its `order` is greater than an earlier one's."""

    holder: Holder
    certificate: Any
    order: tuple[datetime.datetime, int]

    @property
    def party(self) -> tuple[Role, str]:
        return self.holder.role, "server" if self.holder.is_server else self.holder.name


class Authority:
    """A federation's certificate authority, kept in a folder.

    If the folder has none, a new one is made unless `create` is False, and `is_new` is then True.
    `authority/` holds its key and a copy of every certificate issued, and should stay offline. Copy
    `server/`, and each folder in `clients/`, `analysts/` and `operators/`, to whom it is for.
    """

    def __init__(self, folder: str | os.PathLike[str], *, create: bool = True) -> None:
        self._folder = Path(folder)
        self._own = self._folder / "authority"
        missing = [name for name in _OWN_FILES if not (self._own / name).exists()]
        self.is_new = len(missing) == len(_OWN_FILES)
        if self.is_new:
            self._check_may_create(create)
            self._create()
        elif missing:
            raise ValueError(f"{self._own} lacks {', '.join(missing)}. Restore it from a backup.")
        self._pem = (self._own / AUTHORITY_FILE).read_bytes()
        try:
            self._certificate = x509.load_pem_x509_certificate(self._pem)
            key = (self._own / KEY_FILE).read_bytes()
            self._key: Any = serialization.load_pem_private_key(key, None)
            if self._key.public_key() != self._certificate.public_key():
                raise ValueError("The key does not belong to the certificate.")
        except (TypeError, ValueError) as error:
            raise ValueError(f"Cannot use the authority in {self._own}: {error}") from error
        self._records: dict[str, _Issued] = {}

    @property
    def ends(self) -> datetime.datetime:
        """When the authority's own certificate ends. It is extended to outlast all it issues."""
        return self._certificate.not_valid_after_utc

    def issue_server(self, hosts: Sequence[str], *, days: int = 365) -> Path:
        """Issue credentials to the server that has these host names, and return their folder."""
        if isinstance(hosts, str) or not hosts:
            raise ValueError(f"Expected a list of host names or IP addresses but got {hosts!r}.")
        usage = x509.oid.ExtendedKeyUsageOID
        extensions = [
            x509.SubjectAlternativeName([_general_name(host) for host in hosts]),
            # The operator shows this certificate to ask for the status.
            x509.ExtendedKeyUsage([usage.SERVER_AUTH, usage.CLIENT_AUTH]),
        ]
        return self._issue(
            _name(SERVER_NAME, SIGNED_LIST), extensions, days, self._folder / "server"
        )

    def issue_client(self, client_id: str, *, days: int = 365) -> Path:
        """Issue credentials to a client, and return their folder. Earlier ones stay valid."""
        return self._issue_caller("site", client_id, days)

    def issue_analyst(self, name: str, *, days: int = 365) -> Path:
        """Issue credentials with which to run studies, and return their folder."""
        return self._issue_caller("analyst", name, days)

    def issue_operator(self, name: str, *, days: int = 365) -> Path:
        """Issue credentials with which to see and stop every study, and return their folder."""
        return self._issue_caller("operator", name, days)

    def renew(
        self, *names: str, role: Role | None = None, days: int | None = None
    ) -> dict[Holder, Path]:
        """Issue new credentials to these parties, or to all that are not revoked.

        The server is named "server", and keeps its host names. Without `days`, a certificate holds
        for as long as the party's last one did. It returns each party's folder.
        """
        revoked = self._revoked()
        latest = {x.party: x for x in self._issued() if x.holder.serial not in revoked}
        parties = [self._party(name, role) for name in names]
        for party in parties:
            if party not in latest:
                raise ValueError(f"The {party[0]} {party[1]!r} is revoked, so it is not renewed.")
        parties = parties or sorted(party for party in latest if role in (None, party[0]))
        return dict(self._renewed(latest[party], days) for party in dict.fromkeys(parties))

    def revoke(self, client_id: str, *, role: Role | None = None) -> Path:
        """Revoke all of a party's certificates, and return the file to copy to the server.

        A name that parties of different roles have needs the `role`.
        """
        party = self._party(client_id, role)
        serials = [x.holder.serial for x in self._issued() if x.party == party]
        with (self._own / REVOKED_FILE).open("a", encoding="utf-8") as file:
            # The first break ends a last line that lacks one, whose comment would hide a serial.
            file.writelines(["\n", *(f"{serial:x}  # {client_id}\n" for serial in serials)])
        return self._publish()

    def _check_may_create(self, create: bool) -> None:
        callers = (f"{folder}/*/{AUTHORITY_FILE}" for folder in _FOLDERS.values())
        for sign in (AUTHORITY_FILE, f"server/{AUTHORITY_FILE}", *callers):
            if any(self._folder.glob(sign)):
                raise ValueError(
                    f"{self._folder} holds certificates, but not their authority. "
                    "Name the folder that has authority/ in it, or bring that back."
                )
        if not create:
            raise ValueError(
                f"There is no authority in {self._folder}. Check the folder's name. "
                "A new federation starts with: fedcontract certs FOLDER --server HOST"
            )

    def _create(self) -> None:
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = _self_signed(_name(f"fedcontract authority {os.urandom(4).hex()}"), key)
        (self._own / "issued").mkdir(parents=True, exist_ok=True)
        (self._own / REVOKED_FILE).touch()
        _write_key(self._own, key)
        (self._own / AUTHORITY_FILE).write_bytes(_pem(certificate))

    def _party(self, name: str, role: Role | None) -> tuple[Role, str]:
        roles = sorted({x.party[0] for x in self._issued() if x.party[1] == name})
        if not roles or role not in (None, *roles):
            whom = f"the {role} {name!r}" if role else repr(name)
            raise ValueError(f"This authority has issued no certificate to {whom}.")
        if role is None and len(roles) > 1:
            raise ValueError(
                f"{name!r} is a name in more than one role: {', '.join(roles)}. "
                "Say which with --role, or role= in Python."
            )
        return role or roles[0], name

    def _renewed(self, last: _Issued, days: int | None) -> tuple[Holder, Path]:
        old, holder = last.certificate, last.holder
        if days is None:
            days = max((old.not_valid_after_utc - old.not_valid_before_utc - _CLOCK_SKEW).days, 1)
        if holder.is_server:
            hosts = old.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            folder = self.issue_server([str(host.value) for host in hosts], days=days)
        else:
            folder = self._issue_caller(holder.role, holder.name, days)
        return holder_of((folder / CERTIFICATE_FILE).read_bytes()), folder

    def _issue_caller(self, role: Role, name: str, days: int) -> Path:
        quoted = urllib.parse.quote(protocol.checked_id(name), safe="")
        folder = self._folder / _FOLDERS[role] / (quoted if name.strip(".") else "%2E" * len(name))
        if (folder / CERTIFICATE_FILE).exists():
            other = holder_of((folder / CERTIFICATE_FILE).read_bytes()).name
            if other != name:
                raise ValueError(f"On this disk, {name!r} and {other!r} would share a folder.")
        subject = _name(name)
        if role in ROLE_MARKS:
            subject = x509.Name([ROLE_MARKS[role], x509.NameAttribute(x509.NameOID.USER_ID, name)])
        usage = x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.CLIENT_AUTH])
        return self._issue(subject, [usage], days, folder)

    def _issue(self, name: Any, extensions: Sequence[Any], days: int, folder: Path) -> Path:
        if not 1 <= days <= _AUTHORITY_DAYS:
            raise ValueError(f"A certificate holds for 1 to {_AUTHORITY_DAYS} days, not {days}.")
        key = ec.generate_private_key(ec.SECP256R1())
        builder = _builder(name, self._certificate.subject, key, days)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        for extension in (x509.BasicConstraints(ca=False, path_length=None), issuer, *extensions):
            builder = builder.add_extension(extension, critical=False)
        certificate = builder.sign(self._key, hashes.SHA256())
        if certificate.not_valid_after_utc + NOTICE > self.ends:
            self._extend()
        with replacing(self._own / "issued" / f"{certificate.serial_number:x}.pem") as file:
            file.write(_pem(certificate))
        folder.mkdir(parents=True, exist_ok=True)
        _write_key(folder, key)
        (folder / CERTIFICATE_FILE).write_bytes(_pem(certificate))
        (folder / AUTHORITY_FILE).write_bytes(self._pem)
        self._publish()
        return folder

    def _extend(self) -> None:
        """Sign the authority's certificate anew. With one key and name, old and new both serve."""
        with filelock.FileLock(self._own / "lock"), replacing(self._own / AUTHORITY_FILE) as file:
            self._certificate = _self_signed(self._certificate.subject, self._key)
            self._pem = _pem(self._certificate)
            file.write(self._pem)

    def _issued(self) -> list[_Issued]:
        """Every certificate issued, by this process or by another, with the latest last."""
        issued = self._own / "issued"
        for name in os.listdir(issued):  # noqa: PTH208
            if name not in self._records and name.endswith(".pem"):
                pem, written = (issued / name).read_bytes(), (issued / name).stat().st_mtime_ns
                own = x509.load_pem_x509_certificate(pem)
                order = own.not_valid_before_utc, written  # A certificate knows only the second.
                self._records[name] = _Issued(holder_of(pem), own, order)
        return sorted(self._records.copy().values(), key=lambda record: record.order)

    def _revoked(self) -> frozenset[int]:
        return revocations.read(self._own / REVOKED_FILE, self._pem).revoked

    def _publish(self) -> Path:
        published = self._folder / "server" / REVOKED_FILE
        published.parent.mkdir(exist_ok=True)
        with filelock.FileLock(self._own / "lock"), replacing(published) as file:
            revoked, parties = self._revoked(), {x.holder.serial: x.party for x in self._issued()}
            valid = (party for serial, party in parties.items() if serial not in revoked)
            enrolled = {name for role, name in valid if role == "site"}
            named = [(serial, *parties.get(serial, ("site", ""))) for serial in revoked]
            file.write(revocations.signed(named, enrolled, self._key))
        return published


def _self_signed(name: Any, key: Any) -> Any:
    signs = dict.fromkeys(("key_cert_sign", "crl_sign"), True)
    others = "digital_signature content_commitment key_encipherment data_encipherment"
    others += " key_agreement encipher_only decipher_only"
    return (
        _builder(name, name, key, _AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(x509.KeyUsage(**signs, **dict.fromkeys(others.split(), False)), True)
        .sign(key, hashes.SHA256())
    )


def _builder(subject: Any, issuer: Any, key: Any, days: int) -> Any:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=(now - _CLOCK_SKEW).replace(tzinfo=None),
        not_valid_after=(now + datetime.timedelta(days)).replace(tzinfo=None),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _name(common_name: str, *others: Any) -> Any:
    return x509.Name([*others, x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])


def _general_name(host: str) -> Any:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if not host or protocol.host_and_port(host)[0] != host:
            raise ValueError(
                f"A host is a name or an IP address with no port, not {host!r}."
            ) from None
        return x509.DNSName(host.encode("idna").decode())


def _pem(certificate: Any) -> bytes:
    return bytes(certificate.public_bytes(serialization.Encoding.PEM))


def _write_key(folder: Path, key: Any) -> None:
    """Write a private key to a file that only its owner can read, even while it is written."""
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / KEY_FILE).unlink(missing_ok=True)
    with open(folder / KEY_FILE, "xb", opener=open_private) as file:
        file.write(pem)
