"""A federation's own certificate authority, kept in a folder."""

from __future__ import annotations

import datetime
import ipaddress
import os
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedcontract.deploy import protocol, revocations
from fedcontract.deploy.credentials import (
    AUTHORITY_FILE,
    CERTIFICATE_FILE,
    KEY_FILE,
    REVOKED_FILE,
    ROLE_MARKS,
    SERVER_NAME,
    SIGNED_LIST,
    Credentials,
    Holder,
    Role,
    holder_of,
    private_key,
)
from fedcontract.safe_files import open_private, replacing

_AUTHORITY_DAYS = 3650
_CLOCK_SKEW = datetime.timedelta(days=1)
_OWN_FILES = AUTHORITY_FILE, KEY_FILE, REVOKED_FILE, "issued"
_FOLDERS = {"site": "clients", "analyst": "analysts", "operator": "operators"}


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
            key = (self._own / KEY_FILE).read_bytes()
            self._key = private_key(
                Credentials(authority=self._pem, certificate=self._pem, key=key)
            )
        except ValueError as error:
            raise ValueError(f"Cannot use the authority in {self._own}: {error}") from error
        self._certificate = x509.load_pem_x509_certificate(self._pem)
        self._holders: dict[str, Holder] = {}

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

    def revoke(self, client_id: str) -> Path:
        """Revoke all of a client's certificates, and return the file to copy to the server."""
        serials = [x.serial for x in self._clients() if x.name == client_id]
        if not serials:
            raise ValueError(f"This authority has issued no certificate to {client_id!r}.")
        with (self._own / REVOKED_FILE).open("a", encoding="utf-8") as file:
            # The first break ends a last line that lacks one, whose comment would hide a serial.
            file.writelines(["\n", *(f"{serial:x}  # {client_id}\n" for serial in serials)])
        return self._publish()

    def _check_may_create(self, create: bool) -> None:
        for sign in (AUTHORITY_FILE, f"server/{AUTHORITY_FILE}", f"clients/*/{AUTHORITY_FILE}"):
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
        name = _name(f"fedcontract authority {os.urandom(4).hex()}")
        signs = dict.fromkeys(("key_cert_sign", "crl_sign"), True)
        others = "digital_signature content_commitment key_encipherment data_encipherment"
        others += " key_agreement encipher_only decipher_only"
        certificate = (
            _builder(name, name, key, _AUTHORITY_DAYS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(x509.KeyUsage(**signs, **dict.fromkeys(others.split(), False)), True)
            .sign(key, hashes.SHA256())
        )
        (self._own / "issued").mkdir(parents=True, exist_ok=True)
        (self._own / REVOKED_FILE).touch()
        _write_key(self._own, key)
        (self._own / AUTHORITY_FILE).write_bytes(_pem(certificate))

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
        with replacing(self._own / "issued" / f"{certificate.serial_number:x}.pem") as file:
            file.write(_pem(certificate))
        folder.mkdir(parents=True, exist_ok=True)
        _write_key(folder, key)
        (folder / CERTIFICATE_FILE).write_bytes(_pem(certificate))
        (folder / AUTHORITY_FILE).write_bytes(self._pem)
        self._publish()
        return folder

    def _clients(self) -> list[Holder]:
        """The holder of every certificate issued to a client, by this process or by another."""
        issued = self._own / "issued"
        for name in os.listdir(issued):  # noqa: PTH208
            if name not in self._holders and name.endswith(".pem"):
                self._holders[name] = holder_of((issued / name).read_bytes())
        return [holder for holder in list(self._holders.values()) if holder.role == "site"]

    def _publish(self) -> Path:
        published = self._folder / "server" / REVOKED_FILE
        published.parent.mkdir(exist_ok=True)
        with filelock.FileLock(self._own / "lock"), replacing(published) as file:
            revoked = revocations.read(self._own / REVOKED_FILE, self._pem).revoked
            names = {holder.serial: holder.name for holder in self._clients()}
            enrolled = {name for serial, name in names.items() if serial not in revoked}
            file.write(
                revocations.signed([(x, names.get(x, "")) for x in revoked], enrolled, self._key)
            )
        return published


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
