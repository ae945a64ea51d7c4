"""A server under load, on loopback with mutual TLS. Its clients are threads of other processes.

`crowd`   500 clients and 20 rounds, in each of which a tenth close their connections at work
`large`   a model of 600 MB, and a tensor above 2 GiB, down and up again
`memory`  the server's peak memory for a model of 100 MB, with 5 clients and with 40
`secure`  100 clients with 100,000 values each and a tenth dropping out, plain and secure
"""

import argparse
import contextlib
import itertools
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from processes import measure
from workloads import peak_mib

import fedcontract as fc

NUMBER = fc.FederatedType(np.int32, fc.CLIENTS)


def run_clients(address, folder, numbers, are_flaky):
    """Client `n` holds the number `n + 1`. A flaky one drops out of every tenth round."""

    def run(number):
        rounds, stop = itertools.count(number), threading.Event()

        def load():
            if are_flaky and next(rounds) % 10 == 0:
                stop.set()
                time.sleep(1)  # The connection closes before there is an answer.
            return number + 1

        own = Path(folder, "clients", str(number))
        while True:
            fc.deploy.run_client(address, load, credentials=own, stop=stop)
            if not stop.is_set():
                return
            stop.clear()

    for thread in [threading.Thread(target=run, args=[number]) for number in numbers]:
        thread.start()


@contextlib.contextmanager
def federation(count, *, are_flaky=False, processes=1):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        authority = fc.deploy.Authority(folder)
        for number in range(count):
            authority.issue_client(str(number))
        credentials = authority.issue_server(["127.0.0.1"])
        server = fc.deploy.Server("127.0.0.1:0", credentials=credentials, quorum=0.5, grace=0)
        stack.enter_context(server)
        for first in range(processes):
            numbers = list(range(first, count, processes))
            arguments = json.dumps([server.address, folder, numbers, are_flaky])
            clients = subprocess.Popen([sys.executable, __file__, "--clients", arguments])
            stack.callback(stack.enter_context(clients).kill)
        server.wait_for(count, timeout=300)
        yield server


def scaled_sum(model, *, bound=None):
    """Each client multiplies the model by its number, and the server adds the products."""

    def scale(tensors, number):
        return [tensor * fc.arrays.cast(number, model[0].dtype) for tensor in tensors]

    types = [fc.TensorType(tensor.dtype, tensor.shape) for tensor in model]

    @fc.federated_computation(fc.FederatedType(types, fc.SERVER), NUMBER)
    def add_up(tensors, numbers):
        products = fc.federated_map(scale, (fc.federated_broadcast(tensors), numbers))
        return fc.federated_secure_sum(products, bound) if bound else fc.federated_sum(products)

    return add_up


def checked_round(server, count, contract, model):
    """The figures of one round, whose result must be exactly that of the clients that were left."""
    cohort = server.wait_for(count, timeout=300)
    start = time.perf_counter()
    totals = contract(model, server.clients.of(cohort))
    seconds, attendance = time.perf_counter() - start, server.clients.attendance()
    factor = sum(int(client) + 1 for client in cohort if client not in attendance.failures)
    for total, tensor in zip(totals, model, strict=True):
        if not np.array_equal(total, tensor * factor):
            sys.exit("The sum is wrong.")
    return {
        "seconds": round(seconds, 2),
        "dropped": len(attendance.failures),
        "megabytes_up": round(attendance.bytes_up / 1e6, 2),
    }


def model_of(*sizes):
    """Whole numbers, so that the order of a sum does not matter."""
    random = np.random.default_rng(0)
    return [random.integers(256, size=size, dtype=np.int32) for size in sizes]


def crowd():
    model = model_of(10_000)
    contract = scaled_sum(model)
    # In one process, the threads of so many clients would only wait for the interpreter's lock.
    with federation(500, are_flaky=True, processes=25) as server:
        rounds = [checked_round(server, 500, contract, model) for _ in range(20)]
    return {
        "rounds": len(rounds),
        "dropped": sorted({x["dropped"] for x in rounds}),
        "median_seconds": statistics.median(x["seconds"] for x in rounds),
        "peak_mib": peak_mib(),
    }


def large():
    figures = {}
    with federation(1) as server:
        for name, sizes in {"600 MB": [25_000_000] * 6, "2.2 GB": [550_000_000]}.items():
            model = model_of(*sizes)
            figures[name] = checked_round(server, 1, scaled_sum(model), model)
    return figures


def peak_with(count):
    model = model_of(*[2_500_000] * 10)
    with federation(count) as server:
        figures = checked_round(server, count, scaled_sum(model), model)
    return {"clients": count, "peak_mib": peak_mib(), **figures}


def memory():
    few, many = (measure("deployment.py", f"--peak-with={count}") for count in (5, 40))
    return {"ratio": round(many["peak_mib"] / few["peak_mib"], 2)}


def secure():
    model = model_of(100_000)
    contracts = {"plain": scaled_sum(model), "secure": scaled_sum(model, bound=2**16 - 1)}
    rounds = {name: [] for name in contracts}
    with federation(100, are_flaky=True) as server:
        for _, name in itertools.product(range(3), contracts):
            rounds[name].append(checked_round(server, 100, contracts[name], model))
    return {name: sorted(each, key=lambda x: x["seconds"])[1] for name, each in rounds.items()}


MEASUREMENTS = {measurement.__name__: measurement for measurement in (crowd, large, memory, secure)}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("only", nargs="?", choices=MEASUREMENTS, help="default: all")
parser.add_argument("--clients", type=json.loads, help=argparse.SUPPRESS)
parser.add_argument("--peak-with", type=int, help=argparse.SUPPRESS)
options = parser.parse_args()
logging.getLogger("fedcontract").setLevel(logging.ERROR)
if options.clients:
    run_clients(*options.clients)
elif options.peak_with:
    print(json.dumps(peak_with(options.peak_with)))
elif options.only:
    print(json.dumps({options.only: MEASUREMENTS[options.only]()}))
else:
    for name in MEASUREMENTS:
        measure("deployment.py", name)
