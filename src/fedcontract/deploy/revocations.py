"""The file `revoked.txt`: which certificates are revoked, and which clients are enrolled.

    # Signed by the federation's authority. Change it only with: fedcontract certs
    7c01e5  # south
    9b44d2  #analyst ada
    # enrolled: north
    # signature: 3045...

A line that is no comment is a revoked serial number in hex, and an unsigned list has only those.
Its comment names the holder, after the role unless that is a site's.
Both facts are in one file so that no copy can bring one without the other.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from fedcontract.deploy.file_versions import stamp_of

_HEADING = "# Signed by the federation's authority. Change it only with: fedcontract certs\n"
_ENROLLED, _SIGNATURE = "# enrolled: ", "# signature: "
_SCHEME = ec.ECDSA(hashes.SHA256())


@attrs.frozen
class ClientLists:
    """The revoked serial numbers and the enrolled ids. An unsigned file has no `enrolled`.

    The `former` clients are those whose certificates are all revoked.
    """

    revoked: frozenset[int]
    enrolled: tuple[str, ...] | None
    former: frozenset[str] = frozenset()


def signed(revoked: Iterable[tuple[int, str, str]], enrolled: Iterable[str], key: Any) -> bytes:
    """The file for these revoked serial numbers, each with its role and name, and enrolled ids."""
    lines = [
        f"{serial:x}  #{'' if role == 'site' else role} {name}\n"
        for serial, role, name in sorted(revoked)
    ]
    lines += [f"{_ENROLLED}{client}\n" for client in sorted(enrolled)]
    body = "".join([_HEADING, *lines]).encode()
    return body + f"{_SIGNATURE}{key.sign(body, _SCHEME).hex()}\n".encode()


def read(path: Path, authority: bytes) -> ClientLists:
    """Read the file. Any fault in it is a `ValueError`, so that a mistake lets nobody in."""
    try:
        return _read(path, authority, stamp_of(path) or object())  # No stamp, no cached result.
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from error


@functools.lru_cache(maxsize=8)
def _read(path: Path, authority: bytes, stamp: object) -> ClientLists:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    revoked = set()
    for number, line in enumerate(text.split("\n"), 1):
        if serial := line.partition("#")[0].strip():
            if not re.fullmatch("[0-9a-fA-F]{1,40}", serial):
                raise ValueError(f"Line {number} of {path} is not a serial number in hex.")
            revoked.add(int(serial, 16))
    if not (text and _HEADING.startswith(text[: len(_HEADING)])):
        return ClientLists(frozenset(revoked), None)
    body, _, rest = text.partition(f"\n{_SIGNATURE}")
    if not _is_signed(f"{body}\n", rest.partition("\n")[0], authority):
        raise ValueError(f"{path} is cut short, edited, or from another authority.")
    lines = (line for line in body.split("\n") if line.startswith(_ENROLLED))
    enrolled = tuple(line.removeprefix(_ENROLLED) for line in lines)
    named = frozenset(re.findall("^[0-9a-f]+  # (.+)", body, re.MULTILINE))
    return ClientLists(frozenset(revoked), enrolled, named.difference(enrolled))


def _is_signed(body: str, signature: str, authority: bytes) -> bool:
    for issuer in x509.load_pem_x509_certificates(authority):
        if isinstance(key := issuer.public_key(), ec.EllipticCurvePublicKey):
            with contextlib.suppress(InvalidSignature, ValueError):
                key.verify(bytes.fromhex(signature), body.encode(), _SCHEME)
                return True
    return False
