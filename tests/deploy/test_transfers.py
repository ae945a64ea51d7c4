"""Large downloads and uploads at a server: their turns, and a disk that cannot hold them."""

import errno
import os
import re
import tempfile
import threading
import time
import types

import numpy as np
import pytest
from clocks import Clock
from deploy import contracts
from deploy.support import events, eventually

import fedcontract as fc
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy import payloads
from fedcontract.deploy.serving import gathering, turns

VECTOR = np.arange(2**17)
TYPE = fc.TensorType(np.int64, VECTOR.shape)


@fc.federated_computation(contracts.clients(TYPE))
def total(vectors):
    return fc.federated_sum(vectors)


def test_an_upload_waits_at_its_client_but_not_for_one_that_is_stalled(federation, monkeypatch):
    def stalling():
        yield pb.Piece(head=pb.Head(task=stalled.task().id, payload_bytes=len(data)))
        goes_on.wait(30)
        yield from (pb.Piece(data=x) for x in payloads.Payload([data]).chunks(2**18))

    def load():
        has_turn.wait(30)
        is_loaded.set()
        return VECTOR

    has_turn, is_loaded, goes_on = (threading.Event() for _ in range(3))
    data, pace = bytes(payloads.encode([VECTOR], [TYPE], 2**21)), turns._BYTES_A_STEP
    monkeypatch.setattr(turns, "_AT_ONCE", 1)
    monkeypatch.setattr(turns, "_BYTES_A_STEP", 0)
    server, relay = federation.serve(quorum=None), federation.relay()
    federation.callback(goes_on.set)
    federation.join({"a": load}, address=relay.address)
    stalled = federation.by_hand("b").listen()
    result = federation.threads.submit(total, server.clients)
    federation.threads.submit(stalled.connection.call, "Submit", stalling(), heard=has_turn)
    assert is_loaded.wait(30)
    time.sleep(0.2)
    assert relay.uploaded.tell() < len(data) / 10
    monkeypatch.setattr(turns, "_BYTES_A_STEP", pace)
    eventually(lambda: [x.answers for x in server.status().clients] == [1, 0], 20)
    goes_on.set()
    np.testing.assert_array_equal(result.result(30), 2 * VECTOR)


def test_an_upload_that_does_not_wait_for_its_turn_is_taken_too(federation):
    server = federation.serve()
    older = federation.by_hand("a").listen()
    result = federation.threads.submit(total, server.clients)
    data = bytes(payloads.encode([VECTOR], [TYPE], 2**21))
    assert older.submit_bytes(older.task().id, data)[0] == "TAKEN"
    np.testing.assert_array_equal(result.result(30), VECTOR)


@pytest.fixture
def line(federation, monkeypatch):
    """Each large transfer joins `waiting`, and has no turn until `moves` is set."""

    def held(self, size, taken=turns.Turns.taken):
        line.waiting.append(size)
        line.moves.wait(60)
        return taken(self, size)

    line = types.SimpleNamespace(waiting=[], moves=threading.Event())
    monkeypatch.setattr(turns.Turns, "taken", held)
    yield line
    line.moves.set()


def test_an_upload_whose_deadline_passes_while_it_waits_is_stale(
    federation, line, monkeypatch, tmp_path
):
    server, clock = federation.serve(deadline=600), Clock(monkeypatch, gathering)
    result = federation.threads.submit(total, federation.join({"a": VECTOR}, work_dir=tmp_path))
    eventually(lambda: line.waiting)
    clock.advance(600)
    with pytest.raises(fc.deploy.QuorumError, match="no answer"):
        result.result(30)
    line.moves.set()
    assert eventually(lambda: events(tmp_path, "receipt"))[0]["verdict"] == "stale"
    assert server.status().bytes_up == 0


def test_a_client_can_stop_while_it_waits_and_counts_once_when_it_is_back(federation, line):
    server, stop = federation.serve(), threading.Event()
    federation.callback(stop.set)
    end = federation.start("a", VECTOR, stop=stop)
    server.wait_for(1)
    result = federation.threads.submit(total, server.clients)
    eventually(lambda: line.waiting)
    stop.set()
    end.result(30)
    federation.start("a", VECTOR)
    eventually(lambda: len(line.waiting) == 2)
    line.moves.set()
    np.testing.assert_array_equal(result.result(30), VECTOR)
    assert server.status().clients[0].answers == 1


@pytest.fixture
def fail_once(monkeypatch):
    """A function that has the next temporary file fail with this `errno`."""
    codes, make = [], tempfile.TemporaryFile

    def failing(*arguments, **options):
        if codes:
            raise OSError(codes[0], os.strerror(codes.pop()))
        return make(*arguments, **options)

    monkeypatch.setattr(tempfile, "TemporaryFile", failing)
    return codes.append


def test_an_answer_that_the_disk_cannot_hold_ends_the_call_whatever_the_quorum(
    federation, fail_once
):
    server = federation.serve(quorum=0.5)
    handles = federation.join({"a": VECTOR, "b": VECTOR, "c": VECTOR})
    folder = re.escape(tempfile.gettempdir())
    fail_once(errno.ENOSPC)
    with pytest.raises(OSError, match=f"Cannot keep large arrays in {folder}: .*No space.*TMPDIR"):
        total(handles)
    assert "DiskError" not in {x.type for x in server.status().incidents}
    np.testing.assert_array_equal(total(handles), 3 * VECTOR)


def test_an_answer_comes_again_if_the_server_had_too_many_files_open(federation, fail_once, caplog):
    federation.serve()
    handles = federation.join({"a": VECTOR})
    fail_once(errno.EMFILE)
    np.testing.assert_array_equal(total(handles), VECTOR)
    assert "Too many open files" in caplog.text
