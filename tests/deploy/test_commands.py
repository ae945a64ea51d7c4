"""A federation run from a shell."""

import json
import subprocess

import numpy as np
from deploy.support import events, eventually

STUDIES = """
import numpy as np
import fedcontract as fc
from fedcontract.learning.templates import LearningProcess, LearningProcessOutput

def study(rate):
    def add(total, numbers):
        step = fc.federated_sum(fc.federated_map(lambda x: rate * x, numbers))
        return LearningProcessOutput(fc.federated_map(lambda a, b: a + b, (total, step)), total)

    return LearningProcess(
        fc.federated_computation(lambda: fc.federated_value(0.0, fc.SERVER)),
        fc.federated_computation(
            add, fc.FederatedType(np.float32, fc.SERVER), fc.FederatedType(np.float32, fc.CLIENTS)
        ),
        fc.federated_computation(lambda total: total, np.float32),
        fc.federated_computation(lambda _, total: total, np.float32, np.float32),
        settings={"rate": rate},
    )

slow, fast = study(0.25), study(0.5)
"""


def test_certs_serve_client_and_status_together(federation, tmp_path):
    def start(line):
        options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
        return federation.spawn("-m", "fedcontract", *line.split(), **options)

    def output(process):
        printed = process.communicate(timeout=120)[0]
        assert process.returncode == 0
        return printed

    output(start("certs certs --server 127.0.0.1 --client a b"))
    server = start(
        "serve deploy.contracts:ledger --credentials certs/server --address 127.0.0.1:0 --rounds 2"
    )
    address = server.stdout.readline().split()[-1]
    np.savez(tmp_path / "a.npz", 1)
    (tmp_path / "site_b.py").write_text("def load():\n    return 10\n")
    (tmp_path / "policy.toml").write_text("max_rounds = 2\n")

    a = start(f"client {address} --credentials certs/clients/a --data a.npz")
    eventually(lambda: events(tmp_path / "fedcontract-client-a", "connected"))
    status = json.loads(output(start(f"status {address} --credentials certs/server --json")))
    assert [(x["id"], x["is_connected"]) for x in status["clients"]] == [("a", True), ("b", False)]
    b = start(
        f"client {address} --credentials certs/clients/b --loader site_b:load "
        "--policy policy.toml --work-dir b"
    )
    assert "Round 2: clients 2, failed 0" in output(server)
    assert (output(a), output(b)) == ("", "")
    assert len(events(tmp_path / "b", "round")) == 2
    assert np.load(tmp_path / "weights.npz")["arr_0"] == 11 * (1 + 2)


def test_a_slip_in_a_command_gets_advice_and_no_line_of_the_launcher(federation, tmp_path):
    def start(line):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return federation.spawn("-m", "fedcontract", *line.split(), cwd=tmp_path, **options)

    serve = "serve deploy.contracts:ledger --insecure --address 127.0.0.1:0 --rounds 1"
    unsure = start(serve)
    assert "--wait-for N" in unsure.communicate(timeout=120)[1] and unsure.returncode == 1
    server = start(f"{serve} --wait-for 1")
    address = server.stdout.readline().split()[-1]
    np.savez(tmp_path / "a.npz", 1)
    (tmp_path / "policy.toml").write_text("min_cohort = 2\n")
    client = f"client {address} --insecure --id a --data a.npz --patience 0"

    slip = start(f"{client} --x age").communicate(timeout=120)[1]
    assert slip == "fedcontract client: Give both x and y, or neither.\n"
    alone = start(f"{client} --policy policy.toml")
    advice = server.communicate(timeout=120)[1]
    assert "--quorum" in advice and "--min-clients" not in advice
    assert server.returncode == 1
    assert "Client 'a' is connected." in alone.communicate(timeout=120)[1]


def test_serve_refuses_the_folder_of_another_study(federation, tmp_path):
    def serve(study, *flags):
        line = f"serve {study} --insecure --address 127.0.0.1:0 --checkpoint-dir run --wait-for 1"
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        server = federation.spawn(
            "-m", "fedcontract", *line.split(), *flags, cwd=tmp_path, **options
        )
        if listening := server.stdout.readline():
            federation.start("a", 8.0, listening.split()[-1])
        complaint = server.communicate(timeout=120)[1]
        return server.returncode, complaint

    (tmp_path / "studies.py").write_text(STUDIES)
    assert serve("studies:slow", "--rounds", "1")[0] == 0
    status, complaint = serve("studies:fast", "--rounds", "1", "--output", "fast.npz")
    assert status == 1 and "process.rate is 0.25 there and 0.5 here" in complaint
    assert not (tmp_path / "fast.npz").exists()
    assert serve("studies:fast", "--rounds", "2", "--allow-changes", "process")[0] == 0
    assert np.load(tmp_path / "weights.npz")["arr_0"] == 8 * (0.25 + 0.5)
