"""`fedcontract demo`: federated averaging on handwritten digits."""

from __future__ import annotations

import argparse
import os
from typing import Any

import numpy as np
import tqdm

import fedcontract as fc
from fedcontract.cli import digits

SUMMARY = "train a small Keras model on handwritten digits by federated averaging"

_CLIENTS, _CLIENTS_PER_ROUND, _BATCH_SIZE = 30, 15, 16


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's flags."""
    parser.add_argument(
        "--rounds", type=_whole_number, default=200, help="rounds of training (%(default)s)"
    )
    parser.add_argument(
        "--seed", type=_whole_number, default=0, help="fixes every random choice (%(default)s)"
    )


def run(options: argparse.Namespace) -> None:
    """Train, and print the accuracy on images that no client holds."""
    rng = np.random.default_rng(options.seed)
    clients, test = digits.split(_CLIENTS, rng)
    variety = [len(np.unique(client["y"])) for client in clients]
    print(
        f"{len(clients)} clients hold {sum(len(client['y']) for client in clients):,} images, "
        f"each with only {min(variety)} to {max(variety)} of the ten digits. "
        f"{len(test['y'])} more are kept for the test.",
        flush=True,
    )
    model = _train(clients, options.rounds, rng)
    predictions = np.argmax(model(test["x"]), axis=1)
    print(f"test accuracy {np.mean(predictions == test['y']):.3f}")


def _train(clients: list[digits.Examples], rounds: int, rng: np.random.Generator) -> Any:
    # These are read when Keras is first imported. oneDNN announces itself at any log level.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    import keras

    def network() -> Any:
        hidden = keras.layers.Dense(128, activation="relu")
        output = keras.layers.Dense(digits.CLASSES)
        return keras.Sequential([keras.Input([digits.PIXELS]), hidden, output])

    keras.utils.set_random_seed(int(rng.integers(2**31)))
    process = fc.learning.algorithms.build_weighted_fed_avg(
        lambda: fc.learning.models.from_keras_model(
            network(),
            loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            input_spec={
                "x": fc.TensorType(np.float32, [None, digits.PIXELS]),
                "y": fc.TensorType(np.int32, [None]),
            },
        ),
        client_optimizer_fn=fc.learning.optimizers.build_sgdm(0.1),
        server_optimizer_fn=fc.learning.optimizers.build_sgdm(1.0, momentum=0.9),
    )
    state = process.initialize()
    progress = tqdm.trange(rounds, desc="federated averaging", unit="round")
    for _ in progress:
        cohort = [
            fc.simulation.batches(clients[i], _BATCH_SIZE, shuffle_seed=int(rng.integers(2**31)))
            for i in rng.choice(len(clients), _CLIENTS_PER_ROUND, replace=False)
        ]
        state, metrics = process.next(state, cohort)
        progress.set_postfix(loss=f"{metrics['client_work']['train']['loss']:.3f}", refresh=False)
    model = network()
    process.get_model_weights(state).assign_weights_to(model)
    return model


def _whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 up, but got {text!r}")
    return int(text)
