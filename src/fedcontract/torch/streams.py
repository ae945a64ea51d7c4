"""Random numbers of one's own, for code that can draw only from global generators."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from fedcontract.ir import forks, seeds

LOCK = forks.Lock()


class Stream:
    """States for the global generators of `random` and NumPy, and for some of PyTorch's.

    They start from the seed, and each `installed` block carries on where the last one ended.
    """

    def __init__(self, seed: Any, generators: Sequence[torch.Generator]) -> None:
        self._seed, self._generators = seed, generators
        self._states: list[Any] | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Within the block, the generators have this stream's states, and no other thread's."""
        with LOCK:
            outer = self._read()
            try:
                self._start() if self._states is None else self._write(self._states)
                yield
                self._states = self._read()
            finally:
                self._write(outer)

    def _start(self) -> None:
        # All are Mersenne Twisters, so one seed would give them the same numbers.
        numbers = seeds.mix(self._seed, np.arange(2 + len(self._generators)))
        for_python, for_numpy, *for_torch = numbers.view(np.uint64).tolist()
        random.seed(for_python)
        np.random.seed(divmod(for_numpy, 2**32))
        for generator, number in zip(self._generators, for_torch, strict=True):
            generator.manual_seed(number)

    def _read(self) -> list[Any]:
        of_torch = (generator.get_state() for generator in self._generators)
        return [random.getstate(), np.random.get_state(legacy=False), *of_torch]

    def _write(self, states: Sequence[Any]) -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for generator, state in zip(self._generators, states[2:], strict=True):
            generator.set_state(state)
