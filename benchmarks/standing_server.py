"""A standing server and its sites, in processes of their own, on loopback with mutual TLS.

`consortium`  four sites serve a GLM, a Keras training and a PyTorch training at once
`memory`      the server's memory while 200 sites serve 10 submitted studies
`query`       the time of a small query, on idle sites and beside a training
"""

import argparse
import contextlib
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import fedcontract as fc
from fedcontract.learning.templates import LearningProcess, LearningProcessOutput

SCHEMA = fc.Schema(
    {
        "age": {"mean": 55, "scale": 10},
        "sex": ["Female", "Male"],
        "pressure": {"mean": 130, "scale": 15},
        "ill": ["no", "yes"],
    },
    label="ill",
)
SITE_FILE = """
address = "{address}"
credentials = "certs/clients/{name}"
work_dir = "{name}"
default_data = "training"

[data.training]
path = "{name}.csv"

[data.sample]
path = "{name}-sample.csv"

[approval]
required = false
"""
# So that a training takes one core at a site, and leaves the other free.
ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"], "1"
)


class Consortium(contextlib.ExitStack):
    """A folder with certificates, a server's process, and whatever else is started there."""

    def __init__(self, sites):
        super().__init__()
        self.sites, self.folder = sites, Path(self.enter_context(tempfile.TemporaryDirectory()))
        authority = fc.deploy.Authority(self.folder / "certs")
        for site in sites:
            authority.issue_client(site)
        self.analysts = {name: authority.issue_analyst(name) for name in ("first", "second")}
        credentials = authority.issue_server(["127.0.0.1"])
        line = ["--verbosity=-1", "serve", "--credentials", credentials, "--address", "127.0.0.1:0"]
        self.server = self.start("-m", "fedcontract", *line, stdout=subprocess.PIPE)
        self.address = self.server.stdout.readline().split()[-1]

    def start(self, *arguments, **options):
        options = {"cwd": self.folder, "env": os.environ | ONE_THREAD, "text": True} | options
        process = subprocess.Popen([sys.executable, *arguments], **options)
        self.callback(self.enter_context(process).kill)
        return process

    def start_sites(self, rows):
        """Start each site on a table of made-up patients, and return the tables' paths."""
        for seed, (name, count) in enumerate(zip(self.sites, rows, strict=True)):
            (table := patients(seed, count)).to_csv(self.folder / f"{name}.csv", index=False)
            table[:500].to_csv(self.folder / f"{name}-sample.csv", index=False)
            file = self.folder / f"{name}.toml"
            file.write_text(SITE_FILE.format(address=self.address, name=name))
            self.start("-m", "fedcontract", "site", file, stderr=subprocess.DEVNULL)
        return {name: self.folder / f"{name}.csv" for name in self.sites}

    def connect(self, analyst, **options):
        credentials = self.analysts[analyst]
        own = fc.deploy.connect(self.address, credentials=credentials, **options)
        self.enter_context(own).wait_for(self.sites, timeout=600)
        return own


def patients(seed, count):
    random = np.random.default_rng(seed)
    age, pressure = random.normal(55, 10, count).round(), random.normal(130, 15, count).round()
    is_male = random.random(count) < 0.5
    odds = np.exp((age - 55) / 10 + (pressure - 130) / 30 + is_male - 0.5)
    sex = np.where(is_male, "Male", "Female")
    ill = np.where(random.random(count) < odds / (1 + odds), "yes", "no")
    return pd.DataFrame({"age": age, "sex": sex, "pressure": pressure, "ill": ill})


def fed_avg(model):
    sgd = fc.learning.optimizers.build_sgdm(0.05)
    return fc.learning.algorithms.build_weighted_fed_avg(model, sgd)


# The models are smooth. At a ReLU's kink, the order of a sum could decide a whole gradient.
def keras_model(width):
    import keras

    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense
    return keras.Sequential([keras.Input([4]), dense(width, "tanh"), dense(width), dense(2)])


