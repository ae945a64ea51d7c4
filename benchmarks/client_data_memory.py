"""The memory and time that client data takes. Each measurement runs in a process of its own.

`arrays`, `tfrecord` and `sqlite` open and drop 10,000 preprocessed client datasets after 1,000 to
warm up, and a computation reads a tenth of them. `scale` opens clients of a SQLite file with no
index, among few and among many. Times for a client are processor time.
`large` runs a round of FedAvg on one client of 500 MB.
"""

import argparse
import contextlib
import json
import pathlib
import sqlite3
import tempfile
import time
from collections.abc import Callable

import numpy as np
from processes import measure
from workloads import peak_mib

import fedcontract as fc

datasets = fc.simulation.datasets
COHORT, WARM_UP, OPENINGS = 100, 1_000, 10_000


def small_clients(kind: str, folder: pathlib.Path, count: int = 100) -> datasets.ClientData:
    import tensorflow as tf

    if kind == "arrays":
        return datasets.TestClientData({str(n): np.array([b"1"] * 10) for n in range(count)})
    if kind == "tfrecord":
        for client in range(count):
            with tf.io.TFRecordWriter(str(folder / f"{client}.tfrecord")) as writer:
                for _ in range(10):
                    writer.write(b"1")
        return datasets.FilePerUserClientData(folder)
    path, ids = folder / f"{count}.sqlite", [[str(client)] for client in range(count)]
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE examples (split_name, client_id, serialized_example_proto)")
        database.execute("CREATE TABLE client_metadata (client_id, split_name, num_examples)")
        database.executemany("INSERT INTO examples VALUES ('train', ?, x'31')", sorted(ids * 10))
        database.executemany("INSERT INTO client_metadata VALUES (?, 'train', 10)", ids)
    return datasets.SqlClientData(path)


def timer(data: datasets.ClientData) -> Callable[[int], float]:
    """A function that has a computation read some cohorts, and gives milliseconds per client."""
    sequence, rng = fc.SequenceType(data.element_type_structure), np.random.default_rng(0)
    count = fc.federated_computation(
        lambda cohort: fc.federated_sum(fc.federated_map(fc.sequence_length, cohort)),
        fc.FederatedType(sequence, fc.CLIENTS),
    )

    def run(openings: int) -> float:
        start = time.process_time()
        for cohort in rng.integers(len(data.client_ids), size=(openings // COHORT, COHORT)):
            count([data.create_tf_dataset_for_client(data.client_ids[n]) for n in cohort])
        return round(1000 * (time.process_time() - start) / openings, 2)

    return run


def churn(kind: str, folder: pathlib.Path) -> dict:
    import tensorflow as tf

    data = small_clients(kind, folder).preprocess(
        lambda rows: rows.map(tf.strings.to_number).shuffle(10).batch(10)
    )
    read = timer(data)

    def open_and_drop(openings: int) -> float:
        milliseconds = read(openings // 10)
        for index in range(openings - openings // 10):
            data.create_tf_dataset_for_client(data.client_ids[index % len(data.client_ids)])
        return milliseconds

    open_and_drop(WARM_UP)
    warm = peak_mib()
    each = open_and_drop(OPENINGS)
    return {"kind": kind, "warm_mib": warm, "final_mib": peak_mib(), "ms_per_client": each}


def scale(_: str, folder: pathlib.Path) -> dict:
    figures = {}
    for count in (100, 100_000):
        data = small_clients("sqlite", folder, count)
        start = time.perf_counter()
        data.create_tf_dataset_for_client("0")
        figures[f"first_seconds_among_{count}"] = round(time.perf_counter() - start, 2)
        run = timer(data)
        run(COHORT)
        figures[f"ms_per_client_among_{count}"] = run(WARM_UP)
    return figures


def large(*_: object) -> dict:
    import keras

    rng, rows = np.random.default_rng(0), 125_000
    data = datasets.TestClientData(
        {"a": (rng.random((rows, 1_000), np.float32), rng.integers(0, 10, rows, np.int32))}
    )
    process = fc.learning.build_federated_averaging_process(
        lambda: keras.Sequential([keras.Input((1_000,)), keras.layers.Dense(10, "softmax")]),
        lambda: keras.optimizers.SGD(0.01),
    )
    forms = {
        "arrays": lambda: data.batches_for_client("a", 100),
        "tf_data": lambda: data.create_tf_dataset_for_client("a").batch(100),
    }
    figures = {}
    for name, form in forms.items():
        start = time.perf_counter()
        _, metrics = process.next(process.initialize(), [form()])
        figures[f"{name}_seconds"] = round(time.perf_counter() - start, 1)
        figures[f"{name}_examples"] = int(metrics["train"]["num_examples"])
        figures[f"{name}_peak_mib"] = peak_mib()
    return figures


MEASUREMENTS = {"arrays": churn, "tfrecord": churn, "sqlite": churn, "scale": scale, "large": large}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", choices=MEASUREMENTS, help="measure only this, in this process")
options = parser.parse_args()
if options.only is None:
    for name in MEASUREMENTS:
        measure("client_data_memory.py", f"--only={name}")
else:
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(MEASUREMENTS[options.only](options.only, pathlib.Path(scratch))))
