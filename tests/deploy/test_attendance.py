"""No result leaves a site out in silence."""

import argparse
import contextlib
import io
import subprocess
import tempfile
import threading
import types

import numpy as np
import private_sums
import pytest
from clocks import Clock
from deploy import contracts
from deploy.contracts import clients
from deploy.support import causes, eventually

import fedcontract as fc
from fedcontract.cli import absences, serve
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.serving import roster
from fedcontract.simulation.history import History, Round

REFUSING = {"policy": fc.audit.Policy(hashes=["0" * 64])}


def train(data, rounds=1, **options):
    return fc.simulation.train(contracts.ledger(), data, rounds=rounds, progress=False, **options)


def join_for_a_while(federation, client, data, **options):
    """A function that ends the client, and returns once the server has seen it go."""
    stop = threading.Event()
    federation.callback(stop.set)
    federation.join({client: data}, stop=stop, **options)
    return lambda: (stop.set(), eventually(lambda: client not in federation.server.clients))


@pytest.fixture
def enrolled(federation, authority):
    """Starts a server that has enrolled these sites, and gives each one's credentials."""

    def enrolled(sites, **options):
        own = {site: {"credentials": authority.issue_client(site)} for site in sites}
        credentials = authority.issue_server(["127.0.0.1"])
        federation.serve(credentials=credentials, **{"quorum": None} | options)
        return own

    return enrolled


@pytest.mark.parametrize(("data", "options"), [(0.5, {}), (16_523, REFUSING)])
def test_a_direct_call_raises_where_train_goes_on(federation, data, options):
    everyone = federation.serve(quorum=None).clients
    federation.join({"a": 32_000, "b": 707})
    federation.join({"c": data}, **options)
    for handles in (everyone, everyone.of(["a", "b", "c"])):
        with pytest.raises(fc.framework.ClientError, match="only 2 of 3") as caught:
            contracts.total(handles)
        assert list(caught.value.failures) == ["c"]
        history = train(handles)
        assert (history.state, [x.client_id for x in history.failures]) == (32_707, ["c"])
        with pytest.raises(fc.framework.ClientError, match="'c'"):
            contracts.ledger().next(0, handles, dict.fromkeys("abc", 0))
    assert contracts.total(everyone.of(["a", "b"])) == 32_707


def test_a_round_keeps_the_servers_quorum_however_the_handles_come(federation):
    everyone = federation.serve(quorum=0.9).clients
    federation.join({"a": 1, "b": 2, "c": 0.5})
    handles = everyone.of(["a", "b", "c"])
    for data in (handles, types.MappingProxyType(handles), handles | {"a": 1}):
        with pytest.raises(fc.deploy.QuorumError, match="2 of 3"):
            train(data)


def test_a_private_run_refuses_handles_that_it_has_taken_for_simulated_data(federation):
    everyone = federation.serve().clients
    federation.join(private_sums.population(2))
    with pytest.raises(TypeError, match=r"dict\(client_data\)"):
        private_sums.sums(private_sums.process(2), types.MappingProxyType(everyone), rounds=1)
    assert federation.server.status().rounds_started == 0


@pytest.mark.parametrize("quorum", [None, 0.5, 0.25])
def test_a_call_on_all_sites_counts_those_that_are_not_there(federation, enrolled, quorum):
    own = enrolled("abcd", contracts=[contracts.total], grace=0, quorum=quorum)
    everyone = federation.server.clients
    federation.join({"a": 1}, **own["a"])
    join_for_a_while(federation, "b", 10, **own["b"])()
    assert federation.start("c", 100, **own["c"], **REFUSING).exception(30)
    assert everyone.absent() == {
        "b": "left",
        "c": "refused by the rule hashes",
        "d": "never connected",
    }
    if quorum == 0.25:
        assert contracts.total(everyone) == 1
    else:
        with pytest.raises(fc.deploy.QuorumError, match="1 of 4"):
            contracts.total(everyone)
        assert federation.server.status().rounds_started == 0
    assert list(everyone.attendance().failures) == ["b", "c", "d"]
    assert contracts.total(everyone.sample(1)) == 1