def with_keras(width):
    import keras

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return fed_avg(
        lambda: fc.learning.models.from_keras_model(
            keras_model(width), loss=loss, input_spec=SCHEMA.input_spec
        )
    )


def with_torch(width):
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 2)
    return fed_avg(
        fc.learning.models.from_torch_model(
            nn.Sequential(*layers), loss=nn.CrossEntropyLoss(), input_spec=SCHEMA.input_spec
        )
    )


def largest_difference(first, second):
    pairs = zip(first.trainable, second.trainable, strict=True)
    return max(float(np.abs(np.asarray(a) - np.asarray(b)).max()) for a, b in pairs)


def consortium(options):
    """One analyst submits Keras and fits a GLM. The other trains PyTorch from a notebook."""
    rounds, formula = options.rounds or 100, "I(ill == 'yes') ~ age + sex + pressure"
    training = {"batch_size": 32, "shuffle": False}
    keras_process, torch_process = with_keras(16), with_torch(16)
    with Consortium(["east", "north", "south", "west"]) as own, ThreadPoolExecutor() as threads:
        tables = own.start_sites([300, 500, 700, 900])
        first, second = own.connect("first", schema=SCHEMA), own.connect("second", schema=SCHEMA)
        # One round of each loads the frameworks, so that neither training gets far ahead.
        simulated, after_one_round = fc.simulation.datasets.from_schema(SCHEMA, tables), {}
        for name, process in {"keras": keras_process, "torch": torch_process}.items():
            real, expected = (
                fc.simulation.train(process, data, rounds=1, progress=False, **training).weights
                for data in (second.clients, simulated)
            )
            after_one_round[name] = largest_difference(real, expected)
        submitted = first.studies.submit(keras_process, rounds=rounds, schema=SCHEMA, **training)
        training |= {"rounds": rounds, "progress": False}
        next(submitted.follow())
        torch_rounds = []
        trained = threads.submit(
            fc.simulation.train,
            torch_process,
            second.clients,
            callbacks=[torch_rounds.append],
            **training,
        )
        while not (torch_rounds or trained.done()):
            time.sleep(0.01)

        def rounds_so_far():
            return {"keras": submitted.status().round, "torch": len(torch_rounds)}

        before = rounds_so_far()
        fit = fc.analytics.glm(first.clients, formula, family="binomial")
        after = rounds_so_far()
        submitted.wait()
        expected = fc.analytics.glm(simulated, formula, family="binomial")
        keras_weights = fc.simulation.train(keras_process, simulated, **training).weights
        torch_weights = fc.simulation.train(torch_process, simulated, **training).weights
        return {
            "after_one_round": after_one_round,
            "rounds_before_the_glm": before,
            "rounds_after_the_glm": after,
            "glm": float(np.abs(fit.params - expected.params).max()),
            "keras": largest_difference(opened_by_keras(submitted, own.folder), keras_weights),
            "torch": largest_difference(trained.result().weights, torch_weights),
        }


def opened_by_keras(submitted, folder):
    model = keras_model(16)
    model.load_weights(submitted.fetch(folder / "model"))
    return fc.learning.models.ModelWeights.from_model(model)


def mean_of_steps():
    """A process that needs no framework: each site pulls 1,000 weights towards its own number."""
    weights = fc.TensorType(np.float32, [1000])

    @fc.federated_computation(
        fc.FederatedType(weights, fc.SERVER), fc.FederatedType(np.float32, fc.CLIENTS)
    )
    def next_round(state, numbers):
        pulled = fc.federated_map(
            lambda own, number: (own + number) / 2, (fc.federated_broadcast(state), numbers)
        )
        metrics = fc.federated_zip({"mean": fc.federated_mean(numbers)})
        return LearningProcessOutput(fc.federated_mean(pulled), metrics)

    return LearningProcess(
        fc.federated_computation(lambda: fc.federated_value(np.zeros(1000, "f4"), fc.SERVER)),
        next_round,
        fc.federated_computation(lambda state: state, weights),
        fc.federated_computation(lambda _, given: given, weights, weights),
    )


