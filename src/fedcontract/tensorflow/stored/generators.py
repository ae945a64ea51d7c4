"""Random generators that keep their state in a variable: Keras' `SeedGenerator` and TensorFlow's.

A graph's variables start afresh on each call, so such a generator would give every client the same
numbers. Its first state is drawn by a stateful op instead, which `reseeding` ties to a seed.
"""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import keras
import tensorflow as tf
from keras.src.random.seed_generator import global_seed_generator

from fedcontract.tensorflow.stored import graphs

_MAKERS_OF_GLOBALS = global_seed_generator.__code__, tf.random.get_global_generator.__code__


def holds_state(variable: tf.Variable) -> bool:
    """Whether a variable is the state of a generator."""
    return _has_the_form(variable) and _own_name(variable.name) in _state_names()


def is_captured_state(value: tf.Tensor, handle: tf.Tensor, placeholder: tf.Tensor) -> bool:
    """`holds_state` for a variable that a graph closes over, whose Python object may be gone."""
    is_drawn_from = any(op.type == "RngReadAndSkip" for op in placeholder.consumers())
    return is_drawn_from or (_has_the_form(value) and _own_name(handle._name) in _state_names())


def drawn_state(like: Any) -> tf.Tensor:
    """A new state with the shape and dtype of another. Keras has use for only 31 bits of each."""
    most = 2**62 if like.shape[0] > 2 else 2**31 - 2
    return tf.cast(tf.random.uniform(like.shape, 0, most, tf.int64), like.dtype)


def create_variable(next_creator: Callable[..., Any], **options: Any) -> Any:
    """A creator of variables, for the generators that are made inside a computation.

    One that the function itself makes from a seed gives what that seed gives. One with no seed, or
    that belongs to a layer or a model, is meant to differ from call to call.
    """
    if options.get("trainable") or not (found := _generator_being_made()):
        return next_creator(**options)
    generator, callers = found
    if any(frame.f_code in _MAKERS_OF_GLOBALS for frame in callers):
        with tf.init_scope():  # Its library keeps this one, so it must outlive the graph.
            return next_creator(**options | {graphs.LIFTING: False})
    if _has_no_seed(generator) or any(map(_is_of_a_model, callers)):
        given = options["initial_value"]
        options["initial_value"] = lambda: drawn_state(given() if callable(given) else given)
    return next_creator(**options)


def _generator_being_made() -> tuple[Any, list[FrameType]] | None:
    """Look up the stack for a generator's constructor, since a creator is not told its caller."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    constructors = keras.random.SeedGenerator.__init__, tf.random.Generator.__init__
    for position, frame in enumerate(frames):
        if any(frame.f_code is constructor.__code__ for constructor in constructors):
            return frame.f_locals["self"], frames[position + 1 :]
    return None


def _has_no_seed(generator: Any) -> bool:
    is_keras = isinstance(generator, keras.random.SeedGenerator)
    return is_keras and generator.get_config()["seed"] is None


def _is_of_a_model(frame: FrameType) -> bool:
    if frame.f_code.co_name not in ("__init__", "build"):
        return False
    owner = type(frame.f_locals.get("self"))
    return issubclass(owner, keras.Layer | tf.Module) or hasattr(owner, "forward_pass")


def _has_the_form(value: Any) -> bool:
    return value.dtype.is_integer and value.shape in ([2], [3])


def _own_name(name: str) -> str:
    """A variable's name without its scopes, or the number that a graph adds to make it unique."""
    return name.partition(":")[0].rpartition("/")[2].rstrip("_0123456789")


@functools.cache
def _state_names() -> frozenset[str]:
    """The names of generators' state, read from new generators since no library promises them."""
    with tf.Graph().as_default():
        made = keras.random.SeedGenerator(0, name="probe"), tf.random.Generator.from_seed(0)
    return frozenset(_own_name(generator.state.name) for generator in made)
