"""Gaussian noise on the integers, which has no low bits that could give a sum away.

Floating-point noise leaves gaps that depend on the value it is added to (Mironov, 2012). Integer
noise on an integer sum does not (Canonne, Kamath and Steinke, 2020). The sampler is that of BLISS
(Ducas, Durmus, Lepoint and Lyubashevsky, 2013): draw a block of integers from a table, draw an
offset in the block uniformly, and accept the pair with the chance that makes the result Gaussian.
"""

from __future__ import annotations

import decimal
import functools
import itertools

import numpy as np

from fedcontract.ir.noise import secret_words
from fedcontract.types.parts import Array

# So wide that the noise is a rounded normal number, to within 2**-64 in total variation.
DEVIATION = 2**32
_WIDTH = DEVIATION // 4
_BLOCKS = 40  # They reach ten deviations, beyond which the chance is below 2**-64.
_TRIES = 1 << 13  # Made at a time, so that the temporaries stay in the cache.


def sample(key: bytes, count: int) -> Array:
    """`count` whole numbers as float64, with mean 0 and deviation `DEVIATION`, from a key."""
    values, filled = np.empty(count), 0
    for attempt in itertools.count():
        if filled == count:
            break
        left = count - filled
        accepted = _accepted(key, attempt, min(_TRIES, left + left // 8 + 8))[:left]
        values[filled : filled + len(accepted)] = accepted
        filled += len(accepted)
    return values


def _accepted(key: bytes, attempt: int, tries: int) -> Array:
    """The numbers that remain of so many tries, which is nine in ten."""
    words = secret_words(key, ("noise", attempt), 2 * tries + (tries + 1) // 2)
    choices, coins = words[:tries], words[tries : 2 * tries]
    bits = words[2 * tries :].view("<u4")[:tries]
    start = _blocks(choices) * float(_WIDTH)
    offset, is_negative = bits % _WIDTH, bits >= 2**31
    magnitude = start + offset
    chance = np.exp(offset * (start + magnitude) * (-0.5 / DEVIATION**2))
    keep = (coins >> 11) * 2.0**-53 < chance
    keep &= ~(is_negative & (magnitude == 0))  # Zero has only one sign.
    accepted: Array = np.where(is_negative, -magnitude, magnitude)[keep]
    return accepted


def _blocks(words: Array) -> Array:
    """The block that each word chooses. Its first 16 bits nearly always decide, with no search."""
    blocks: Array = _by_prefix()[(words >> 48).view(np.int64)]
    undecided = np.flatnonzero(blocks < 0)
    blocks[undecided] = np.searchsorted(_table(), words[undecided], side="right")
    return blocks


@functools.cache
def _by_prefix() -> Array:
    """The block of all words that begin with the same 16 bits, or -1 if they choose several."""
    least = np.arange(2**16, dtype=np.uint64) << 48
    first, last = np.searchsorted(_table(), [least, least + (2**48 - 1)], side="right")
    return np.where(first == last, first, -1).astype(np.int8)


@functools.cache
def _table() -> Array:
    """For each block, how many of the 2**64 words choose it or an earlier one."""
    with decimal.localcontext(decimal.Context(prec=40)):
        starts = [decimal.Decimal(block * _WIDTH) / DEVIATION for block in range(_BLOCKS)]
        *partial, whole = itertools.accumulate((-start * start / 2).exp() for start in starts)
        return np.array([int(each / whole * 2**64) for each in partial], np.uint64)