def test_a_call_on_all_sites_waits_for_one_that_has_just_left(federation):
    everyone = federation.serve(quorum=None).clients
    with pytest.raises(fc.deploy.QuorumError, match="No client is connected"):
        contracts.total(everyone)
    with pytest.raises(ValueError, match="min_clients"):
        train(everyone)
    federation.join({"a": 1})
    join_for_a_while(federation, "b", 10)()
    result = federation.threads.submit(contracts.total, everyone)
    federation.until_it_waits()
    federation.start("b", 10)
    assert result.result(30) == 11


def test_train_waits_for_every_site_that_is_not_revoked(federation, enrolled, authority, caplog):
    own = enrolled("abcd", contracts=[contracts.ledger().next], grace=0)
    history = federation.threads.submit(train, federation.server.clients)
    federation.join({"a": 1}, **own["a"])
    federation.join({"b": 10}, **own["b"])
    assert federation.start("d", 1000, **own["d"], **REFUSING).exception(30)
    assert "Client 'd' cannot take part. Refused by the rule hashes" in caplog.text
    eventually(lambda: "'c' (never connected), 'd' (refused by the rule hashes)" in caplog.text)
    federation.join({"c": 100}, **own["c"])
    authority.revoke("d")
    assert (history.result(30).state, history.result()[0].absent) == (111, {})


def test_with_a_minimum_the_other_sites_still_get_their_grace(federation, enrolled, monkeypatch):
    own, clock = enrolled("abcd", min_clients=2, grace=600), Clock(monkeypatch, roster)
    federation.join({"a": 1}, **own["a"])
    federation.join({"b": 10}, **own["b"])
    history = federation.threads.submit(train, federation.server.clients)
    federation.until_it_waits()
    federation.join({"c": 100}, **own["c"])
    assert not history.done()
    clock.advance(600)
    assert (history.result(30).state, history.result()[0].absent) == (111, {"d": "never connected"})


def test_a_run_goes_on_without_a_site_that_left_but_waits_for_its_quorum(federation):
    everyone = federation.serve(quorum=None, grace=0).clients
    federation.join({"a": 1})
    leaving = [join_for_a_while(federation, site, 0) for site in "bc"]
    after = lambda history: leaving and leaving.pop()() and None  # noqa: E731
    history = federation.threads.submit(train, everyone, 3, callbacks=[after])
    eventually(lambda: len(everyone) == 1)
    federation.until_it_waits()
    federation.start("d", 0)
    assert [(x.clients, x.absent) for x in history.result(30)] == [
        (("a", "b", "c"), {}),
        (("a", "b"), {"c": "left"}),
        (("a", "d"), {"b": "left", "c": "left"}),
    ]


def test_a_resumed_study_expects_its_sites_without_a_list(federation, tmp_path):
    # It is private, so its rounds name no site.
    data, process = private_sums.population(3), private_sums.process(3)
    *early, late = data

    def resume(rounds, **options):
        options |= {"rounds": rounds, "checkpoint_dir": tmp_path, "progress": False}
        return fc.simulation.train(process, federation.server.clients, **options)

    federation.serve(min_clients=2)
    federation.join(data)
    resume(1)

    federation.serve(min_clients=2)
    federation.join({site: data[site] for site in early})
    waiting = federation.threads.submit(resume, 2)
    eventually(lambda: late in federation.server.clients.absent())
    federation.join({late: data[late]})
    assert waiting.result(30)[-1].absent == {}

    for rounds, options, absent in (
        (3, {}, {late: "not back since the restart"}),
        (4, {}, {late: "not back since the restart"}),
        (5, {"allow_changes": ["client_data"]}, {}),
    ):
        federation.serve(min_clients=2, grace=0)
        federation.join({site: data[site] for site in early})
        assert resume(rounds, **options)[-1].absent == absent


