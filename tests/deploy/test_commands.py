"""A federation run from a shell."""

import json
import subprocess

import numpy as np
from deploy.support import events, eventually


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
        "serve deploy.contracts:ledger --credentials certs/server --address 127.0.0.1:0 "
        "--rounds 2 --wait-for 2"
    )
    address = server.stdout.readline().split()[-1]
    np.savez(tmp_path / "a.npz", 1)
    (tmp_path / "site_b.py").write_text("def load():\n    return 10\n")
    (tmp_path / "policy.toml").write_text("max_rounds = 2\n")

    a = start(f"client {address} --credentials certs/clients/a --data a.npz --work-dir a")
    eventually(lambda: events(tmp_path / "a", "connected"))
    status = json.loads(output(start(f"status {address} --credentials certs/server --json")))
    assert [(x["id"], x["is_connected"]) for x in status["clients"]] == [("a", True)]
    b = start(
        f"client {address} --credentials certs/clients/b --loader site_b:load --policy policy.toml"
    )
    assert "Round 2: clients 2, failed 0" in output(server)
    assert (output(a), output(b)) == ("", "")
    assert len(events(tmp_path / "fedcontract-client-b", "round")) == 2
    assert np.load(tmp_path / "weights.npz")["arr_0"] == 11 * (1 + 2)


def test_a_slip_in_a_command_gets_advice_and_no_line_of_the_launcher(federation, tmp_path):
    def start(line):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return federation.spawn("-m", "fedcontract", *line.split(), cwd=tmp_path, **options)

    server = start("serve deploy.contracts:ledger --insecure --address 127.0.0.1:0 --rounds 1")
    address = server.stdout.readline().split()[-1]
    np.savez(tmp_path / "a.npz", 1)
    (tmp_path / "policy.toml").write_text("min_cohort = 2\n")
    client = f"client {address} --insecure --id a --data a.npz --patience 0"

    slip = start(f"{client} --x age").communicate(timeout=120)[1]
    assert slip == "fedcontract client: Give both x and y, or neither.\n"
    alone = start(f"{client} --policy policy.toml")
    assert "With --min-clients N" in server.communicate(timeout=120)[1]
    assert server.returncode == 1
    assert "Client 'a' is connected." in alone.communicate(timeout=120)[1]
