"""The device that TensorFlow leaves run on."""

from __future__ import annotations

import tensorflow as tf


def device_name() -> str:
    """For people. TensorFlow puts each op that has a kernel for it on the first visible GPU."""
    gpus = tf.config.get_visible_devices("GPU")
    if not gpus:
        return "CPU"
    model = tf.config.experimental.get_device_details(gpus[0]).get("device_name")
    return f"GPU:0 ({model})" if model else "GPU:0"
