"""A standing server is killed at random moments, during two studies from two analysts.

The server and four sites are processes, with mutual TLS. Each study first runs unbroken. It is then
submitted again, and followed through all the kills. Every round must arrive once, with the same
sites, and every round's model must be that of the unbroken run.

Both train a Keras model. The first is SCAFFOLD, whose sites keep a state. The second is FedAvg with
momentum at the server, on three sites out of four, and with an evaluation.
"""

import argparse
import contextlib
import logging
import random
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import fedcontract as fc

SITES = ("east", "north", "south", "west")
SCHEMA = fc.Schema({"dose": "number", "age": "number", "ill": ["no", "yes"]}, label="ill")
# Sums of floats depend on the order in which the sites answer.
TOLERANCE = 1e-5


def keras_studies(rounds):
    import keras

    def model_fn():
        keras.utils.set_random_seed(0)
        layers = keras.layers.Dense(8, "tanh"), keras.layers.Dense(2, "softmax")
        network = keras.Sequential([keras.Input((2,)), *layers])
        loss = "sparse_categorical_crossentropy"
        return fc.learning.models.from_keras_model(network, loss, SCHEMA.input_spec)

    model = fc.learning.blocks.local_model(model_fn)
    sgd, algorithms = fc.learning.optimizers.build_sgdm, fc.learning.algorithms
    both = {"rounds": rounds, "schema": SCHEMA, "batch_size": 16, "shuffle": False}
    stateful = {"process": algorithms.build_scaffold(model, sgd(0.01), num_clients=len(SITES))}
    sampled = {
        "process": algorithms.build_weighted_fed_avg(model, sgd(0.01), sgd(1.0, 0.5)),
        "clients_per_round": 3,
        "evaluation": algorithms.build_fed_eval(model),
        "evaluate_every": 5,
    }
    return both | stateful, both | sampled


class Federation(contextlib.ExitStack):
    """The processes, which end with the `with` block."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self.authority = folder, fc.deploy.Authority(folder / "certs")
        self._own = {site: self.authority.issue_client(site) for site in SITES}
        self._own["server"] = self.authority.issue_server(["127.0.0.1"])
        # After a connection, the system gives a port to nobody else for a minute.
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
            with socket.create_connection(free.getsockname()):
                free.accept()[0].close()

    def start_server(self):
        self.server = self._start("server", "serve", "--address", self.address)

    def start_sites(self):
        for number, site in enumerate(SITES):
            values = np.random.default_rng(number).integers(0, 4, (40 + 8 * number, 2))
            rows = (f"{dose},{age},{'yes' if dose > age else 'no'}\n" for dose, age in values)
            (self._folder / f"{site}.csv").write_text("dose,age,ill\n" + "".join(rows))
            self._start(site, "client", self.address, "--data", f"{site}.csv")

    def _start(self, name, *arguments):
        command = [sys.executable, "-m", "fedcontract", *arguments, "--work-dir", name]
        command += ["--credentials", self._own[name]]
        with (self._folder / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        self.enter_context(process)
        self.callback(process.kill)
        return process


def outcome(study, rounds, folder):
    """Each round's number and sites, and its model and metrics as two rows of numbers."""
    records, values = [], []
    for record in rounds:
        records.append((record.number, record.clients, record.absent, record.failures))
        metrics = [x for name, x in record.metrics.items() if name.endswith(("added", "loss"))]
        with np.load(study.fetch(folder / "model.npz", record.number)) as model:
            values.append((np.hstack([x.ravel() for x in model.values()]), metrics))
    return records, values


def kill_often(federation, studies, kills, moments):
    """Kill the server, and return the rounds that the studies had done at each kill."""
    done = []
    for kill in range(kills):
        before = [study.status().round for study in studies]
        if kill % 4 < 3:  # The fourth falls while the server is still resuming.
            while any(
                x.status().round == n < x.status().target
                for x, n in zip(studies, before, strict=True)
            ):
                time.sleep(0.02)
        time.sleep(moments.uniform(0, 0.3))
        done.append([study.status().round for study in studies])
        federation.server.kill()
        federation.server.wait()
        federation.start_server()
    return done


def run(folder, trainings, kills, seed):
    """Whether each study came through unchanged, and how many kills fell during both."""
    with ThreadPoolExecutor() as threads, Federation(folder) as federation:
        analysts = [
            fc.deploy.Studies(federation.address, credentials=federation.authority.issue_analyst(x))
            for x in ("first", "second")
        ]
        federation.start_server()
        federation.start_sites()

        def submitted():
            return [own.submit(**x) for own, x in zip(analysts, trainings, strict=True)]

        unbroken = [outcome(study, study.wait(), folder) for study in submitted()]
        studies = submitted()
        followed = [threads.submit(list, study.follow()) for study in studies]
        done = kill_often(federation, studies, kills, random.Random(seed))
        broken = [
            outcome(x, rounds.result(), folder) for x, rounds in zip(studies, followed, strict=True)
        ]
    print(f"Rounds done at each kill: {done}")
    verdicts = []
    for training, (records, values), (wanted, usual) in zip(
        trainings, broken, unbroken, strict=True
    ):
        is_same = records == wanted and len(records) == training["rounds"]
        gap = max(
            np.abs(np.hstack(a) - np.hstack(b)).max() for a, b in zip(values, usual, strict=False)
        )
        step = np.abs(np.diff([model for model, _ in usual], axis=0)).max(axis=1).min()
        print(
            f"{len(records)} of {training['rounds']} rounds. Same rounds and sites: {is_same}. "
            f"Largest difference in any round's model or metrics: {gap:.2g}. "
            f"The smallest that a round changes the model: {step:.2g}"
        )
        verdicts.append(is_same and gap <= TOLERANCE < step)
    targets = [training["rounds"] for training in trainings]
    return verdicts, sum(np.less(rounds, targets).all() for rounds in done)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=300, help="of each study")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    trainings = keras_studies(options.rounds)
    with tempfile.TemporaryDirectory() as folder:
        verdicts, during = run(Path(folder), trainings, options.kills, options.seed)
    print(f"Kills while both studies were unfinished: {during} of {options.kills}")
    if during < options.kills:
        sys.exit("A study ended too early. Give it more --rounds.")
    sys.exit(0 if all(verdicts) else "A study differs from its unbroken run.")


if __name__ == "__main__":
    main()
