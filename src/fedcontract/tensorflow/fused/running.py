"""Running a chunk's function so that it is prepared once, and freed with its program."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import attributes

from fedcontract.ir import forks
from fedcontract.tensorflow import grappler
from fedcontract.tensorflow.fused.threads import (
    flushing_denormals,
    ops_on_one_thread,
    session_without_pools,
)
from fedcontract.tensorflow.specs import BUILDING, viewed
from fedcontract.types.parts import Array

_Run = Callable[[int, Sequence[Any]], Sequence[Array]]


def runner(function: Any) -> Callable[[int, Any, bool], Sequence[Array]]:
    """A concrete function of a number of clients and of tensors, as one that returns arrays.

    Every function that uses XLA, as a whole or in a part, must be run through this. A call's last
    argument asks that it keep to one thread.
    """
    # A session cannot be fed a dataset.
    takes_datasets = any(x.dtype in (tf.variant, tf.resource) for x in function.inputs)
    uses_xla = _uses_xla(function) and not takes_datasets
    # With a pool of one thread, all workers would queue for it in the parts that XLA runs.
    can_be_alone = bool(function.outputs) and not (uses_xla or takes_datasets)
    is_program = _is_compiled(function.inference_fn)
    lock, captured = threading.Lock(), function.captured_inputs

    @functools.cache
    def prepared(alone: bool) -> _Run:
        return _in_session(function, one_thread=alone) if alone or uses_xla else _eager(function)

    def run_nested(count: int, arguments: Any, one_thread: bool) -> Sequence[Array]:
        with lock:
            run = prepared(one_thread and can_be_alone)
        with ops_on_one_thread() if one_thread and is_program else contextlib.nullcontext():
            return run(count, [*tf.nest.flatten(arguments), *captured])

    return run_nested


def _uses_xla(function: Any) -> bool:
    parts = [function.inference_fn, *function.graph._functions.values()]
    return any(map(_is_compiled, parts))


def _is_compiled(function: Any) -> bool:
    flag = function.cached_definition.attr.get(attributes.XLA_COMPILE)
    return bool(flag and flag.b)


def _in_session(function: Any, *, one_thread: bool) -> _Run:
    """XLA keeps its programs for as long as their device lives, and a session has its own."""
    with BUILDING, tf.Graph().as_default() as graph:
        inputs = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in function.inputs]
        outputs = function.inference_fn.call_flat(*inputs)
    config = _config()
    if _is_compiled(function.inference_fn):
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.inter_op_parallelism_threads = -1  # The one op runs on the caller's thread.
    else:  # As for an eager call. Grappler takes longer over a graph that it has to inline itself.
        config.graph_options.optimizer_options.do_function_inlining = True
    ends = config_pb2.CallableOptions(
        feed=[x.name for x in inputs], fetch=[x.name for x in outputs]
    )
    start = session_without_pools if one_thread else tf.compat.v1.Session
    session = start(graph=graph, config=config)
    call = session._make_callable_from_options(ends)
    weakref.finalize(call, session.close)  # One that is still open at exit prints an error.
    forks.renew_in_child(session, _abandon)

    def run(count: int, tensors: Sequence[Any]) -> list[Array]:
        with flushing_denormals():  # The ops may run on this thread.
            fetched = call(np.int64(count), *tensors)
        return list(map(_as_array, fetched))

    return run


def _abandon(session: Any) -> None:
    """Leave a session open in a forked child, which would hang on ending the parent's threads."""
    session._session = None


def _as_array(fetched: Any) -> Array:
    return np.asarray(fetched, object if isinstance(fetched, bytes) else None)


def _eager(function: Any) -> _Run:
    options, lock = context.FunctionCallOptions(config_proto=_config()), threading.Lock()
    is_prepared = False

    def call(count: int, tensors: Sequence[Any]) -> Sequence[tf.Tensor]:
        with grappler.calling_with(options):
            return list(function.inference_fn.call_flat(tf.constant(count, tf.int64), *tensors))

    def run(count: int, tensors: Sequence[Any]) -> list[Array]:
        nonlocal is_prepared
        # Threads that make the first call together would each optimize the graph.
        with lock:
            if not is_prepared:
                call(0, tensors)
                is_prepared = True
        return list(map(viewed, call(count, tensors)))

    return run


def _config() -> Any:
    """The settings of a leaf, less the passes that do not pay on a CPU."""
    config = grappler.config()
    if not tf.config.get_visible_devices("GPU"):
        # These are over half of the time that preparing takes, and remove one op in a hundred.
        passes = config.graph_options.rewrite_options
        passes.meta_optimizer_iterations = passes.ONE
        passes.memory_optimization = passes.NO_MEM_OPT
        passes.layout_optimizer = passes.OFF
        passes.disable_tfg_optimizer = True
    return config
