"""An analyst's connection under breaks, restarts, limits and malformed requests."""

import _thread
import hashlib
import signal
import threading
import time

import numpy as np
import pytest
from deploy import contracts
from deploy.consortium import Consortium
from deploy.support import events, eventually

import fedcontract as fc
from fedcontract.deploy import analysts_pb2 as pb
from fedcontract.deploy.analysts import dialogue
from fedcontract.deploy.analysts.errors import from_message
from fedcontract.deploy.analysts.link import SERVICE
from fedcontract.deploy.connection import Connection
from fedcontract.ir import files

FILE = files.write(contracts.total.body).SerializeToString()


class Gate:
    """A site's data, which can be made to keep a call waiting."""

    def __init__(self):
        self.is_open, self.is_reached = threading.Event(), threading.Event()
        self.is_open.set()

    def __call__(self):
        self.is_reached.set()
        assert self.is_open.wait(60)
        return 10

    def when_reached(self, action):
        self.is_open.clear()
        self.is_reached.clear()
        threading.Thread(target=lambda: self.is_reached.wait(60) and action()).start()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    limits = fc.deploy.Limits(
        max_analyst_connections=2, max_contract_bytes=50_000, max_payload_bytes=1000, max_clients=9
    )
    with Consortium(tmp_path_factory.mktemp("faults"), limits=limits) as consortium:
        consortium.gate = Gate()
        consortium.enrol({"a": 1, "b": consortium.gate})
        yield consortium


@pytest.fixture
def consortium(shared):
    yield shared
    shared.gate.is_open.set()


def is_idle(consortium):
    return consortium.studies()["notebook"].state == "idle"


def test_ctrl_c_cancels_the_call_and_leaves_the_connection_usable(consortium, request):
    # A process that was started in the background ignores the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with consortium.connect() as far:
        consortium.gate.when_reached(_thread.interrupt_main)
        with pytest.raises(KeyboardInterrupt):
            contracts.total(far.clients)
        eventually(lambda: is_idle(consortium))
        consortium.gate.is_open.set()
        assert contracts.total(far.clients) == 11


def test_a_call_that_is_cut_off_is_cancelled_and_not_repeated(consortium):
    relay, rounds = consortium.relay(), lambda: len(events(consortium.folder / "b", "round"))
    with consortium.connect(address=relay.address) as far:
        assert contracts.total(far.clients) == 11
        relay.cut()
        assert contracts.total(far.clients) == 11
        before = rounds()
        consortium.gate.when_reached(relay.cut)
        with pytest.raises(ConnectionError, match=r"(?s)broke during a call.*not repeated"):
            contracts.total(far.clients)
        eventually(lambda: is_idle(consortium))
        consortium.gate.is_open.set()
        assert contracts.total(far.clients) == 11
        assert rounds() == before + 2


def test_a_training_goes_on_under_its_id_after_the_server_restarts(consortium):
    ids = []

    def restart(history):
        ids.append(consortium.studies()["notebook"].id)
        if len(history) == 1:
            consortium.restart()

    with consortium.connect() as far:
        options = {"rounds": 3, "callbacks": [restart], "progress": False}
        assert fc.simulation.train(contracts.ledger(), far.clients, **options).state == 66
    assert len(ids) == 3 and len(set(ids)) == 1


def test_with_no_list_of_sites_a_call_after_a_restart_still_needs_them_all(federation, tmp_path):
    address, leave = federation.serve(work_dir=tmp_path).address, threading.Event()
    federation.callback(leave.set)
    federation.join({"a": 1, "b": 10})
    federation.join({"slow": 100}, stop=leave)
    with fc.deploy.connect(address, insecure=True) as far:
        assert contracts.total(far.clients) == 111
        leave.set()
        eventually(lambda: "slow" not in federation.server.clients)
        federation.server.close()
        federation.serve(address, work_dir=tmp_path, grace=0).wait_for(2)
        with pytest.raises(fc.deploy.QuorumError, match=r"(?s)only 2 of 3.*not back since"):
            contracts.total(far.clients)


