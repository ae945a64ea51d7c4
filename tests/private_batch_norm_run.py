"""A private run of a model with BatchNorm. As a script: `private_batch_norm_run.py FOLDER ROUNDS`.

The checkpoint in `learning/saved` comes from it, so its process and data must stay as they are.
"""

import sys

import keras
import numpy as np

import fedcontract as fc


def model_fn():
    normalized = keras.layers.BatchNormalization(momentum=0.5)
    model = keras.Sequential([keras.Input((2,)), normalized, keras.layers.Dense(2, "softmax")])
    model.compile(loss="sparse_categorical_crossentropy")
    return model


def examples(count, seed):
    """Raw inputs: one is far from zero, and the other is widely spread."""
    x = np.random.default_rng(seed).normal(size=(count, 2))
    return np.float32(x * [1, 100] + [100, 0]), np.int32(x[:, 0] > x[:, 1])


def run(folder, rounds, aggregator=None):
    keras.utils.set_random_seed(0)
    process = fc.learning.algorithms.build_unweighted_fed_avg(
        model_fn,
        fc.learning.optimizers.build_sgdm(0.3),
        model_aggregator=aggregator or fc.learning.dp_aggregator(1.0, 40),
    )
    data = fc.simulation.datasets.partition(examples(1280, 0), 40)
    return fc.simulation.train(
        process,
        data,
        rounds=rounds,
        batch_size=16,
        noise_key=1,
        checkpoint_dir=folder,
        progress=False,
    )


if __name__ == "__main__":
    print(run(sys.argv[1], int(sys.argv[2])).series("epsilon"))
