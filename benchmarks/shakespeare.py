"""A character LSTM learns from plays, with a client for each speaker.

The file is plain text in which empty lines part the speeches, and each starts with a line
"SPEAKER:". The last fifth of each speaker's text is held out.
"""

import argparse
import collections
import time
from pathlib import Path

import keras
import numpy as np

import fedcontract as fc

LENGTH = 40

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", type=Path)
parser.add_argument("--rounds", type=int, default=30)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--checkpoint-dir", help="lets a stopped run carry on")
options = parser.parse_args()

texts = collections.defaultdict(str)
for speech in options.path.read_text(encoding="utf-8").split("\n\n"):
    speaker, _, words = speech.strip("\n").partition(":\n")
    if words:
        texts[speaker] += words + "\n"
codes = {letter: code for code, letter in enumerate(sorted(set("".join(texts.values()))))}

training, held_out = {}, []
for speaker, text in texts.items():
    count = len(text) // (LENGTH + 1)
    if count >= 5:
        rows = np.array([codes[letter] for letter in text[: count * (LENGTH + 1)]], np.int32)
        own, tested = np.split(rows.reshape(count, -1), [count - count // 5])
        training[speaker] = own[:, :-1], own[:, 1:]
        held_out.append(tested)
held_out = np.concatenate(held_out)


def lstm():
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((LENGTH,), dtype="int32"),
            layers.Embedding(len(codes), 16),
            layers.LSTM(64, return_sequences=True),
            layers.Dense(len(codes)),
        ]
    )
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def held_out_loss(weights):
    weights.assign_weights_to(central_model)
    loss = central_model.evaluate(held_out[:, :-1], held_out[:, 1:], batch_size=512, verbose=0)
    return {"loss": loss}


def entropy(symbols):
    shares = np.unique(symbols, return_counts=True)[1] / symbols.size
    return -(shares * np.log(shares)).sum()


keras.utils.set_random_seed(options.seed)
central_model, started = lstm(), time.process_time()
optimizers = fc.learning.optimizers
history = fc.simulation.train(
    fc.learning.algorithms.build_weighted_fed_avg(
        lstm, optimizers.build_sgdm(2.0), optimizers.build_sgdm(1.0, momentum=0.7)
    ),
    fc.simulation.datasets.TestClientData(training),
    rounds=options.rounds,
    clients_per_round=10,
    batch_size=8,
    seed=options.seed,
    checkpoint_dir=options.checkpoint_dir,
    central_evaluation=held_out_loss,
    evaluate_every=10,
)
print(f"{len(training)} speakers of {len(texts)}, {held_out[:, 1:].size} held-out characters")
print(f"unigram entropy: {entropy(held_out[:, 1:]):.3f} nats")
for number, loss in history.series("central/loss").items():
    print(f"round {number}: held-out loss {loss:.3f} nats")
print(f"{time.process_time() - started:.0f} s of processor time")