def test_the_analyst_sees_what_the_server_waits_for(consortium, caplog, monkeypatch):
    monkeypatch.setattr(dialogue, "_TICK_SECONDS", 0.01)
    line = "The server is waiting for 'late' (never connected)."
    with consortium.connect() as far:
        consortium.threads.submit(far.wait_for, ["late"])
        eventually(lambda: line in caplog.messages)
        time.sleep(0.1)  # It would be told again at each tick.
        assert caplog.messages.count(line) == 1
    eventually(lambda: not consortium.studies())


def test_a_study_that_is_stopped_stays_so_and_frees_its_place(consortium):
    with consortium.connect() as far:
        credentials = consortium.authority.issue_operator("olga")
        operator = fc.deploy.Studies(consortium.server.address, credentials=credentials)
        consortium.gate.when_reached(lambda: operator.get("notebook").stop())
        for _ in range(2):
            with pytest.raises(fc.deploy.StudyStopped, match="by the operator 'olga'"):
                contracts.total(far.clients)
            eventually(lambda: not consortium.studies())
    with pytest.raises(RuntimeError, match="connection is closed"):
        contracts.total(far.clients)


def test_an_abandoned_study_is_closed_and_opens_again_when_it_is_used(tmp_path):
    with Consortium(tmp_path, limits=fc.deploy.Limits(max_idle_seconds=0.05)) as consortium:
        consortium.enrol({"a": 1, "b": 10})
        far, ledger, states = consortium.connect(), contracts.ledger(), {"a": 0, "b": 0}
        for count in (1, 2):
            output = ledger.next(0, far.clients, states)
            assert output.state == 11 * count
            states = output.client_states
            eventually(lambda: not consortium.studies())


def test_revoking_an_analyst_ends_a_wait(consortium, monkeypatch):
    monkeypatch.setattr(dialogue, "_TICK_SECONDS", 0.01)
    with consortium.connect("gone") as far:
        waiting = consortium.threads.submit(far.wait_for, 3)
        eventually(consortium.studies)
        consortium.authority.revoke("gone")
        with pytest.raises(PermissionError, match="revoked"):
            waiting.result(60)
        consortium.restart()
        consortium.server.wait_for(2)


def test_an_analysts_connections_are_limited_and_leave_room_for_others(consortium):
    with consortium.connect(name="x") as x, consortium.connect(name="y") as y:
        assert len(x.clients) == len(y.clients) == 2
        with consortium.connect() as third, consortium.connect("bob") as other:
            with pytest.raises(fc.deploy.LimitReached, match=r"2 open connections.*'x', 'y'"):
                len(third.clients)
            assert len(other.clients) == 2
            y.close()
            assert len(third.clients) == 2


def test_a_server_of_one_study_and_a_sites_certificate_are_named(consortium, federation):
    with pytest.raises(ConnectionError, match="takes no analysts"):
        fc.deploy.connect(federation.serve().address, insecure=True)
    with pytest.raises(PermissionError, match="Only an analyst"):
        fc.deploy.connect(
            consortium.server.address, credentials=consortium.folder / "certs/clients/a"
        )


def by_hand(consortium, analyst):
    credentials = fc.deploy.Credentials.load(consortium.analyst(analyst))
    limits, address = fc.deploy.Limits(), consortium.server.address
    connection = Connection(address, credentials, None, limits, 0, service=SERVICE)
    consortium.callback(connection.close)
    return connection


def answer_to(connection, data=b"", study=None, **fields):
    study = pb.Study(**{"key": bytes(16), "name": "by hand"} | (study or {}))
    question = pb.Question(study=study, **{"payload_bytes": len(data)} | fields)
    requests = iter([pb.Request(question=question), pb.Request(data=data)])
    return next(x.answer for x in connection.call("Ask", requests, 60) if x.HasField("answer"))


