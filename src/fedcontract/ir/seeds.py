"""Seeds: int64 values that are derived from each other, the same way on every executor."""

from __future__ import annotations

import hashlib
import math
from typing import Any

import numpy as np

from fedcontract.types.parts import Array

# SplitMix64 (Steele, Lea and Flood, 2014): a step, then shifts with the factors that follow them.
STEP = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def mix(seed: Any, salt: Any, xp: Any = np) -> Array:
    """A new seed for each salt: element number `salt` of the stream that `seed` starts.

    `xp` is the module that computes it, here and in `uniform`: `numpy` or `jax.numpy`.
    """
    seed, salt = xp.asarray(seed, np.int64), xp.asarray(salt, np.int64)
    if xp is np and not (seed.ndim or salt.ndim):
        return _mix_one(seed.item(), salt.item())
    seed, salt = seed.view(np.uint64), salt.view(np.uint64)
    with np.errstate(over="ignore"):
        bits = seed + (salt + np.uint64(1)) * np.uint64(STEP)
        for shift, factor in ROUNDS:
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    mixed: Array = xp.asarray(bits).view(np.int64)
    return mixed


def _mix_one(seed: int, salt: int) -> Array:
    """The same in Python's integers, which are faster for the one seed that each batch needs."""
    bits = (seed + (salt + 1) * STEP) % 2**64
    for shift, factor in ROUNDS:
        bits = (bits ^ (bits >> shift)) * factor % 2**64
    return np.asarray(bits - 2**64 * (bits >> 63), np.int64)


def uniform(seed: Any, shape: tuple[int, ...], xp: Any = np) -> Array:
    """float32 numbers in [0, 1), from the top 24 bits of each element of a seed's stream.

    A column of seeds gives a row of such numbers for each.
    """
    bits = mix(seed, xp.arange(math.prod(shape)), xp).view(np.uint64) >> np.uint64(40)
    return (bits.astype(np.float32) * np.float32(2.0**-24)).reshape((*bits.shape[:-1], *shape))


def from_text(text: str) -> Array:
    """The seed that stands for a client's id, or for any other name."""
    digest = hashlib.sha256(text.encode()).digest()
    return np.asarray(int.from_bytes(digest[:8], "little", signed=True), np.int64)
