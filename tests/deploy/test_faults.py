"""Kills, cuts, stragglers and bad updates. Nothing is lost, and nothing counts twice."""

import itertools
import re
import subprocess
import threading
import time

import numpy as np
import pytest
from clocks import Clock
from deploy import contracts
from deploy.contracts import clients, server
from deploy.support import causes, events, eventually
from ports import free_address

import fedcontract as fc
from fedcontract.deploy import connection
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.serving import gathering


def left_out(federation):
    return {x.client: x.type for x in federation.server.status().incidents}


@pytest.fixture
def gate(tmp_path):
    (gate := tmp_path / "gate").touch()
    return gate


def start_round_with_one_at_work(federation, tmp_path, gate, **options):
    """The future of a sum over 1, 10 and a process that holds 100 behind a gate."""
    federation.join({"a": 1, "b": 10})
    process = federation.spawn_client("slow", 100, gate=gate, work_dir=tmp_path, **options)
    federation.server.wait_for(3, timeout=60)
    result = federation.threads.submit(contracts.total, federation.server.clients)
    eventually(lambda: events(tmp_path, "round"))
    return process, result


def test_the_round_goes_on_without_a_killed_client(federation, tmp_path, gate):
    federation.serve(grace=0.2)
    process, result = start_round_with_one_at_work(federation, tmp_path, gate)
    process.kill()
    assert result.result(30) == 11
    assert left_out(federation) == {"slow": "Disconnected"}


def test_a_killed_client_that_is_back_in_time_counts(federation, tmp_path, gate):
    federation.serve()
    process, result = start_round_with_one_at_work(federation, tmp_path, gate)
    process.kill()
    federation.spawn_client("slow", 100)
    assert (result.result(60), left_out(federation)) == (111, {})


def test_a_slow_client_is_not_a_dead_one(federation, tmp_path, gate):
    federation.serve(grace=0, limits=fc.deploy.Limits(keepalive_seconds=0.1))
    _, result = start_round_with_one_at_work(federation, tmp_path, gate, keepalive=0.1)
    time.sleep(1.5)
    gate.unlink()
    assert (result.result(30), left_out(federation)) == (111, {})
    assert not events(tmp_path, "disconnected")


def test_a_straggler_is_dropped_at_the_deadline_and_counts_in_the_next_round(
    federation, tmp_path, gate, monkeypatch
):
    server, clock = federation.serve(deadline=600), Clock(monkeypatch, gathering)
    _, result = start_round_with_one_at_work(federation, tmp_path, gate)
    eventually(lambda: sum(client.answers for client in server.status().clients) == 2)
    assert not result.done()
    clock.advance(600)
    assert (result.result(30), left_out(federation)) == (11, {"slow": "DeadlinePassed"})
    gate.unlink()
    assert eventually(lambda: events(tmp_path, "receipt"))[0]["verdict"] == "stale"
    assert contracts.total(federation.server.clients) == 111


def test_a_client_that_is_cut_off_at_work_reconnects_and_runs_once(federation, tmp_path, gate):
    federation.serve()
    relay = federation.relay()
    _, result = start_round_with_one_at_work(federation, tmp_path, gate, address=relay.address)
    relay.cut()
    eventually(lambda: len(events(tmp_path, "connected")) == 2)
    gate.unlink()
    assert (result.result(30), left_out(federation)) == (111, {})
    assert len(events(tmp_path, "round")) == 1


def test_an_upload_that_is_cut_off_is_sent_again(federation):
    total = fc.federated_computation(fc.federated_sum, clients((np.int64, [500_000])))
    federation.serve()
    relay = federation.relay()
    handles = federation.join({"a": np.arange(500_000)}, address=relay.address)
    relay.cut_after = 2_000_000
    np.testing.assert_array_equal(total(handles), np.arange(500_000))
    assert relay.cuts == 1 and relay.uploaded.tell() > 6_000_000


