"""Random numbers from a secret key, such as the Gaussian noise of `federated_noise`."""

from __future__ import annotations

import hashlib
import math
import secrets

import numpy as np

from fedcontract.types.algebra import TensorType
from fedcontract.types.parts import Array

KEY_BYTES = 32
# A noisy total is rounded to this grid, or its low bits would tell of the total (Mironov, 2012).
STEPS_IN_A_DEVIATION = 2.0**24
_BLOCK = 1 << 14  # Values drawn at a time, so that the float64 temporaries stay in the cache.


def standard_normal(key: bytes, path: tuple[int, ...], tensor: TensorType) -> Array:
    """Noise of a static type, which depends on the call's key and the path of nodes alone."""
    shape = [size or 0 for size in tensor.shape or ()]
    values = np.empty(math.prod(shape), tensor.dtype)
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        stream = hashlib.shake_128(key + repr((*path, start)).encode())
        block[:] = _box_muller(stream.digest(16 * math.ceil(len(block) / 2)))[: len(block)]
    return values.reshape(shape)


def with_noise(total: Array, stddev: float) -> Array:
    """Doubles plus Gaussian noise, whose key is new, secret and unrelated to any seed."""
    draw = standard_normal(secrets.token_bytes(KEY_BYTES), (), TensorType(np.float64, total.shape))
    step = stddev / STEPS_IN_A_DEVIATION
    return np.asarray(np.rint(total / step + draw * STEPS_IN_A_DEVIATION) * step)


def secret_words(key: bytes, label: tuple[str, int], count: int) -> Array:
    """The first `count` uint64 numbers of the SHAKE-128 stream that a key has for this label."""
    return np.frombuffer(hashlib.shake_128(key + repr(label).encode()).digest(8 * count), "<u8")


def _box_muller(random_bytes: bytes) -> Array:
    """Two normal numbers for each 16 bytes."""
    integers = np.frombuffer(random_bytes, "<u8").reshape(2, -1) >> np.uint64(11)
    first, second = (integers.astype(np.float64) + 1) * 2.0**-53  # In (0, 1], so log is finite.
    radius, angle = np.sqrt(-2 * np.log(first)), 2 * np.pi * second
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])
