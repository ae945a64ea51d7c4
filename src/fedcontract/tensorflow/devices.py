"""The device that TensorFlow leaves run on, and how they share it."""

from __future__ import annotations

import functools

import tensorflow as tf
from tensorflow.python.eager import context


def device_name() -> str:
    """The first visible GPU, where TensorFlow puts each op that it can, or else the CPU."""
    gpus = tf.config.get_visible_devices("GPU")
    if not gpus:
        return "CPU"
    model = tf.config.experimental.get_device_details(gpus[0]).get("device_name")
    return f"GPU:0 ({model})" if model else "GPU:0"


@functools.cache
def share_cores() -> None:
    """Have idle threads sleep, where they would spin on cores that other workers need.

    Unlike fewer threads, this changes no result. It has no effect once TensorFlow has run an op.
    """
    settings = tf.compat.v1.ConfigProto(experimental={"disable_thread_spinning": True})
    if context.context()._config is None:  # Assigning alone would hide a change of that name.
        context.context()._config = settings
