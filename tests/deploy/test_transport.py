"""A client outlasts the faults that may pass, and ends with the cause of those that will not."""

import contextlib
import errno
import socket
import tempfile

import grpc
import numpy as np
import pytest
from deploy import contracts
from deploy.support import Relay, eventually

import fedcontract as fc
from fedcontract.deploy import connection
from fedcontract.deploy.payloads import Payload

LARGE = fc.TensorType(np.int64, [2**13])
NUMBERS = np.arange(2**13)
PASSING = (
    "UNKNOWN DATA_LOSS ABORTED INTERNAL CANCELLED DEADLINE_EXCEEDED RESOURCE_EXHAUSTED UNAVAILABLE"
)
FINAL = [x.name for x in grpc.StatusCode if x.name not in ["OK", "NOT_FOUND", *PASSING.split()]]


@fc.federated_computation(contracts.server(LARGE), contracts.clients(np.int64))
def scaled(vector, factors):
    pairs = fc.federated_broadcast(vector), factors
    return fc.federated_sum(fc.federated_map(lambda x, factor: x * factor, pairs))


class Damaging(Relay):
    """Flips one bit in one direction of one connection, after so many bytes."""

    def __init__(self, target, is_up, position):
        self.damage = is_up, position
        super().__init__(target)

    def _pass_on(self, source, sink, is_up):
        passed = 0
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(2**16)):
                if (x := self.damage) and x[0] == is_up and 0 <= x[1] - passed < len(data):
                    data[x[1] - passed] ^= 0x10
                    self.damage = None
                passed += len(data)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def failing(monkeypatch, owner, name, faults):
    """Have a method call each of the faults in turn before it works again."""
    method = getattr(owner, name)

    def patched(*arguments):
        if faults:
            faults.pop()(*arguments)
        return method(*arguments)

    monkeypatch.setattr(owner, name, patched)
    return faults


def new_authenticator(federation):
    """That of a new server. A fault in the class would also strike other tests' idle sites."""
    return federation.serve()._authenticator


def aborting(code):
    return lambda context: context.abort(grpc.StatusCode[code], "Not now.")


def raising(error):
    def fault(*_):
        raise error

    return fault


# Byte 1 is the version of TLS, by which a client tells a server that speaks plain text.
@pytest.mark.parametrize("position", [1, 2200, 30_000])
@pytest.mark.parametrize("is_up", [False, True])
def test_a_client_outlasts_a_damaged_tls_record(federation, authority, is_up, position):
    server = federation.serve(credentials=authority.issue_server(["127.0.0.1"]))
    relay = federation.enter_context(contextlib.closing(Damaging(server.address, is_up, position)))
    handles = federation.join(
        {"a": 3}, address=relay.address, credentials=authority.issue_client("a")
    )
    np.testing.assert_array_equal(scaled(NUMBERS, handles), 3 * NUMBERS)
    assert relay.damage is None


def test_a_client_with_tls_does_not_dial_a_plain_server_for_ever(federation, authority):
    federation.serve()
    with pytest.raises(ConnectionError, match="speaks plain text"):
        federation.start("a", 1, credentials=authority.issue_client("a")).result(30)


@pytest.mark.parametrize("code", PASSING.split())
def test_a_client_outlasts_a_code_that_may_pass(federation, monkeypatch, code):
    faults = failing(monkeypatch, new_authenticator(federation), "client", [aborting(code)])
    handles = federation.join({"a": 3})
    faults.append(aborting(code))
    assert (contracts.total(handles), faults) == (3, [])


@pytest.mark.parametrize("code", FINAL)
def test_a_client_ends_with_the_reason_for_a_final_code(federation, monkeypatch, code):
    failing(monkeypatch, new_authenticator(federation), "client", [aborting(code)])
    with pytest.raises(OSError, match="refuses: Not now"):
        federation.start("a", 1).result(30)


def test_a_fault_at_the_server_that_lasts_is_reported(federation, monkeypatch, caplog):
    monkeypatch.setattr(new_authenticator(federation), "client", aborting("UNKNOWN"))
    end = federation.start("a", 1, patience=0.2)
    with pytest.raises(ConnectionError, match=r"Cannot reach .*Not now"):
        end.result(30)
    monkeypatch.setattr(connection, "_FIRST_PAUSE_SECONDS", 1.1)  # Shorter ones go untold.
    federation.start("b", 1)
    eventually(lambda: "Not now.\n  The client will try again" in caplog.text)


def test_a_temporary_file_that_fails_at_a_client_costs_at_most_the_round(federation, monkeypatch):
    monkeypatch.setattr(connection, "_FIRST_PAUSE_SECONDS", 0.01)
    federation.serve()
    handles = federation.join({"a": 3})
    np.testing.assert_array_equal(scaled(NUMBERS, handles), 3 * NUMBERS)
    monkeypatch.setattr(connection, "_IN_MEMORY_BYTES", 1000)
    full = raising(OSError(errno.ENOSPC, "No space left on device"))
    faults = failing(monkeypatch, tempfile.SpooledTemporaryFile, "rollover", [full] * 5)
    with pytest.raises(fc.deploy.QuorumError, match="DiskError"):
        scaled(NUMBERS, handles)
    assert len(faults) == 2
    np.testing.assert_array_equal(scaled(NUMBERS, handles), 3 * NUMBERS)


def test_a_fault_in_sending_is_not_taken_for_the_network_s(federation, monkeypatch):
    server = federation.serve(grace=0, contracts=[contracts.total])
    end = federation.start("a", 3)
    server.wait_for(1, timeout=30)
    faults = failing(monkeypatch, Payload, "chunks", [raising(MemoryError())])
    assert (contracts.total(server.clients), faults) == (3, [])
    faults.append(raising(RuntimeError("A fault in the client.")))
    with pytest.raises(fc.deploy.QuorumError):
        contracts.total(server.clients)
    with pytest.raises(RuntimeError, match="A fault in the client"):
        end.result(30)
