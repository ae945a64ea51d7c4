"""Kernels that give the same bits in every run. A GPU's usual ones add in whatever order comes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch

# The settings belong to the process, so only one thread at a time may change them.
_LOCK = threading.RLock()


class Kernels:
    """The choice of kernels for one leaf.

    It begins strictly, since only then does attention take its repeatable kernels.
    """

    def __init__(self) -> None:
        self._is_strict = True

    @contextlib.contextmanager
    def chosen(self) -> Iterator[None]:
        """Within the block, PyTorch picks repeatable kernels. A user's own setting stands."""
        native = torch._C  # The public setter would also import the compiler, which takes seconds.
        with _LOCK, torch.autograd.set_multithreading_enabled(False):
            was_on = native._get_deterministic_algorithms()
            did_warn = native._get_deterministic_algorithms_warn_only()
            did_fill = native._get_deterministic_fill_uninitialized_memory()
            if not was_on:
                native._set_deterministic_algorithms(True, warn_only=not self._is_strict)
                native._set_deterministic_fill_uninitialized_memory(False)
            try:
                yield
            finally:
                native._set_deterministic_algorithms(was_on, warn_only=did_warn)
                native._set_deterministic_fill_uninitialized_memory(did_fill)

    def make_do(self, error: BaseException | None) -> bool:
        """Whether to run again, because an op has no such kernel. PyTorch then warns of that op."""
        is_missing = isinstance(error, RuntimeError) and "use_deterministic_algorithms" in str(
            error
        )
        if may_retry := is_missing and self._is_strict:
            self._is_strict = False
        return may_retry
