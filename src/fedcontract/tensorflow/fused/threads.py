"""Keeping each op of a chunk on its worker's thread, when other chunks need the other cores."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import pathlib
from typing import Any

import tensorflow as tf

from fedcontract.fusion.loop import Chunk
from fedcontract.tensorflow.leaf import BUILDING

# Fewer chunks than this are too uneven to keep even two cores busy.
_ENOUGH_CHUNKS = 4
_SHARING_FLAG = "_ZN10tensorflow11LocalDevice22use_global_threadpool_E"


def are_crowded(chunk: Chunk) -> bool:
    """Whether a cohort has so many chunks that none could have two of TensorFlow's threads.

    This changes the last bits of a result, so the number of workers has no part in it.
    """
    threads = tf.config.threading.get_intra_op_parallelism_threads() or _cores()
    is_enough = chunk.peers >= _ENOUGH_CHUNKS and 2 * chunk.peers > threads
    return is_enough and not tf.config.get_visible_devices("GPU")


def session_without_pools(graph: tf.Graph, config: Any) -> Any:
    """A session that runs each op, and all parts of it, on the thread that calls it."""
    config.inter_op_parallelism_threads = -1
    if (shares_pool := _sharing_flag()) is None:
        return tf.compat.v1.Session(graph=graph, config=config)
    config.intra_op_parallelism_threads = 1
    with BUILDING:
        usual, shares_pool.value = shares_pool.value, False
        try:
            return tf.compat.v1.Session(graph=graph, config=config)
        finally:
            shares_pool.value = usual


@functools.cache
def _sharing_flag() -> ctypes.c_bool | None:
    """Whether a new device takes the process's pool and ignores its session's number of threads.

    TensorFlow offers this only as an environment variable, which it reads once for the process.
    """
    for library in pathlib.Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.*2*"):
        with contextlib.suppress(OSError, ValueError):
            return ctypes.c_bool.in_dll(ctypes.CDLL(str(library)), _SHARING_FLAG)
    return None


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
