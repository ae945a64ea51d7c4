"""How PyTorch's threads are divided among the chunks of a stage."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable

import torch

from fedcontract.ir import forks

_SETTING = forks.Lock()


def divide(chunks: int) -> Callable[[], None]:
    """A function that gives the thread which calls it one chunk's share of this thread's setting.

    The share changes the last bits of a result, so the number of workers has no part in it.
    """
    with _SETTING:
        usual = torch.get_num_threads()
    return functools.partial(_limit, max(1, usual // chunks), usual)


def _limit(share: int, usual: int) -> None:
    with _SETTING:
        if torch.get_num_threads() == share:
            return
        # This sets the number for this thread, but also for all that have yet to use PyTorch.
        torch.set_num_threads(share)
        restoring = threading.Thread(target=torch.set_num_threads, args=[usual])
        restoring.start()
        restoring.join()