def run_clients(address, names):
    for name in names:
        own = {"credentials": Path("certs", "clients", name)}
        threading.Thread(target=fc.deploy.run_client, args=[address, 1.0], kwargs=own).start()
    threading.Event().wait()  # A client can start no threads once the main one has ended.


def memory(options):
    """The sites are threads of 25 processes. The rounds are counted over all the studies."""
    rounds = options.rounds or 1000
    with Consortium([f"site-{number}" for number in range(options.sites)]) as own:
        for first in range(25):
            arguments = json.dumps([own.address, own.sites[first::25]])
            own.start(Path(__file__).resolve(), "--clients", arguments)
        studies, process = own.connect("first").studies, mean_of_steps()
        # Each has rounds to spare, so that all ten are still running at the last sample.
        for number in range(10):
            studies.submit(process, rounds=rounds, name=f"study {number}")
        server, samples, started = psutil.Process(own.server.pid), {}, time.perf_counter()
        listed = studies.list()
        for mark in range(rounds // 10, rounds + 1, rounds // 10):
            while sum(study.round for study in listed) < mark:
                if failed := [study for study in listed if study.state == "failed"]:
                    sys.exit(failed[0].reason)
                time.sleep(0.5)
                listed = studies.list()
            samples[mark] = server.memory_info().rss // 2**20
            print(mark, samples[mark], server.num_threads(), file=sys.stderr, flush=True)
        histories = [studies.get(study.id).history() for study in listed]
        return {
            "mib_after_round": samples,
            "fewest_sites_in_a_round": min(x.metrics["clients"] for y in histories for x in y),
            "rounds_by_study": [study.round for study in listed],
            "seconds": round(time.perf_counter() - started),
        }


def query(options):
    """One site has nearly all the rows, so a training keeps one core busy there and no more."""
    results = {}
    with Consortium(["large", "small"]) as own:
        own.start_sites([options.rows, 64])
        analyst = own.connect("first", schema=SCHEMA)
        study = fc.analytics.Study(analyst.data("sample"))

        def seconds():
            times = []
            for _ in range(options.repeats):
                time.sleep(0.05)
                started = time.perf_counter()
                fc.analytics.crosstab(study, "sex", "ill")
                times.append(time.perf_counter() - started)
            return statistics.median(times), statistics.quantiles(times, n=10)[-1]

        seconds()  # The sites read their columns.
        for name, build in {"keras": with_keras, "torch": with_torch}.items():
            idle = seconds()
            training = own.connect("second").studies.submit(
                build(256), rounds=10_000, keep_every=10_000, schema=SCHEMA, batch_size=32
            )
            next(training.follow(after=1))
            busy, state = seconds(), training.status().state
            training.stop()
            time.sleep(5)  # The sites finish the round that was broken off.
            results[name] = {
                "idle_ms": [round(1000 * x) for x in idle],
                "beside_ms": [round(1000 * x) for x in busy],
                "ratio_of_medians": round(busy[0] / idle[0], 2),
                "training": state,
            }
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    measures = {each.__name__: each for each in (consortium, memory, query)}
    parser.add_argument("measure", nargs="?", choices=measures)
    parser.add_argument("--rounds", type=int, help="default: 100, and 1,000 for memory")
    parser.add_argument("--sites", type=int, default=200, help="for memory")
    parser.add_argument("--rows", type=int, default=50_000, help="for query")
    parser.add_argument("--repeats", type=int, default=40, help="for query")
    parser.add_argument("--clients", help=argparse.SUPPRESS)
    options = parser.parse_args()
    logging.getLogger("fedcontract").setLevel(logging.ERROR)
    if options.clients:
        run_clients(*json.loads(options.clients))
    else:
        for name in [options.measure] if options.measure else measures:
            print(json.dumps({name: measures[name](options)}), flush=True)


if __name__ == "__main__":
    main()
