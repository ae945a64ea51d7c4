"""Four hospitals train one model of heart disease, beside each alone and all rows pooled.

The file is the UCI Heart Disease table (Cleveland, Hungary, Switzerland, VA Long Beach) as one CSV
file, with the columns named below. The model is a logistic regression.
"""

import argparse

import keras
import numpy as np
import tensorflow as tf

import fedcontract as fc

FEATURES = [
    "age",
    "sex",
    "chest_pain_type",
    "resting_blood_pressure",
    "cholesterol",
    "fasting_blood_sugar",
    "resting_ecg",
    "thalassemia",
    "exertional_angina",
    "st_depression",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path")
parser.add_argument("--splits", type=int, default=10)
parser.add_argument("--rounds", type=int, default=30)
options = parser.parse_args()

# A zero stands for a value that was not measured.
unmeasured = {"cholesterol": [0], "resting_blood_pressure": [0]}
table = fc.simulation.datasets.from_table(options.path, "dataset_location", na_values=unmeasured)
examples = table.examples(FEATURES, ["heart_disease_status"], fill=np.nan)
hospitals, width = list(examples.client_ids), len(examples.feature_names)


@fc.tensorflow.computation
def moments(x):
    known = tf.cast(tf.math.is_finite(x), x.dtype)
    return tuple(tf.reduce_sum(tf.math.multiply_no_nan(x**power, known), 0) for power in range(3))


@fc.federated_computation(fc.FederatedType(fc.TensorType(np.float32, (None, width)), fc.CLIENTS))
def total_moments(x):
    return fc.federated_sum(fc.federated_map(moments, x))


def logistic_regression():
    model = keras.Sequential(
        [keras.Input((width,)), keras.layers.Dense(1, kernel_initializer="zeros")]
    )
    model.compile(loss=keras.losses.BinaryCrossentropy(from_logits=True))
    return model


process = fc.learning.algorithms.build_weighted_fed_avg(
    logistic_regression, fc.learning.optimizers.build_sgdm(0.05)
)


def fit(clients, seed):
    """A classifier made from these clients' rows alone, its scaling included."""
    count, total, squares = total_moments([x for x, _ in clients.values()])
    mean = total / np.maximum(count, 1)
    variance = squares / np.maximum(count, 1) - mean**2
    scale = np.where(variance > 1e-6, np.maximum(variance, 1e-6) ** -0.5, 0)

    def standardised(x):
        return np.nan_to_num((x - mean) * scale)

    data = fc.simulation.datasets.TestClientData(
        {name: (standardised(x), y) for name, (x, y) in clients.items()}
    )
    history = fc.simulation.train(
        process, data, rounds=options.rounds, batch_size=16, seed=seed, progress=False
    )
    kernel, bias = history.weights.trainable
    return lambda x: standardised(x) @ kernel + bias > 0


def split(seed):
    """Three quarters of each hospital's rows to train on, and the rest to test on."""
    random, training, held_out = np.random.default_rng(seed), {}, {}
    for name in hospitals:
        x, status = examples.arrays_for_client(name)
        y = (status > 0).astype(np.float32)
        tested = random.permutation(len(y)) < len(y) // 4
        training[name], held_out[name] = (x[~tested], y[~tested]), (x[tested], y[tested])
    return training, held_out


def pooled(clients):
    return tuple(np.concatenate(arrays) for arrays in zip(*clients.values(), strict=True))


scores = {}
for seed in range(options.splits):
    training, held_out = split(seed)
    arms = {
        "Federated": training,
        "Pooled": {"all": pooled(training)},
        **{f"{name} alone": {name: training[name]} for name in hospitals},
    }
    for arm, clients in arms.items():
        predict = fit(clients, seed)
        tests = [pooled(held_out), *held_out.values()]
        scores.setdefault(arm, []).append([100 * (predict(x) == y).mean() for x, y in tests])

print("| Trained on | All held-out rows |", " | ".join(hospitals), "|")
for arm, rows in scores.items():
    overall, *each = np.mean(rows, axis=0)
    cells = [arm, f"{overall:.1f} ± {np.std(rows, axis=0)[0]:.1f}", *(f"{x:.1f}" for x in each)]
    print("|", " | ".join(cells), "|")
