"""The held-out loss, traffic and peak memory of examples/lora, on the real distilgpt2.

The clients are the 16 speakers who say the most, each cut to a few short rows. The simulation runs
with the first 4 in every round and with all 16, each in a process of its own, and is evaluated on
all 16. Then one speaker trains as a site, in another process and over mutual TLS.
"""

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from processes import measure
from workloads import peak_mib

import fedcontract as fc

EXAMPLE = Path(__file__).parents[1] / "examples/lora"
SPEAKERS, ROWS, HELD_OUT_ROWS, LENGTH, ROUNDS = 16, 8, 4, 32, 3


def clients_of(text, example, tokenizer):
    """The rows to train on and those that are held out, by speaker."""
    speeches = example["read_speeches"](text)
    most = sorted(speeches, key=lambda name: -sum(map(len, speeches[name])))[:SPEAKERS]
    parts = example["split"]({name: speeches[name] for name in most})
    return [
        {
            name: {key: x[:rows] for key, x in example["encode"](own, tokenizer, LENGTH).items()}
            for name, own in part.items()
        }
        for part, rows in zip(parts, (ROWS, HELD_OUT_ROWS), strict=True)
    ]


def train_at_a_site(process, rows, batch_size):
    with tempfile.TemporaryDirectory() as folder:
        authority, file = fc.deploy.Authority(Path(folder, "certs")), Path(folder, "rows.npz")
        np.savez(file, **rows)
        flags = ["--credentials", authority.issue_client("site"), "--data", file]
        flags += ["--batch-size", str(batch_size), "--work-dir", Path(folder, "work")]
        credentials = authority.issue_server(["127.0.0.1"])
        server = fc.deploy.Server("127.0.0.1:0", credentials=credentials, contracts=[process.next])
        command = [sys.executable, "-m", "fedcontract", "client", server.address, "--patience=60"]
        with subprocess.Popen([*command, *flags]), server:
            server.wait_for(1, timeout=600)
            return fc.simulation.train(process, server.clients, rounds=ROUNDS, progress=False)


def run(text, cohort):
    import torch

    sys.path.insert(0, str(EXAMPLE))
    example = runpy.run_path(str(EXAMPLE / "train.py"))
    # Each worker holds one batch's activations, so their number must not depend on the machine.
    fc.backends.native.set_local_execution_context(max_concurrent_computation_calls=2)
    torch.manual_seed(0)
    model, tokenizer = example["load"]("distilbert/distilgpt2")
    training, held_out = clients_of(text, example, tokenizer)
    (process, evaluation), batch_size = example["build"](model), example["BATCH_SIZE"]
    figures = {"cohort": cohort}
    if cohort == "site":
        history = train_at_a_site(process, next(iter(training.values())), batch_size)
    else:
        chosen = dict(list(training.items())[: int(cohort)])
        history = fc.simulation.train(
            process, chosen, rounds=ROUNDS, batch_size=batch_size, progress=False
        )
        figures["peak_mib"] = peak_mib()
        figures["held_out_loss"] = [
            round(float(example["loss_on"](held_out, evaluation, weights)), 3)
            for weights in (process.get_model_weights(process.initialize()), history.weights)
        ]
    figures["adapter_bytes"] = sum(x.nbytes for x in model.parameters() if x.requires_grad)
    for name in ("bytes_down", "bytes_up"):
        figures[f"{name}_per_client"] = [round(x.metrics[name] / len(x.clients)) for x in history]
    return figures


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", help="in which each speech starts with NAME:")
parser.add_argument("--only", choices=["4", "16", "site"], help="measure only this, here")
options = parser.parse_args()
if options.only:
    print(json.dumps(run(options.text, options.only)))
else:
    for cohort in ("4", "16", "site"):
        measure("lora.py", options.text, f"--only={cohort}")
