"""The time of a round in which one client fails, against that of a round in which none does.

Clean and failing rounds take turns in one run of `simulation.train`, because a machine's speed
drifts. Each figure is the median over its rounds.
"""

import argparse
import itertools
import logging
import statistics
import time

import numpy as np

import fedcontract as fc

FEATURES, HIDDEN, CLASSES, BATCH_SIZE, RATE = 32, 32, 10, 10, 0.05
BATCH = fc.TensorType(np.float32, [None, FEATURES]), fc.TensorType(np.int32, [None])
WARM_UP = 2  # The first rounds build the graphs.


def keras_process():
    import keras

    def model_fn():
        layers = [keras.layers.Dense(HIDDEN, "relu"), keras.layers.Dense(CLASSES)]
        return fc.learning.models.from_keras_model(
            keras.Sequential([keras.Input([FEATURES]), *layers]),
            input_spec=BATCH,
            loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        )

    return fed_avg(model_fn)


def jax_process():
    import jax

    def loss_fn(weights, batch):
        (x, y), (first, second) = batch, weights
        scores = jax.nn.log_softmax(jax.nn.relu(x @ first) @ second)
        return -jax.numpy.take_along_axis(scores, y[:, None], 1).mean(), {}

    random = np.random.default_rng(0)
    shapes = [FEATURES, HIDDEN], [HIDDEN, CLASSES]
    weights = [random.normal(0, 0.1, shape).astype(np.float32) for shape in shapes]
    return fed_avg(fc.learning.models.JaxModel(loss_fn, weights, BATCH))


def python_process():
    kernel, data = fc.TensorType(np.float32, [FEATURES, CLASSES]), fc.SequenceType(BATCH)

    @fc.python_computation(kernel, data, result=kernel)
    def train_locally(weights, batches):
        for x, y in batches:
            errors = x @ weights - np.eye(CLASSES, dtype=np.float32)[y]
            weights = weights - np.float32(RATE / len(y)) * (x.T @ errors)
        return weights

    @fc.federated_computation
    def initialize():
        return fc.federated_value(np.zeros(kernel.shape, np.float32), fc.SERVER)

    @fc.federated_computation(initialize.type_signature.result, fc.FederatedType(data, fc.CLIENTS))
    def next_round(weights, batches):
        trained = fc.federated_map(train_locally, (fc.federated_broadcast(weights), batches))
        no_metrics = fc.federated_value((), fc.SERVER)
        return fc.learning.templates.LearningProcessOutput(fc.federated_mean(trained), no_metrics)

    getter = fc.federated_computation(lambda weights: weights, kernel)
    setter = fc.federated_computation(lambda _, weights: weights, kernel, kernel)
    return fc.learning.templates.LearningProcess(initialize, next_round, getter, setter)


def fed_avg(model):
    optimizer = fc.learning.optimizers.build_sgdm(RATE)
    return fc.learning.algorithms.build_weighted_fed_avg(model, optimizer)


def examples(seed, count, features=FEATURES):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, features)).astype(np.float32)
    return x, random.integers(CLASSES, size=count, dtype=np.int32)


def in_arrays(x, y):
    return fc.simulation.batches((x, y), BATCH_SIZE)


def in_a_pipeline(x, y):
    import tensorflow as tf

    def checked(x, y):
        tf.debugging.assert_less(y, CLASSES)
        return x, y

    return tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH_SIZE).map(checked)


def bad_label(count, row):
    x, y = examples(0, count)
    y[row] = CLASSES
    return x, y


class Loader(dict):
    """Clients' data, which cannot be opened where it is None."""

    def __getitem__(self, client):
        if (own := super().__getitem__(client)) is None:
            raise OSError("The file is gone.")
        return own


# For each way to fail: how the other clients hold their examples, how the failing one does, and
# its examples. In a clean round, a healthy client that is held in the same way takes its place.
WAYS = {
    "bad label in the first batch": (in_arrays, in_arrays, lambda n: bad_label(n, 0)),
    "bad label in the last batch": (in_arrays, in_arrays, lambda n: bad_label(n, -1)),
    "assertion in a tf.data pipeline": (in_a_pipeline, in_a_pipeline, lambda n: bad_label(n, -1)),
    "a tf.data pipeline among arrays": (in_arrays, in_a_pipeline, lambda n: bad_label(n, -1)),
    "batches of the wrong shape": (in_arrays, in_arrays, lambda n: examples(0, n, features=3)),
    "loader that raises": (in_arrays, in_arrays, lambda n: None),
}
# JAX does not raise on an index that is out of range.
MODELS = {
    "keras": (keras_process, list(WAYS)),
    "jax": (jax_process, list(WAYS)[2:]),
    "python": (python_process, [way for way in WAYS if "tf.data" not in way]),
}


def compare(process, way, options):
    """The median seconds of a clean round and of a failing one."""
    held, own, bad_examples = WAYS[way]
    bad = bad_examples(options.examples)
    healthy = {str(n): held(*examples(n, options.examples)) for n in range(options.clients)}
    ids, cohorts, times = list(healthy), [], [options.clock()]
    for turn in range(WARM_UP + options.rounds):
        place = turn * 7 % len(ids)  # The failing client moves through the chunks.
        cohorts += [[*ids[:place], one, *ids[place + 1 :]] for one in ("good", "bad")]
    history = fc.simulation.train(
        process,
        Loader(healthy, good=own(*examples(0, options.examples)), bad=bad and own(*bad)),
        rounds=len(cohorts),
        sampling=cohorts,
        callbacks=[lambda _: times.append(options.clock())],
        progress=False,
    )
    assert [len(record.failures) for record in history] == [0, 1] * (len(cohorts) // 2)
    seconds = [end - start for start, end in itertools.pairwise(times)][2 * WARM_UP :]
    return statistics.median(seconds[::2]), statistics.median(seconds[1::2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--clients", type=int, default=32, help="in a round (%(default)s)")
    parser.add_argument("--examples", type=int, default=1000, help="of a client (%(default)s)")
    parser.add_argument("--rounds", type=int, default=20, help="timed, of each (%(default)s)")
    parser.add_argument(
        "--cpu-time",
        dest="clock",
        action="store_const",
        const=time.process_time,
        default=time.perf_counter,
        help="for a busy machine; it leaves out the worker processes of a Python leaf",
    )
    options = parser.parse_args()
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"the models are {', '.join(MODELS)}, and not {', '.join(unknown)}")
    logging.getLogger("fedcontract").setLevel(logging.ERROR)
    print(f"{'model':8}{'failure':34}{'clean ms':>10}{'failing ms':>12}{'ratio':>7}")
    for name in options.models:
        build, ways = MODELS[name]
        process = build()
        for way in ways:
            clean, failing = compare(process, way, options)
            times = f"{1000 * clean:10.1f}{1000 * failing:12.1f}{failing / clean:7.2f}"
            print(f"{name:8}{way:34}{times}", flush=True)


if __name__ == "__main__":
    main()
