"""Keys, masks and sealed letters, as `federation.proto` defines them."""

from __future__ import annotations

import hashlib
import struct

import numpy as np
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.credentials import Credentials, private_key, vouched_key
from fedcontract.types.parts import Array

_BLOCK = 2**15  # Numbers of a mask at a time, so that they are added while in the cache.
_ZEROS = bytes(8 * _BLOCK)
_NONCE = bytes(12)  # Each key seals one letter.


def context_of(sum_id: pb.SumId) -> bytes:
    """The bytes that tie keys and signatures to one exchange of one call of one contract."""
    fields = "fedcontract secure sum 1", sum_id.contract, sum_id.call, str(sum_id.exchange)
    return hashlib.sha256(_joined(*(field.encode() for field in fields))).digest()


def public_key(private: bytes) -> bytes:
    """The X25519 public key of 32 secret bytes."""
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def agreed(private: bytes, public: bytes) -> bytes:
    """The secret that two clients share. A key that would make it guessable is a `ValueError`."""
    own = X25519PrivateKey.from_private_bytes(private)
    return own.exchange(X25519PublicKey.from_public_bytes(public))


def add_own_mask(vector: Array, seed: bytes, context: bytes, sign: int = 1) -> None:
    """Add a client's own mask to a uint64 vector, or with `sign=-1` take it off."""
    _add_stream(vector, _derived(seed, context, "own mask"), sign)


def add_pair_mask(vector: Array, shared: bytes, context: bytes, owner: str, peer: str) -> None:
    """Add the owner's side of the mask that it shares with a peer. The two sides cancel."""
    first, second = sorted([owner, peer])
    key = _derived(shared, context, "pair mask", first, second)
    _add_stream(vector, key, 1 if owner == first else -1)


def seal(text: bytes, shared: bytes, context: bytes, sender: str, receiver: str) -> bytes:
    """A letter that only its receiver can read."""
    return AESGCM(_derived(shared, context, "letter", sender, receiver)).encrypt(_NONCE, text, None)


def unseal(letter: bytes, shared: bytes, context: bytes, sender: str, receiver: str) -> bytes:
    """The text of a letter, which is empty if the letter has been changed or forged."""
    key = _derived(shared, context, "letter", sender, receiver)
    try:
        return AESGCM(key).decrypt(_NONCE, letter, None)
    except InvalidTag:
        return b""


def sign(keys: pb.Keys, context: bytes, credentials: Credentials | None) -> None:
    """Add the client's certificate and signature, if it has a certificate."""
    if credentials is None or credentials.certificate is None:
        return
    credentials = credentials.current()
    key = private_key(credentials)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise TypeError("A secure sum needs a certificate with an elliptic-curve key.")
    keys.certificate = credentials.certificate or b""
    keys.signature = key.sign(_statement(keys, context), ec.ECDSA(hashes.SHA256()))


def check(keys: pb.Keys, context: bytes, credentials: Credentials | None) -> None:
    """Under mutual TLS, raise a `ValueError` unless the keys are from the client that they name."""
    if credentials is None or not credentials.is_mutual:
        return
    key = vouched_key(credentials, keys.client, keys.certificate)
    try:
        key.verify(keys.signature, _statement(keys, context), ec.ECDSA(hashes.SHA256()))
    except (InvalidSignature, TypeError):
        raise ValueError("The keys do not bear the client's signature for this sum.") from None


def _statement(keys: pb.Keys, context: bytes) -> bytes:
    return _joined(context, keys.client.encode(), keys.letter_key, keys.mask_key, keys.seed_sha256)


def _derived(secret: bytes, context: bytes, *purpose: str) -> bytes:
    info = _joined(*(word.encode() for word in purpose))
    return HKDF(hashes.SHA256(), 32, salt=context, info=info).derive(secret)


def _joined(*fields: bytes) -> bytes:
    return b"".join(struct.pack("<Q", len(field)) + field for field in fields)


def _add_stream(vector: Array, key: bytes, sign: int) -> None:
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    combine = np.add if sign > 0 else np.subtract
    for start in range(0, len(vector), _BLOCK):
        part = vector[start : start + _BLOCK]
        mask = np.frombuffer(stream.update(memoryview(_ZEROS)[: part.nbytes]), "<u8")
        combine(part, mask, out=part)
