"""The everyday models in Keras, each with the first weights of its twin in PyTorch."""

import io
import pathlib
import subprocess
import sys

import numpy as np
from workloads import LETTERS, Everyday


def first_weights(workload: Everyday) -> list[np.ndarray]:
    """They come from another process, so that PyTorch adds nothing to the memory of this one."""
    script = pathlib.Path(__file__).with_name("torch_models.py")
    archive = subprocess.check_output([sys.executable, script, workload.name])
    return list(np.load(io.BytesIO(archive)).values())


def build(workload: Everyday, keras, weights: list[np.ndarray]):
    keras.utils.set_random_seed(0)
    layers, width = keras.layers, workload.width

    class Positions(layers.Layer):
        def build(self, shape):
            self.table = self.add_weight(shape=shape[1:])

        def call(self, x):
            return x + self.table

    def normed(x, stride=1):
        return layers.GroupNormalization(2)(layers.Conv2D(width, 3, stride, "same")(x))

    def encoder(x):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, width // 4)(x, x))
        hidden = layers.Dense(2 * width, "relu")(x)
        return layers.LayerNormalization()(x + layers.Dense(width)(hidden))

    length = workload.length
    inputs = keras.Input((length,), dtype="int64") if length else keras.Input((28, 28, 1))
    match workload.name:
        case "dropout":
            x = layers.Dropout(0.2)(layers.Dense(width, "relu")(layers.Flatten()(inputs)))
            x = layers.Dense(width, "relu")(x)
        case "resnet":
            x = layers.ReLU()(normed(inputs, 2))
            for _ in range(2):
                x = layers.ReLU()(x + normed(layers.ReLU()(normed(x))))
            x = layers.GlobalAveragePooling2D()(x)
        case "lstm":
            x = layers.LSTM(width)(layers.Embedding(LETTERS, 8)(inputs))
        case "transformer":
            x = encoder(encoder(Positions()(layers.Embedding(LETTERS, width)(inputs))))[:, -1]
    model = keras.Model(inputs, layers.Dense(workload.classes)(x))
    # Keras gives the heads of attention an axis of their own.
    pairs = zip(weights, model.weights, strict=True)
    model.set_weights([weight.reshape(variable.shape) for weight, variable in pairs])
    return model
