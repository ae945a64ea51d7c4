"""Where a fused stage finds its clients' arrays: end to end in one table of 32-bit words.

A table's size never changes, so neither does the program that reads it, whatever the cohort.
"""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from fedcontract.jax import devices
from fedcontract.types.parts import Array, aligned_empty

WORD = np.dtype(np.uint32)
_PAGE = 2**18

_log = logging.getLogger("fedcontract")
_own = threading.local()

# It is given the table, and where each array starts in it.
Reader = Callable[[Any, Array], Any]


class Scratch:
    """Host memory that one thread fills again for each call. Only what is used is ever touched."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self.size = capacity
        self._words = aligned_empty([capacity], WORD)

    def read(self, arrays: Sequence[Array], reader: Reader) -> Any:
        """Put the arrays in the table, which they must fit, and return the reader's result."""
        starts = np.cumsum([0, *map(len, arrays)])
        if arrays:
            np.concatenate(arrays, out=self._words[: starts[-1]])
        return jax.block_until_ready(reader(self._words, starts[:-1]))


class Resident:
    """Device memory that keeps arrays from call to call, and starts afresh when it is full.

    An array is known by its content, so one that was changed in place is sent again.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, capacity + _PAGE
        self._lock = threading.Lock()
        self._words: Any = None
        self._starts: dict[bytes, int] = {}
        self._end = 0

    def read(self, arrays: Sequence[Array], reader: Reader) -> Any:
        """Put the arrays in the table, which they must fit, and return the reader's result."""
        keys = [xxhash.xxh3_128_digest(array.data) for array in arrays]
        wanted = dict(zip(keys, arrays, strict=True))
        with self._lock:
            missing = {key: array for key, array in wanted.items() if key not in self._starts}
            if self._words is None or self._end + sum(map(len, missing.values())) > self.capacity:
                self._starts, self._end, missing = {}, 0, wanted
            if missing or self._words is None:
                self._send(missing)
            return reader(self._words, np.array([self._starts[key] for key in keys], np.int64))

    def _send(self, arrays: dict[bytes, Array]) -> None:
        starts = np.cumsum([self._end, *map(len, arrays.values())]).tolist()
        count = starts[-1] - self._end
        # Whole pages are written, so that one program does for any amount.
        pages = np.concatenate([*arrays.values(), np.zeros(-count % _PAGE, WORD)])
        words, self._words = self._words, None  # After an interrupt, nothing is taken as sent.
        if words is None:
            words = jnp.zeros(self.size, WORD)
        for number, page in enumerate(pages.reshape(-1, _PAGE)):
            words = _write(words, page, np.int32(self._end + number * _PAGE))
        self._starts.update(zip(arrays, starts, strict=False))
        self._words, self._end = words, starts[-1]
        _log.debug("fuse: sent %d bytes of data to the device", count * WORD.itemsize)


def table_for(*, vectorize: bool) -> Scratch | Resident:
    """The process's table on the device, or this thread's if a CPU runs one lane at a time."""
    # A quarter of the memory, as far as an int32 can address it.
    capacity = min(devices.memory() // 4 // WORD.itemsize, 2**31 - 2 * _PAGE)
    if vectorize or devices.is_accelerator():
        return _resident(capacity)
    if getattr(_own, "capacity", None) != capacity:
        _own.capacity, _own.table = capacity, Scratch(capacity)
    table: Scratch = _own.table
    return table


_resident = functools.lru_cache(maxsize=1)(Resident)


@functools.partial(jax.jit, donate_argnums=0)
def _write(words: Any, page: Any, start: Any) -> Any:
    return jax.lax.dynamic_update_slice(words, page, (start,))
