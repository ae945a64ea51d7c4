"""Three clinics train one model over mutual TLS, each in a process of its own with its own table.

This process is the server. It then simulates the same run, which a real one could not do.
`docs/guides/deployment.md` takes `build` to three machines.

Ends with: The weights equal the simulation's.
"""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np

import fedcontract as fc

CLINICS, ROUNDS, BATCH_SIZE = ["north", "south", "west"], 10, 16


def model_fn():
    return keras.Sequential([keras.Input([2]), keras.layers.Dense(2, "softmax")])


def build():
    optimizer = fc.learning.optimizers.build_sgdm(0.1)
    return fc.learning.algorithms.build_weighted_fed_avg(model_fn, optimizer)


def synthetic_table(clinic):
    """Standardised age and pressure, and whether the patient is ill. The clinics differ in age."""
    number = CLINICS.index(clinic)
    random = np.random.default_rng(number)
    features = random.normal([number - 1, 0], size=(100 + 50 * number, 2)).round(3)
    return features.astype(np.float32), (features @ [1, 2] > 0).astype(np.int32)


def start_client(clinic, address, authority, folder):
    table, columns = folder / f"{clinic}.csv", np.column_stack(synthetic_table(clinic))
    np.savetxt(table, columns, "%g", ",", header="age,pressure,ill", comments="")
    command = [sys.executable, "-m", "fedcontract", "client", address]
    command += ["--credentials", authority.issue_client(clinic), "--work-dir", folder / clinic]
    command += ["--data", table, "--x", "age", "pressure", "--y", "ill"]
    return subprocess.Popen([*command, "--batch-size", str(BATCH_SIZE), "--no-shuffle"])


def deploy(process, folder):
    authority = fc.deploy.Authority(folder / "certs")
    credentials = authority.issue_server(["127.0.0.1"])
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            fc.deploy.Server("127.0.0.1:0", credentials=credentials, contracts=[process.next])
        )
        for clinic in CLINICS:
            client = stack.enter_context(start_client(clinic, server.address, authority, folder))
            stack.callback(client.terminate)
        server.wait_for(CLINICS, timeout=300)
        history = fc.simulation.train(process, server.clients, rounds=ROUNDS, progress=False)
        print(server.status())
    return history


def simulate(process):
    data = {name: fc.simulation.batches(synthetic_table(name), BATCH_SIZE) for name in CLINICS}
    return fc.simulation.train(process, data, rounds=ROUNDS, progress=False)


if __name__ == "__main__":
    fed_avg = build()
    with tempfile.TemporaryDirectory() as scratch:
        deployed = deploy(fed_avg, Path(scratch))
    losses = deployed.series("train/loss")
    print(f"\nThe loss fell from {losses[1]:.3f} to {losses[ROUNDS]:.3f}.")
    fc.testing.assert_values_close(deployed.weights, simulate(fed_avg).weights, rtol=1e-5)
    print("The weights equal the simulation's.")
