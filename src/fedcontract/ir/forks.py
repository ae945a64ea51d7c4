"""What a process must renew, or refuse, if it was forked from one that had been at work.

A child has its parent's memory but none of its threads, so it would wait for ever for a pool, a
lock or a runtime that it inherited.
"""

from __future__ import annotations

import importlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from fedcontract.types.source import explain

Owner = TypeVar("Owner")

_WAY_OUT = 'Start the processes with multiprocessing.get_context("spawn").'

_renewals = weakref.WeakKeyDictionary[Any, Callable[[Any], None]]()
_inherited: set[str] = set()


def renew_in_child(owner: Owner, renew: Callable[[Owner], None]) -> None:
    """Call `renew(owner)` in each process that is forked from this one while `owner` lives."""
    _renewals[owner] = renew


class Lock:
    """A lock that is free in a forked process, whichever of the parent's threads held it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        renew_in_child(self, Lock.__init__)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def has_inherited() -> bool:
    """Whether `check_runtime` refuses any runtime."""
    return bool(_inherited)


def check_runtime(package: str) -> None:
    """Raise if this process was forked from one in which a package's runtime had started."""
    if package in _inherited:
        name = _RUNTIMES[package][0]
        problem = f"This process was forked after {name} had started, and {name} would hang in it."
        raise RuntimeError(explain(problem, _WAY_OUT))


def check_process(pid: int, what: str) -> None:
    """Raise unless this is the process `pid`, which made the object that `what` describes."""
    if pid != os.getpid():
        problem = f"This process was forked from the one that made {what}, and cannot use it."
        raise RuntimeError(explain(problem, _WAY_OUT))


def _tensorflow_has_started() -> bool:
    context = importlib.import_module("tensorflow.python.eager.context").context_safe()
    return context is not None and bool(context._initialized)


def _jax_has_started() -> bool:
    # The function that tells this takes a lock.
    return bool(importlib.import_module("jax._src.xla_bridge")._backends)


def _ray_has_started() -> bool:
    return bool(sys.modules["ray"].is_initialized())


_RUNTIMES = {
    "tensorflow": ("TensorFlow", _tensorflow_has_started),
    "jax": ("JAX", _jax_has_started),
    "ray": ("Ray", _ray_has_started),
}


def _in_child() -> None:
    imported = [package for package in _RUNTIMES if sys.modules.get(package)]
    # Python only prints an error of this function, so a runtime that it cannot ask stays refused.
    _inherited.update(imported)
    for owner, renew in list(_renewals.items()):
        renew(owner)
    for package in imported:
        if not _RUNTIMES[package][1]():
            _inherited.discard(package)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_in_child)
