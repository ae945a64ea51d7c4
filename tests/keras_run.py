"""A Keras run with random first weights. As a script: `keras_run.py FOLDER ROUNDS`.

The checkpoints in `simulation/saved/keras*` come from it, so its defaults must stay as they are.
"""

import sys

import keras
import numpy as np

import fedcontract as fc
from fedcontract.learning import algorithms, optimizers

X = np.float32(np.arange(96).reshape(48, 2) % 7 - 3) / 4
Y = np.int32(X[:, 0] > X[:, 1])


def clients(y=Y):
    own = {str(at): (X[at::4], y[at::4]) for at in range(4)}
    return fc.simulation.datasets.TestClientData(own)


def model(dropout=0.1, loss="sparse_categorical_crossentropy"):
    layers = [keras.layers.Dropout(dropout), keras.layers.Dense(2, "softmax")]
    return fc.learning.from_keras_model(keras.Sequential([keras.Input((2,)), *layers]), loss)


def build(client_rate=0.5, server_rate=1.0, model_fn=model, **options):
    client, server = keras.optimizers.SGD(client_rate), optimizers.build_sgdm(server_rate)
    return algorithms.build_weighted_fed_avg(model_fn, client, server, **options)


def run(folder, rounds, process, data=None, **options):
    options = {"batch_size": 4, "progress": False, **options}
    return fc.simulation.train(
        process, data or clients(), rounds=rounds, checkpoint_dir=folder, **options
    )


if __name__ == "__main__":
    print(len(run(sys.argv[1], int(sys.argv[2]), build())))
