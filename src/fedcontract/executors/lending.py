"""Lending an executor's workers to a caller that has Python calls of its own to make."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any

from fedcontract.executors import code_cache
from fedcontract.python import generators

# Calls a function in a worker, given its arguments and its seed, and waits for the result. It ends
# the worker as soon as the last argument returns true.
Runner = Callable[[Sequence[Any], int, Callable[[], bool]], Any]


class LendsWorkers(abc.ABC):
    """An executor that lends a worker to each thread that has a function to call."""

    @property
    @abc.abstractmethod
    def is_on_this_machine(self) -> bool:
        """Whether every worker can read this machine's files."""

    @abc.abstractmethod
    def worker_count(self) -> int:
        """How many calls can run at once now."""

    @abc.abstractmethod
    def runner(self, function: Callable[..., Any]) -> Runner:
        """A runner of the function, with the values that its variables have now.

        A call whose worker dies raises `WorkerDied`, and one that is cancelled `CancelledError`.
        """


def call_copy(code: code_cache.CachedCode, arguments: Sequence[Any], seed: int) -> Any:
    """In a worker: call a new copy of a function, which is seeded as a Python leaf is."""
    function = code.load()
    with code_cache.isolated(function), generators.seeded(seed):
        return function(*arguments)
