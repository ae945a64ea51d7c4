"""The server's peak memory under FedAvg, over three rounds on a large float32 model. Linux only.

The figure is the process's peak resident size above its idle size, in models. It counts the first
model, which the program keeps to the end, but not the arrays from which that was made. Nodes run in
other processes. The result must be exact.
"""

import argparse
import itertools
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import fedcontract.deploy  # noqa: F401  Its code is part of an idle server.
import fedcontract.flower as fl
from fedcontract.flower.app import ArrayRecord, Message, MetricRecord, RecordDict
from fedcontract.flower.clientapp import ClientApp
from fedcontract.flower.serverapp import ServerApp
from fedcontract.flower.serverapp.strategy import FedAvg

ROUNDS, BOUND, PROCESSES = 3, 3.0, 8


def trained(arrays, context):
    """Node n adds 3n + 1 and has the weight n + 1, so the mean of N nodes moves by 2N - 1."""
    number = int(context.node_config["partition-id"])
    return [np.add(array, 3 * number + 1, out=array) for array in arrays], number + 1


class Adding(fl.client.NumPyClient):
    def __init__(self, context):
        self.own = context

    def fit(self, parameters, config):
        return *trained(parameters, self.own), {}


def client_fn(context):
    return Adding(context).to_client()


def client_app():
    app = ClientApp()

    @app.train()
    def train(message, context):
        arrays = message.content["arrays"].to_numpy_ndarrays(keep_input=False)
        arrays, weight = trained(arrays, context)
        metrics = MetricRecord({"num-examples": weight})
        content = RecordDict({"arrays": ArrayRecord(arrays, keep_input=False), "m": metrics})
        return Message(content, reply_to=message)

    return app


class ClassicSubclass(fl.server.strategy.FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        return super().aggregate_fit(server_round, results, failures)


class MessageSubclass(FedAvg):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, list(replies))


def first_arrays(options):
    size = options.megabytes * 10**6 // 4 // options.arrays
    for position in range(options.arrays):
        yield np.resize(np.arange(position, position + 1000, dtype=np.float32), size)


def classic(options, address):
    """Runs the rounds, and returns a function that gives the final arrays."""
    first = fl.common.ndarrays_to_parameters(first_arrays(options))
    forget_peak()
    strategy = (ClassicSubclass if options.subclass else fl.server.strategy.FedAvg)(
        initial_parameters=first,
        min_fit_clients=options.nodes,
        min_available_clients=options.nodes,
        fraction_evaluate=0,
        evaluate_fn=(lambda _, arrays, __: (arrays[0][0], {})) if options.evaluate else None,
    )
    server = fl.server.Server(client_manager=fl.server.SimpleClientManager(), strategy=strategy)
    config = fl.server.ServerConfig(ROUNDS, checkpoint_dir=options.checkpoint_dir)
    run = {"server": server, "config": config}
    if address:
        fl.server.start_server(server_address=address, **run)
    else:
        run |= {"num_clients": options.nodes, "backend_name": options.backend}
        fl.simulation.start_simulation(client_fn=client_fn, **run)
    return lambda: fl.common.parameters_to_ndarrays(server.parameters)


def message(options, address):
    """Like `classic`."""
    first, app, results = ArrayRecord(first_arrays(options)), ServerApp(), []
    forget_peak()

    def evaluate(server_round, arrays):
        return MetricRecord({"first": arrays.to_numpy_ndarrays()[0][0]})

    @app.main()
    def main(grid, context):
        kind = MessageSubclass if options.subclass else FedAvg
        strategy = kind(1.0, 0.0, options.nodes, min_available_nodes=options.nodes)
        evaluate_fn = evaluate if options.evaluate else None
        results.append(strategy.start(grid, first, ROUNDS, evaluate_fn=evaluate_fn))

    run = {"server_app": app, "checkpoint_dir": options.checkpoint_dir}
    if address:
        fl.server.start_server(server_address=address, min_clients=options.nodes, **run)
    else:
        run |= {"num_supernodes": options.nodes, "backend_name": options.backend}
        fl.simulation.run_simulation(client_app=client_app(), **run)
    return results[0].arrays.to_numpy_ndarrays


def resident(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def forget_peak():
    Path("/proc/self/clear_refs").write_text("5")


def measure(options):
    address, sites = None, []
    if options.place == "edge":
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        joining = [sys.executable, *sys.argv, "--join", address]
        sites = [subprocess.Popen([*joining, str(n)]) for n in range(min(options.nodes, PROCESSES))]
    idle, started = resident("VmRSS"), time.perf_counter()
    try:
        final = (classic if options.api == "classic" else message)(options, address)
    finally:
        for site in sites:
            site.kill()
            site.wait()
    seconds = time.perf_counter() - started
    models = (resident("VmHWM") - idle) / (options.megabytes * 10**6)
    for got, first in zip(final(), first_arrays(options), strict=True):
        if got.dtype != np.float32 or (got != first + ROUNDS * (2 * options.nodes - 1)).any():
            sys.exit("The result is wrong.")
    case = f"{options.api}, {options.nodes} {options.place} nodes"
    print(f"{case}: {models:.2f} models above {idle / 1e6:.0f} MB; exact after {seconds:.0f} s")
    sys.exit(models > BOUND and f"That is more than {BOUND} models.")


def join(options, address, first):
    """Runs this process's share of the sites, each in a thread and with its own connection."""
    app = {"client_fn": client_fn} if options.api == "classic" else {"client_app": client_app()}

    def site(number):
        own = {"client_id": str(number), "node_config": {"partition-id": number}}
        fl.client.start_client(server_address=address, **own, **app)

    with ThreadPoolExecutor(options.nodes) as threads:
        list(threads.map(site, range(int(first), options.nodes, PROCESSES)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("api", nargs="?", choices=["classic", "message"])
    parser.add_argument("place", nargs="?", choices=["virtual", "edge"], default="virtual")
    parser.add_argument("nodes", nargs="?", type=int, default=2)
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--arrays", type=int, default=1)
    parser.add_argument("--evaluate", action="store_true", help="with an evaluate_fn")
    parser.add_argument("--subclass", action="store_true", help="that is handed all the replies")
    parser.add_argument("--checkpoint-dir", help="a new folder")
    parser.add_argument("--backend", choices=["ray"])
    parser.add_argument("--join", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    fl.common.logger.logger.disabled = True
    if options.join:
        join(options, *options.join)
    elif options.api:
        measure(options)
    else:  # Each case has a process of its own, so that each starts idle.
        cases = itertools.product(["classic", "message"], ["virtual", "edge"], ["2", "16"])
        runs = [subprocess.run([sys.executable, __file__, *x, *sys.argv[1:]]) for x in cases]
        sys.exit(any(run.returncode for run in runs))


if __name__ == "__main__":
    main()
