"""A server that stays up: studies side by side, their status, and stopping it."""

import contextlib
import signal
import subprocess
import sys
import threading

import grpc
import numpy as np
import pytest
from deploy import contracts
from deploy.support import eventually
from grpc_health.v1 import health_pb2, health_pb2_grpc

import fedcontract as fc


@pytest.fixture
def server(federation, tmp_path):
    return federation.serve(work_dir=tmp_path / "server", grace=0)


def connect(federation, **options):
    analyst = fc.deploy.connect(federation.server.address, insecure=True, **options)
    return federation.enter_context(analyst)


def states(server):
    return {client.id: client.state for client in server.status().clients}


def test_a_query_is_answered_while_the_same_sites_work_on_another_study(federation, tmp_path):
    may_go_on, at_work = threading.Event(), []

    @fc.python_computation(np.int64, result=np.int64, name="slow_double")
    def double(number):
        at_work.append(None)
        assert may_go_on.wait(60)
        return 2 * number

    @fc.federated_computation(contracts.clients(np.int64))
    def slow(numbers):
        return fc.federated_sum(fc.federated_map(double, numbers))

    policy = fc.audit.Policy(python_leaves=["slow_double"])
    server = federation.serve(work_dir=tmp_path, policy=policy)
    federation.join({"a": 2, "b": 3}, policy=policy)
    long_call = federation.threads.submit(slow, connect(federation, name="slow").clients)
    eventually(lambda: len(at_work) == 2 or (long_call.done() and long_call.result()))
    assert states(server) == {"a": "working", "b": "working"}

    assert contracts.total(connect(federation, name="quick").clients) == 5
    assert not long_call.done()
    may_go_on.set()
    assert long_call.result() == 10


def test_status_tells_each_kind_of_site_apart(federation, tmp_path):
    authority = fc.deploy.Authority(tmp_path / "certs")
    names = ["away", "fine", "picky", "revoked", "sound"]
    folders = {name: authority.issue_client(name) for name in names}
    authority.revoke("revoked")
    server = federation.serve(credentials=authority.issue_server(["127.0.0.1"]))
    for name, policy in [("fine", None), ("sound", None), ("picky", fc.audit.Policy(max_rounds=0))]:
        federation.join({name: 1}, credentials=folders[name], policy=policy)

    assert contracts.total(server.clients) == 2
    expected = ["away", "idle", "refusing", "revoked", "idle"]
    assert states(server) == dict(zip(names, expected, strict=True))
    assert "max_rounds" in server.status().clients[2].reason


def test_status_counts_a_resumed_training_from_its_first_round(federation, tmp_path):
    def train(rounds):
        server, seen = federation.serve(), []
        federation.join({"a": 1}, work_dir=tmp_path / "a")
        note = lambda _: seen.extend(server.status().studies)  # noqa: E731
        options = {"checkpoint_dir": tmp_path / "run", "on_start": note, "callbacks": [note]}
        fc.simulation.train(
            contracts.ledger(), server.clients, rounds=rounds, progress=False, **options
        )
        server.close()
        return [(study.round, study.target, study.metrics.get("added")) for study in seen]

    train(3)
    assert train(5) == [(3, 5, 3), (4, 5, 4), (5, 5, 5)]


def test_a_client_that_serves_one_study_at_a_time_is_told_to_upgrade(federation, server):
    with pytest.raises(grpc.RpcError, match="Upgrade fedcontract") as caught:
        federation.by_hand("old").listen()
    assert caught.value.code() is grpc.StatusCode.FAILED_PRECONDITION
    assert [(x.state, x.reason) for x in server.status().clients] == [("refusing", "must upgrade")]


def test_a_standing_server_dismisses_nobody(federation, server, tmp_path):
    site = federation.start("a", 1)
    server.wait_for(1)
    server.close()
    again = federation.serve(server.address, work_dir=tmp_path / "server")
    assert again.wait_for(1, timeout=60) == ["a"] and not site.done()


def test_a_servers_policy_must_be_one_that_it_can_apply(federation, tmp_path):
    with pytest.raises(ValueError, match="give a work_dir"):
        federation.serve(policy=fc.audit.Policy())
    with pytest.raises(ValueError, match="max_rounds"):
        federation.serve(policy=fc.audit.Policy(max_rounds=1), work_dir=tmp_path)


@pytest.fixture
def serve(federation, tmp_path):
    """Start `fedcontract serve`, and return the process and its address."""

    def start(*flags):
        line = ["-m", "fedcontract", "serve", *flags, "--insecure", "--address", "127.0.0.1:0"]
        process = federation.spawn(*line, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
        return process, process.stdout.readline().split()[-1]

    return start


needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="It has no SIGTERM to catch.")


@needs_signals
def test_serve_is_healthy_until_sigterm_stops_it_cleanly(serve):
    process, address = serve("--limit", "max_studies=1")
    with grpc.insecure_channel(address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(health).status == health_pb2.HealthCheckResponse.SERVING
        with fc.deploy.connect(address, insecure=True) as first:
            first.wait_for(0)
            with pytest.raises(fc.deploy.LimitReached, match="max_studies"):
                fc.deploy.connect(address, insecure=True).wait_for(0)
        process.send_signal(signal.SIGTERM)
        with contextlib.suppress(grpc.RpcError):  # The stream may end before the news is sent.
            assert next(health).status == health_pb2.HealthCheckResponse.NOT_SERVING
    assert process.wait(60) == 0


@needs_signals
def test_an_interrupted_training_leaves_the_weights_of_its_last_round(federation, serve, tmp_path):
    process, address = serve("deploy.contracts:ledger", "--rounds", "1000000", "--wait-for", "1")
    federation.start("a", 1, address)
    while not process.stdout.readline().startswith("Round 3"):
        assert process.poll() is None
    process.send_signal(signal.SIGTERM)
    printed = process.communicate(timeout=60)[0]

    (path,) = tmp_path.glob("weights*.npz")
    rounds = int(path.stem.removeprefix("weights-round-"))
    assert rounds >= 3 and np.load(path)["arr_0"] == rounds * (rounds + 1) // 2
    assert path.name in printed and process.returncode == 130
