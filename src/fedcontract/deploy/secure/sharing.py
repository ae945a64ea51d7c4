"""Shamir's secret sharing, for secrets of 32 bytes. Share `i` is the polynomial at `i + 1`.

PyCryptodome's takes only 16 bytes, and `cryptography` has none.
"""

from __future__ import annotations

import secrets
from collections.abc import Mapping

SECRET_BYTES = 32
SHARE_BYTES = 33
_PRIME = 2**256 + 297


def split(secret: bytes, count: int, threshold: int) -> list[bytes]:
    """Split a secret into shares. Any `threshold` of them give it, and fewer tell nothing."""
    coefficients = [secrets.randbelow(_PRIME) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret, "little"))
    shares = []
    for x in range(1, count + 1):
        y = 0
        for coefficient in coefficients:
            y = (y * x + coefficient) % _PRIME
        shares.append(y.to_bytes(SHARE_BYTES, "little"))
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """Recover a secret from shares, keyed by position. With too few, the result is wrong."""
    secret = 0
    for position, share in shares.items():
        above = below = 1
        for other in shares:
            if other != position:
                above, below = above * (other + 1), below * (other - position)
        secret += int.from_bytes(share, "little") * above * pow(below, -1, _PRIME)
    return (secret % _PRIME).to_bytes(SHARE_BYTES, "little")[:SECRET_BYTES]
