"""The server's memory while FedAvg runs on sites in other processes, over mutual TLS. Linux."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import fedcontract as fc
import fedcontract.flower as fl
from fedcontract.flower.app import ArrayRecord, Message, MetricRecord, RecordDict
from fedcontract.flower.serverapp.strategy import FedAvg

ADDRESS, ROUNDS, LAYERS = "127.0.0.1:8081", 2, 16

client_app, server_app = fl.clientapp.ClientApp(), fl.server.ServerApp()


@client_app.train()
def train(message, context):
    arrays = ArrayRecord(
        [x + 1 for x in message.content["arrays"].to_numpy_ndarrays(keep_input=False)]
    )
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
    return Message(content, reply_to=message)


@server_app.main()
def main(grid, context):
    megabytes, idle, started = context.run_config["megabytes"], memory("VmRSS"), time.monotonic()
    layer = np.zeros(megabytes * 10**6 // 4 // LAYERS, np.float32)
    strategy = FedAvg(fraction_evaluate=0)
    result = strategy.start(grid, ArrayRecord([layer] * LAYERS), ROUNDS)
    peak, seconds = memory("VmHWM") - idle, (time.monotonic() - started) / ROUNDS
    if result.failures or not all(np.all(x.numpy() == ROUNDS) for x in result.arrays.values()):
        sys.exit("The model is wrong.")
    print(
        f"{len(grid.get_node_ids())} sites, {megabytes} MB: {seconds:.1f} s a round. Idle is "
        f"{idle:.0f} MB, and the peak {peak:.0f} MB more: {peak / megabytes:.2f} times the model."
    )


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1.024e-3


def join(folder):
    fl.client.start_client(
        server_address=ADDRESS,
        client_app=client_app,
        root_certificates=folder / "ca.pem",
        client_certificates=(folder / "cert.pem", folder / "key.pem"),
        max_wait_time=60,
    )


def serve(options, certs):
    authority = fc.deploy.Authority(certs)
    own = authority.issue_server(["127.0.0.1"])
    sites = [authority.issue_client(f"site-{number}") for number in range(options.sites)]
    command = [sys.executable, __file__, "0", "0", "--join"]
    count = min(options.processes, options.sites)
    processes = [subprocess.Popen([*command, *sites[at::count]]) for at in range(count)]
    fl.server.start_server(
        server_address=ADDRESS,
        server_app=server_app,
        run_config={"megabytes": options.megabytes},
        certificates=(own / "ca.pem", own / "cert.pem", own / "key.pem"),
        require_client_certificates=True,
    )
    for process in processes:
        process.wait()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sites", type=int)
parser.add_argument("megabytes", type=int)
parser.add_argument("--processes", type=int, default=4, help="over which the sites are spread")
parser.add_argument("--join", nargs="+", type=Path, help=argparse.SUPPRESS)
options = parser.parse_args()
if options.join:
    with ThreadPoolExecutor(len(options.join)) as threads:
        list(threads.map(join, options.join))
else:
    with tempfile.TemporaryDirectory() as certs:
        serve(options, certs)