def call_with(data=FILE, **fields):
    usual = {
        "contract": hashlib.sha256(FILE).hexdigest(),
        "contract_bytes": len(FILE),
        "cohort": {"ids": ["a", "b"]},
        "argument": {"members": [{"data": {}}] * 2},
    }
    return {"call": usual | fields, "data": data}


def test_malformed_questions_are_refused_and_the_next_one_is_answered(consortium):
    junk = {"contract": hashlib.sha256(b"junk").hexdigest(), "contract_bytes": 4}
    refusals = [
        ({"roll": {}, "study": {"key": b"short"}}, "key has 16 bytes"),
        ({"roll": {}, "study": {"name": "a\nb"}}, "printable text"),
        ({"roll": {}, "study": {"quorum": np.nan}}, "quorum is a share"),
        ({"roll": {}, "study": {"min_clients": 0}}, "must be positive"),
        ({"roll": {}, "study": {"schema": "["}}, "Cannot read the schema"),
        ({"roll": {}, "reading": {"data_set": "\x1b"}}, "printable text"),
        ({}, "does not know this question"),
        (call_with(contract="0" * 64), "stated SHA-256"),
        (call_with(b"junk", **junk), "rule format|not a saved|not a fedcontract"),
        (call_with(contract_bytes=50_001), "max_contract_bytes is 50,000"),
        (call_with(FILE + bytes(1001)), "max_payload_bytes is 1,000"),
        (call_with(FILE[:-1]), "shorter than its contract"),
        (call_with(FILE[:-1]) | {"payload_bytes": len(FILE)}, "ends before"),
        (call_with(FILE + b"x"), "more than its values"),
        (call_with(cohort={"ids": ["a", "a"]}), "named twice"),
        (call_with(cohort={"ids": ["a", ""]}), "id is printable"),
        (call_with(cohort={"ids": list("0123456789")}), "max_clients is 9"),
        (call_with(argument={"members": [{"data": {}}]}), "lacks a member"),
        (call_with(argument={"members": [{}, {}]}), "lacks the member"),
        (call_with(argument={"members": [{"state": "../x"}] * 2}), "32 hex digits"),
        (call_with(argument={"members": [{"state": "0" * 32}] * 2}), "Only client_states"),
        ({"model": {"file_name": "../model.npz"}}, "cannot have the name"),
    ]
    connection = by_hand(consortium, "eve")
    for fields, refusal in refusals:
        with pytest.raises(Exception, match=refusal):
            raise from_message(answer_to(connection, **fields).error)
    assert answer_to(connection, **call_with(b"", contract="1" * 64, contract_bytes=0)).is_lacking
    assert answer_to(connection, **call_with()).HasField("result")
    answer_to(connection, progress={"metrics": {f"\n{n}" + "x" * 999: n for n in range(500)}})
    names = consortium.studies()["by hand"].metrics
    assert len(names) == 100 and all(x.isprintable() and len(x) < 300 for x in names)
    answer_to(connection, close={})


def test_the_same_key_gives_another_analyst_another_study(consortium):
    ann, bob = by_hand(consortium, "ann"), by_hand(consortium, "bob")
    assert answer_to(ann, **call_with()).HasField("result")
    assert answer_to(bob, **call_with(b"", contract_bytes=0)).is_lacking
    answer_to(bob, close={})
    assert [study.analyst for study in consortium.server.status().studies] == ["ann"]
    answer_to(ann, close={})


def test_an_analyst_that_holds_requests_open_takes_no_threads_from_others(consortium):
    connection, is_over = by_hand(consortium, "hoarder"), threading.Event()

    def silence():
        is_over.wait(60)
        yield from ()

    try:
        streams = [connection.call("Ask", silence()) for _ in range(17)]
        answers = [consortium.threads.submit(list, stream) for stream in streams]
        (refused,) = eventually(lambda: [x.result() for x in answers if x.done()])
        assert refused[0].answer.error.message == "An analyst may have 16 requests open."
        with consortium.connect() as far:
            assert contracts.total(far.clients) == 11
    finally:
        is_over.set()