def test_a_killed_server_resumes_and_its_clients_have_the_state_that_matches(
    federation, tmp_path, monkeypatch
):
    monkeypatch.setattr(connection, "_LONGEST_PAUSE_SECONDS", 0.1)
    address, loads, may_finish = free_address(), itertools.count(), threading.Event()
    federation.callback(may_finish.set)
    command = ["-m", "fedcontract", "serve", "deploy.contracts:ledger", "--insecure"]
    command += ["--address", address, "--rounds", 40, "--wait-for", 3, "--quorum", 1]
    command += ["--checkpoint-dir", tmp_path / "run", "--output", tmp_path / "weights.npz"]

    def load():
        """However late a kill comes, the run has not ended."""
        assert next(loads) < 30 or may_finish.wait(120)
        return 1

    def spawn_b():
        return federation.spawn_client("b", 1000, address=address, work_dir=tmp_path / "b")

    a = federation.start("a", load, address, work_dir=tmp_path / "a")
    b, c = spawn_b(), federation.start("c", 1_000_000, address, work_dir=tmp_path / "c")
    for rounds in (3, 9, 17):
        serving = federation.spawn(*command, stdout=subprocess.DEVNULL)
        eventually(lambda least=rounds: len(events(tmp_path / "a", "sent")) >= least)
        serving.kill()
        assert serving.wait() != 0
        b.kill()
        b = spawn_b()
    may_finish.set()
    assert federation.spawn(*command, stdout=subprocess.DEVNULL).wait(120) == 0
    assert np.load(tmp_path / "weights.npz")["arr_0"] == 1_001_001 * sum(range(41))
    assert (a.result(30), b.wait(30), c.result(30)) == (None, 0, None)


def test_a_client_that_has_lost_its_state_says_so(federation):
    federation.serve()
    process, handles = contracts.ledger(), federation.join({"a": 1, "b": 1})
    states = process.next(0, handles, {"a": 0, "b": 0}).client_states
    federation.start("b", 1)
    eventually(lambda: process.next(0, handles, states).state == 2)
    assert causes(federation.server.clients.attendance().failures) == {"b": "StateError"}


def test_two_clients_cannot_keep_their_states_in_one_folder(federation, tmp_path):
    federation.serve()
    federation.join({"a": 1}, work_dir=tmp_path)
    with pytest.raises(ValueError, match="belongs to the client 'a'"):
        federation.start("b", 1, work_dir=tmp_path).result(30)


def round_with_one_by_hand(federation, computation, own):
    """The round stays open until the second client by hand has answered."""
    federation.serve(quorum=0.1)
    federation.join({"honest": own})
    odd, last = federation.by_hand("odd").listen(), federation.by_hand("last").listen()
    result = federation.threads.submit(computation, federation.server.clients)
    return odd, odd.task(), last, result


def test_a_repeated_update_counts_once(federation):
    odd, task, last, result = round_with_one_by_hand(federation, contracts.total, 1)
    verdicts = federation.threads.map(lambda _: odd.submit(task.id, np.int64(10))[0], range(4))
    assert sorted(verdicts) == ["REPEATED"] * 3 + ["TAKEN"]
    last.submit(last.task().id, np.int64(100))
    assert result.result(30) == 111


def test_an_update_for_another_round_or_client_is_refused_and_attributed(federation):
    odd, task, last, result = round_with_one_by_hand(federation, contracts.total, 1)
    others = last.task()
    assert [odd.submit(x, np.int64(7))[0] for x in ("old", others.id)] == ["STALE", "STALE"]
    odd.submit(task.id, np.int64(10))
    last.submit(others.id, np.int64(100))
    assert (result.result(30), left_out(federation)) == (111, {"odd": "UpdateRefused"})


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        ([np.int32(5), np.float64(1)], "Expected type float32 but got int32"),
        ([np.ones(10**4, np.float32), np.float64(1)], "more than 16 bytes"),
        ([np.float32(5)], "ends before"),
        ([np.float32(5), np.float64(-1)], "weight .* is -1"),
        ([np.float32(5), np.float64(np.inf)], "weight .* is inf"),
        ([np.float32(5), np.float64(np.nan)], "weight .* is nan"),
    ],
)
def test_a_bad_update_is_refused_and_attributed(federation, update, reason):
    odd, task, last, result = round_with_one_by_hand(federation, contracts.weighted_mean, (2, 1))
    assert odd.submit(task.id, *update)[0] == "REFUSED"
    last.submit(last.task().id, np.float32(12), np.float64(3))
    assert result.result(30) == (2 + 12) / (1 + 3)
    (incident,) = federation.server.status().incidents
    assert incident.client == "odd" and re.search(reason, incident.message)


