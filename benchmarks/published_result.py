"""FedAvg on Fashion-MNIST as in Li, Diao, Chen and He, "Federated Learning on Non-IID Data Silos".

arXiv 2102.02079: 10 clients with labels skewed by Dirichlet(0.5), all in every round; a LeNet; 10
local epochs in batches of 64, by SGD at 0.01 with momentum 0.9; 50 rounds.
"""

import argparse

import keras
from workloads import load

import fedcontract as fc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=50)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--checkpoint-dir", help="lets a stopped run carry on")
options = parser.parse_args()


def lenet():
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(6, 5, activation="relu"),
            layers.MaxPool2D(2),
            layers.Conv2D(16, 5, activation="relu"),
            layers.MaxPool2D(2),
            layers.Flatten(),
            layers.Dense(120, activation="relu"),
            layers.Dense(84, activation="relu"),
            layers.Dense(10),
        ]
    )
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def test_accuracy(weights):
    weights.assign_weights_to(central_model)
    scores = central_model.predict(test_images, batch_size=1000, verbose=0)
    return {"accuracy": (scores.argmax(axis=1) == test_labels).mean()}


def report(history):
    metrics = history[-1].metrics
    print(
        f"round {len(history)}: test accuracy {metrics['central/accuracy']:.4f}, "
        f"{metrics['seconds']:.1f} s",
        flush=True,
    )


keras.utils.set_random_seed(options.seed)
central_model, (test_images, test_labels) = lenet(), load("t10k")
optimizer = fc.learning.optimizers.build_sgdm(0.01, momentum=0.9)
fc.simulation.train(
    fc.learning.algorithms.build_weighted_fed_avg(lenet, optimizer),
    fc.simulation.datasets.partition(load("train"), 10, "dirichlet", alpha=0.5, seed=options.seed),
    rounds=options.rounds,
    batch_size=64,
    epochs=10,
    seed=options.seed,
    checkpoint_dir=options.checkpoint_dir,
    central_evaluation=test_accuracy,
    callbacks=[report],
    progress=False,
)
