"""Keeping each op of a chunk on its worker's thread, when other chunks need the other cores."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from fedcontract.fusion.cores import usable_cores
from fedcontract.fusion.loop import Chunk
from fedcontract.tensorflow.specs import BUILDING

# Fewer chunks than this are too uneven to keep even two cores busy.
_ENOUGH_CHUNKS = 4
# Whether a new session takes the process's pool, and so ignores its own number of threads. Python
# has only an environment variable for that, which is read once for the process.
_SHARES_POOL = "_ZN10tensorflow11LocalDevice22use_global_threadpool_E"
# The start and the end of a `ScopedFlushDenormal`.
_FLUSH = "_ZN3tsl4port19ScopedFlushDenormalC1Ev"
_RESTORE = "_ZN3tsl4port31ScopedRestoreFlushDenormalStateD1Ev"
# Among how many of the pool's threads an op that this thread starts may divide its work.
_GET_MOST = "_ZN10tensorflow26GetPerThreadMaxParallelismEv"
_SET_MOST = "_ZN10tensorflow26SetPerThreadMaxParallelismEi"
_NEEDED = _SHARES_POOL, _FLUSH, _RESTORE, _GET_MOST, _SET_MOST


def are_crowded(chunk: Chunk) -> bool:
    """Whether a cohort has so many chunks that none could have two of TensorFlow's threads.

    This changes the last bits of a result, so the number of workers has no part in it.
    """
    threads = _users_threads() or usable_cores()
    is_enough = chunk.peers >= _ENOUGH_CHUNKS and 2 * chunk.peers > threads
    return is_enough and _library() is not None and not tf.config.get_visible_devices("GPU")


def session_without_pools(graph: tf.Graph, config: Any) -> Any:
    """A session that runs each op, and all parts of it, on the thread that calls it."""
    config.inter_op_parallelism_threads, config.intra_op_parallelism_threads = -1, 1
    shares_pool = ctypes.c_bool.in_dll(_library(), _SHARES_POOL)
    with BUILDING:
        usual, shares_pool.value = shares_pool.value, False
        try:
            return tf.compat.v1.Session(graph=graph, config=config)
        finally:
            shares_pool.value = usual


@contextlib.contextmanager
def ops_on_one_thread() -> Iterator[None]:
    """Have the ops that this thread starts leave their products whole, in a session with pools.

    This suits an XLA program, which is one op. It hands parts of itself to its session's pool even
    if that has one thread, and a session for each worker would compile it again.
    """
    usual = getattr(_library(), _GET_MOST)()
    try:
        getattr(_library(), _SET_MOST)(1)
        yield
    finally:
        getattr(_library(), _SET_MOST)(usual)


@contextlib.contextmanager
def flushing_denormals() -> Iterator[None]:
    """Have this thread take denormal numbers for zero, as TensorFlow's own do. They are slow."""
    if _library() is None:
        yield
        return
    saved = ctypes.create_string_buffer(64)
    try:  # Ctrl-C must not come between the two. Zeros stand for a thread that does not flush.
        getattr(_library(), _FLUSH)(saved)
        yield
    finally:
        getattr(_library(), _RESTORE)(saved)


@functools.cache
def _library() -> Any:
    """TensorFlow's C++ library, or None if this build does not export what is needed of it."""
    # A wheel may have copies of it under several names, and loading a second aborts the process.
    if (only_if_loaded := getattr(os, "RTLD_NOLOAD", None)) is None:
        return None
    for path in pathlib.Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.*"):
        with contextlib.suppress(OSError):
            library = ctypes.CDLL(str(path), only_if_loaded)
            if all(hasattr(library, name) for name in _NEEDED):
                return library
    return None


@functools.cache
def _users_threads() -> int:
    """The user's setting, or zero. It is slow to read, and cannot change once an op has run."""
    return int(tf.config.threading.get_intra_op_parallelism_threads())