def test_the_weight_of_a_mean_factory_is_checked_too(federation):
    mean = fc.aggregators.MeanFactory().create(*[fc.TensorType(np.float32)] * 2)
    federation.serve()
    handles = federation.join({"a": (2, 1), "b": (100, -0.5)})
    assert mean.next(mean.initialize(), handles, handles).result == 2


def test_a_client_that_drops_between_two_stages_is_in_neither(federation):
    federation.serve(grace=0)
    federation.join({"a": 1.0, "b": 3.0})
    odd = federation.by_hand("odd").listen()
    result = federation.threads.submit(contracts.variance, federation.server.clients)
    value, counts = np.float64(1000), [np.float64(1)] * 2
    assert odd.submit(odd.task().id, value, *counts)[0] == "TAKEN"
    assert odd.task().work.exchange.index == 1
    odd.connection.close()
    assert result.result(30) == np.var([1, 3])


def test_a_call_with_noise_does_not_start_again(federation):
    @fc.federated_computation(clients(np.float32))
    def noisy(values):
        total = fc.federated_sum(values)
        total = fc.federated_map(lambda a, b: a + b, (total, fc.federated_noise(total)))

        def second(value, total):
            return fc.arrays.require(value > 0, total, "drops out")

        return fc.federated_sum(fc.federated_map(second, (values, fc.federated_broadcast(total))))

    federation.serve()
    with pytest.raises(fc.deploy.QuorumError, match="does not start again"):
        noisy(federation.join({"a": 1.0, "b": 1.0, "c": -1.0}))


def test_below_the_quorum_a_round_has_no_result(federation):
    federation.serve(quorum=0.6)
    federation.join({"a": 1, "b": 0.5, "c": 0.5})
    run = contracts.ledger(), federation.server.clients
    with pytest.raises(fc.deploy.QuorumError, match=r"Only 1 of 3 .* quorum is 2") as caught:
        fc.simulation.train(*run, rounds=1, progress=False)
    assert list(caught.value.failures) == ["b", "c"]
    history = fc.simulation.train(*run, rounds=2, raise_if_all_fail=False, progress=False)
    assert (history.state, len(history.failures), history.client_states) == (0, 4, {})


def test_a_dropped_client_is_missing_from_values_at_the_clients(federation):
    shifted = fc.federated_computation(
        lambda x, own: fc.federated_map(lambda a, b: a + b, (fc.federated_broadcast(x), own)),
        server(np.int64),
        clients(np.int64),
    )
    federation.serve()
    handles = federation.join({"a": 0.5, "b": 2}, policy=fc.audit.Policy.open())
    assert shifted(10, handles) == {"b": 12}


def test_requests_and_clients_past_their_limits_are_refused(federation):
    federation.serve(limits=fc.deploy.Limits(requests_per_second=0.01, max_clients=2))
    listening = federation.by_hand("chatty").listen()
    chatty = listening.connection
    for _ in range(3):
        chatty.call("Describe", pb.Nothing())
    with pytest.raises(ConnectionError, match=r"0\.01 requests a second"):
        chatty.retrying(lambda: chatty.call("Describe", pb.Nothing()))
    federation.join({"second": 1})
    with pytest.raises(ConnectionError, match="at most 2 clients"):
        federation.start("third", 1, patience=0).result(30)


def test_a_client_gives_up_when_its_patience_ends(federation):
    federation.serve().close()
    with pytest.raises(ConnectionError, match="Cannot reach 127"):
        federation.start("a", 1, patience=0.3).result(30)


def test_a_script_that_leaves_its_server_open_ends_and_its_clients_wait(federation):
    script = """
import fedcontract as fc
server = fc.deploy.Server("127.0.0.1:0", insecure=True)
print(server.address, flush=True)
server.wait_for(1)
"""
    process = federation.spawn("-c", script, stdout=subprocess.PIPE, text=True)
    client = federation.start("a", 1, address=process.stdout.readline().strip())
    assert process.wait(30) == 0 and not client.done()


def test_a_port_that_is_taken_is_an_error(federation):
    with pytest.raises(OSError, match="port is taken"):
        fc.deploy.Server(federation.serve().address, insecure=True)