def test_a_list_of_handles_is_refused_by_name(federation):
    federation.serve()
    with pytest.raises(TypeError, match="does not say whose they are"):
        contracts.total(list(federation.join({"a": 1}).values()))


def test_a_site_that_refuses_its_rounds_is_not_one_of_the_minimum(federation):
    everyone = federation.serve(min_clients=2).clients
    federation.join({"a": 1})
    federation.join({"b": 10}, **REFUSING)
    with pytest.raises(fc.deploy.QuorumError, match=r"needs 2 .* has 1.*'b'.*rule hashes"):
        train(everyone)
    federation.join({"c": 100})
    assert train(everyone).state == 101


def test_serve_says_who_is_missing_and_why(federation, authority, tmp_path):
    own = {site: {"credentials": authority.issue_client(site)} for site in "abcde"}
    command = ["-m", "fedcontract", "serve", "deploy.contracts:ledger", "--rounds", 2]
    command += ["--credentials", authority.issue_server(["127.0.0.1"]), "--address", "127.0.0.1:0"]
    command += ["--min-clients", 3, "--grace", 0]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    server = federation.spawn(*command, cwd=tmp_path, **pipes)
    address = server.stdout.readline().split()[-1]
    assert federation.start("d", 1, address, **own["d"], **REFUSING).exception(30)
    federation.start("a", 1, address, **own["a"])
    federation.start("b", 10, address, **own["b"])
    federation.start("c", iter([100, 100]).__next__, address, **own["c"])
    printed, warned = server.communicate(timeout=120)
    absent = "'d' (refused by the rule hashes), 'e' (never connected)"
    assert printed.splitlines()[:-1] == [
        f"Round 1: clients 3, failed 0. Missing: {absent}",
        f"Round 2: clients 2, failed 1. Missing: 'c' (failed with StopIteration), {absent}",
        "'c' is missing from 1 of 2 rounds: failed with StopIteration (1)",
        "'d' is missing from 2 of 2 rounds: refused by the rule hashes (2)",
        "'e' is missing from 2 of 2 rounds: never connected (2)",
    ]
    assert "Client 'd' cannot take part" in warned


def test_a_copy_of_the_roster_is_the_whole_roster(federation, enrolled):
    pair = fc.federated_computation(
        lambda _, own: fc.federated_sum(own), clients(np.int64), clients(np.int64)
    )
    own = enrolled("abc", grace=0)
    everyone = federation.server.clients
    with pytest.raises(fc.deploy.QuorumError, match="No client is connected"):
        everyone.sample(1)
    federation.join({"a": 1}, **own["a"])
    federation.join({"b": 10}, **own["b"])
    for copy in (dict(everyone), {x: everyone[x] for x in everyone}, everyone.sample(3)):
        with pytest.raises(fc.deploy.QuorumError, match=r"2 of 3.*'c'"):
            contracts.total(copy)
    with pytest.raises(fc.deploy.QuorumError, match="2 of 3"):
        pair(dict.fromkeys(everyone, 0), everyone)
    assert contracts.total(everyone.of(everyone)) == contracts.total(everyone.sample(2)) == 11
    assert contracts.total({"a": everyone["a"]}) == 1
    assert (train(dict(everyone)).state, train(dict(everyone)).failures) == (11, [])
    assert "c       away" in str(federation.server.status())


@pytest.mark.parametrize("is_within_a_round", [False, True])
def test_a_revoked_site_stays_on_record_and_holds_nothing_up(
    federation, enrolled, authority, is_within_a_round
):
    def load():
        if is_within_a_round:
            authority.revoke("b")
            eventually(lambda: "b" not in everyone)
        return 10

    own = enrolled("ab", quorum=1 if is_within_a_round else None, grace=600)
    everyone = federation.server.clients
    federation.join({"a": 1}, **own["a"])
    federation.join({"b": load}, **own["b"])
    after = lambda history: len(history) == 1 and not is_within_a_round and authority.revoke("b")  # noqa: E731
    history = federation.threads.submit(train, everyone, 3, callbacks=[after]).result(30)
    assert [x.absent for x in history] == [{}, {"b": "revoked"}, {"b": "revoked"}]
    assert absences.summary_of(history).endswith(f"rounds: revoked ({2 + is_within_a_round})")
    assert contracts.total(everyone) == 1


