"""The time of a step of DP-SGD on a Keras or a JAX model, beside an ordinary step of SGD.

Each entrant runs rounds with one client, and a round's own cost is shared among its steps. The
entrants take turns in one process, and the figure is the processor time of all its threads.
"""

import argparse
import contextlib
import statistics
import time
from unittest import mock

import numpy as np

import fedcontract as fc
from fedcontract.data.batching import rows_of

EXAMPLES = 15_000
SGD = fc.learning.optimizers.build_sgdm(0.1)


def keras_model(name):
    import keras
    from keras import layers

    def model_fn():
        body = [layers.Flatten(), layers.Dense(128, "relu")]
        if name == "cnn":
            body = [
                *(layers.Conv2D(16, 8, 2, "same", activation="tanh"), layers.MaxPool2D(2, 1)),
                *(layers.Conv2D(32, 4, 2, activation="tanh"), layers.MaxPool2D(2, 1)),
                *(layers.Flatten(), layers.Dense(32, "tanh")),
            ]
        model = keras.Sequential([keras.Input([28, 28, 1]), *body, layers.Dense(10, "softmax")])
        model.compile(loss="sparse_categorical_crossentropy")
        return model

    return model_fn


def jax_model(name):
    import flax.linen as nn
    import jax

    def flatten(x):
        return x.reshape(x.shape[0], -1)

    def pool(x):
        return nn.max_pool(nn.tanh(x), (2, 2))

    body = [flatten, nn.Dense(128), nn.relu]
    if name == "cnn":
        convolutions = nn.Conv(16, (8, 8), 2), pool, nn.Conv(32, (4, 4), 2, "VALID"), pool
        body = [*convolutions, flatten, nn.Dense(32), nn.tanh]
    network = nn.Sequential([*body, nn.Dense(10), nn.log_softmax])

    def loss_fn(params, batch):
        return -jax.numpy.take_along_axis(network.apply(params, batch[0]), batch[1][:, None], 1)

    spec = fc.TensorType(np.float32, [None, 28, 28, 1]), fc.TensorType(np.int32, [None])
    params = network.init(jax.random.key(0), np.zeros((1, 28, 28, 1), np.float32))
    return fc.learning.models.JaxModel(loss_fn, params, spec)


def entrants_for(model, options):
    """For each entrant, a function that runs a round. None changes its state."""
    random = np.random.default_rng(0)
    x = random.random((EXAMPLES, 28, 28, 1), np.float32)
    y = random.integers(10, size=EXAMPLES, dtype=np.int32)
    examples, used = rows_of((x, y)), options.batch * options.steps
    batches = fc.simulation.batches((x[:used], y[:used]), options.batch)
    ordinary = fc.learning.algorithms.build_weighted_fed_avg(model, SGD)
    private = fc.learning.algorithms.build_dp_sgd_fed_avg(
        model,
        SGD,
        clip=1.0,
        noise_multiplier=1.0,
        sampling_rate=options.batch / EXAMPLES,
        steps_per_round=options.steps,
        expected_batch_size=options.batch,
    )
    loaded = fc.framework.deserialize_computation(fc.framework.serialize_computation(private.next))
    start, state = ordinary.initialize(), private.initialize()

    def record_by_record():
        with contextlib.ExitStack() as stack:
            for kind in fc.framework.Leaf.__subclasses__():
                stack.enter_context(mock.patch.object(kind, "for_records", return_value=None))
            private.next(state, [examples])

    return {
        "ordinary": lambda: ordinary.next(start, [batches]),
        "DP-SGD": lambda: private.next(state, [examples]),
        "DP-SGD, loaded": lambda: loaded(state, [examples]),
        "DP-SGD, record by record": record_by_record,
    }


def main():
    models = {"keras": keras_model, "jax": jax_model}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=models)
    parser.add_argument("model", choices=["mlp", "cnn"])
    parser.add_argument("--batch", type=int, default=256, help="expected examples (%(default)s)")
    parser.add_argument("--steps", type=int, default=4, help="steps of each turn (%(default)s)")
    parser.add_argument("--turns", type=int, default=3, help="timed turns of each (%(default)s)")
    options = parser.parse_args()

    entrants = entrants_for(models[options.framework](options.model), options)
    seconds = {name: [] for name in entrants}
    for _ in range(1 + options.turns):
        for name, run_round in entrants.items():
            start = time.process_time()
            run_round()
            seconds[name].append((time.process_time() - start) / options.steps)
    for name, (_, *times) in seconds.items():  # The first turn holds tracing and compilation.
        low, middle, high = (1000 * pick(times) for pick in (min, statistics.median, max))
        print(f"{name}: {middle:.1f} ms a step ({low:.1f} to {high:.1f})")


if __name__ == "__main__":
    main()
