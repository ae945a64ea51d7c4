"""The total that stands for a metric's variable from batch to batch.

A bfloat16 variable stops counting at 256. So it counts each batch from zero, and its total is a
float32. Any other variable is its own total.
"""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf


def dtype_of(variable: keras.Variable) -> str:
    """The dtype of a variable's total."""
    return "float32" if variable.dtype == "bfloat16" else str(variable.dtype)


def value_before(variable: keras.Variable, total: Any) -> Any:
    """The variable's value at the start of a batch."""
    is_own = dtype_of(variable) == variable.dtype
    return total if is_own else tf.zeros(variable.shape, variable.dtype)


def total_after(variable: keras.Variable, total: Any, scope: keras.StatelessScope) -> Any:
    """The total with one more batch, which the metric has just seen in the scope."""
    value = tf.ensure_shape(scope.get_current_value(variable), variable.shape)
    is_own = dtype_of(variable) == variable.dtype
    return value if is_own else total + tf.cast(value, dtype_of(variable))