def test_the_sites_that_a_process_leaves_out_are_missing_too():
    named = {
        "non_finite_clients": ["a"],
        "outlier_clients": ["b"],
        "eval/non_finite_clients": ["c"],
    }
    history = History(
        [Round(1, named), Round(2, {"non_finite_count": 2, "eval/non_finite_count": 0})]
    )
    assert list(map(absences.missing_from, history)) == [
        "'c' (evaluation not finite), 'b' (outlier), 'a' (update not finite)",
        "2 unnamed (update not finite)",
    ]
    assert absences.summary_of(history).splitlines()[2:] == [
        "'c' is missing from 1 of 2 rounds: evaluation not finite (1)",
        "At least one unnamed site is missing from 1 of 2 rounds: update not finite (1)",
    ]


def test_a_site_that_cannot_read_the_contract_may_be_older(federation, caplog):
    everyone = federation.serve().clients
    federation.by_hand("a").connection.call("Decline", pb.Failure(rule="format"))
    assert "may be older" in everyone.absent()["a"] and "may be older" in caplog.text


def test_a_site_vets_again_only_when_a_new_server_has_other_contracts(federation):
    def restart(contract):
        federation.server.close(dismiss=False)
        return federation.serve(federation.server.address, contracts=[contract])

    loads = []
    federation.serve(contracts=[contracts.total])
    small = fc.audit.Policy(max_upload_bytes=8)
    end = federation.start("a", lambda: loads.append(1) or 1, policy=small)
    federation.server.wait_for(1, timeout=30)
    restart(contracts.total).wait_for(1, timeout=30)
    assert len(loads) == 1
    restart(fc.federated_computation(fc.federated_sum, clients(np.int32))).wait_for(1, timeout=30)
    assert len(loads) == 2
    everyone = restart(contracts.secure_total).clients
    assert "max_upload_bytes" in str(end.exception(30))
    assert everyone.absent() == {"a": "refused by the rule max_upload_bytes"}


def test_serve_resumes_after_a_lost_quorum_and_ends_when_it_is_done(federation, tmp_path):
    def run(*data):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            ended = federation.threads.submit(serve.run, parser.parse_args(line))
            for own in data:
                address = eventually(lambda: printed.getvalue().split())[2]
                federation.start("a", own, address, patience=0)
            ended.result(30)

    serve.configure(parser := argparse.ArgumentParser())
    line = ["deploy.contracts:ledger", "--insecure", "--address=127.0.0.1:0", "--rounds=1"]
    line += ["--wait-for=1", "--grace=0.2", f"--checkpoint-dir={tmp_path / 'run'}"]
    line += [f"--output={(weights := tmp_path / 'weights.npz')}"]
    with pytest.raises(ConnectionError, match=r"(?s)--quorum.*The same command resumes"):
        run(iter([7]).__next__)
    run(7)
    weights.unlink()
    run()
    assert np.load(weights)["arr_0"] == 7


def test_a_site_outlasts_a_temporary_file_that_fails_at_the_server(
    federation, tmp_path, monkeypatch
):
    total = fc.federated_computation(fc.federated_sum, clients((np.int64, [50_000])))
    everyone = federation.serve(quorum=None).clients
    federation.join({"a": np.arange(50_000)})
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path / "gone"))
    with pytest.raises(OSError, match=r"Cannot keep large arrays in .*gone"):
        total(everyone)
    folder.mkdir()
    np.testing.assert_array_equal(total(everyone), np.arange(50_000))
    assert causes(everyone.attendance().failures) == {}
