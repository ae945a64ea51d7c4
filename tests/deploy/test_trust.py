"""Mutual TLS, ids that are bound to certificates, and revocation."""

import os
import stat

import grpc
import pytest
from deploy import contracts
from deploy.support import eventually

import fedcontract as fc
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.credentials import for_channel


@pytest.fixture
def secured(federation, authority):
    federation.credentials = authority.issue_server(["127.0.0.1", "localhost"])
    federation.serve(credentials=federation.credentials, grace=0)
    return federation


def describe(address, channel_credentials, version="1"):
    """A request from a client that is not ours, and so makes no checks of its own."""
    metadata = [("fedcontract-protocol", version), ("fedcontract-client-bin", b"a")]
    with grpc.secure_channel(address, channel_credentials) as channel:
        method = channel.unary_unary("/fedcontract.federation.Federation/Describe")
        return pb.Description.FromString(method(b"", metadata=metadata, timeout=30))


def test_an_id_comes_from_the_certificate(secured, authority):
    secured.start(None, 7, credentials=authority.issue_client("zoë/../3"))
    assert secured.server.wait_for(1, timeout=60) == ["zoë/../3"]
    assert contracts.total(secured.server.clients) == 7


def test_a_client_cannot_take_the_id_of_another(secured, authority):
    with pytest.raises(PermissionError, match="that of 'a', and not of the client 'b'"):
        secured.start("b", 1, credentials=authority.issue_client("a")).result(30)


def test_only_a_certificate_of_the_federation_gets_in(secured, authority, tmp_path):
    own = fc.deploy.Credentials.load(authority.issue_client("a"))
    other = fc.deploy.Credentials.load(fc.deploy.Authority(tmp_path / "other").issue_client("a"))
    assert describe(secured.server.address, for_channel(own)) == pb.Description()
    for shown in ([], [other.key, other.certificate]):
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            describe(secured.server.address, grpc.ssl_channel_credentials(own.authority, *shown))
    with pytest.raises(grpc.RpcError, match="up to version 1"):
        describe(secured.server.address, for_channel(own), version="2")
    with pytest.raises(ValueError, match="another authority"):
        fc.deploy.Credentials(authority=own.authority, certificate=other.certificate, key=other.key)
    with pytest.raises(ValueError, match="does not belong"):
        fc.deploy.Credentials(authority=own.authority, certificate=own.certificate, key=other.key)


def test_a_process_with_a_certificate_of_another_federation_ends_with_the_cause(secured, tmp_path):
    other = fc.deploy.Authority(tmp_path / "other").issue_client("a")
    command = "-m", "fedcontract", "client", secured.server.address, "--credentials", other
    process = secured.spawn(*command, cwd=tmp_path, stderr=-1, text=True)
    assert "from another authority" in process.communicate(timeout=60)[1]
    assert (process.returncode, secured.server.status().clients) == (1, ())


def test_a_server_under_another_name_is_not_trusted(federation, authority):
    federation.serve(credentials=authority.issue_server(["federation.example"]))
    with pytest.raises(ConnectionError, match="does not name that host"):
        federation.start("a", 1, credentials=authority.issue_client("a")).result(30)


def test_a_client_cannot_pose_as_the_server_or_the_server_as_a_client(secured, authority):
    with pytest.raises(ValueError, match="server's certificate"):
        fc.deploy.Server("127.0.0.1:0", credentials=authority.issue_client("a"))
    own = fc.deploy.Credentials.load(secured.credentials)
    with pytest.raises(grpc.RpcError, match="that of the server"):
        describe(secured.server.address, for_channel(own))


def test_a_revoked_client_is_shut_out_of_a_running_server(secured, authority):
    secured.join({"a": 1}, credentials=authority.issue_client("a"))
    revoked = secured.start("b", 10, credentials=authority.issue_client("b"))
    handles = secured.server.clients.of(secured.server.wait_for(2, timeout=60))
    authority.revoke("b")
    assert contracts.total(handles) == 1
    with pytest.raises(PermissionError, match="revoked"):
        revoked.result(30)
    eventually(lambda: "b" not in secured.server.clients)
    secured.join({"b": 20}, credentials=authority.issue_client("b"))
    assert contracts.total(handles) == 21


def test_clients_outlast_a_list_of_revocations_that_cannot_be_read(secured, authority, caplog):
    own, revoked = authority.issue_client("a"), secured.credentials / "revoked.txt"
    sound = revoked.read_bytes()
    revoked.write_text("not a serial number")
    secured.start("a", 1, credentials=own)
    eventually(lambda: "Line 1 of" in caplog.text)
    assert not secured.server.clients
    revoked.write_bytes(sound)
    assert secured.server.wait_for(1, timeout=60) == ["a"]


def test_only_the_operator_sees_the_status(secured, authority):
    address = secured.server.address
    assert fc.deploy.server_status(address, credentials=secured.credentials).rounds_started == 0
    with pytest.raises(PermissionError, match=r"Only an operator .* the site 'a'"):
        fc.deploy.server_status(address, credentials=authority.issue_client("a"))


def test_one_way_tls_takes_ids_on_trust(federation, authority):
    own = fc.deploy.Credentials.load(authority.issue_server(["127.0.0.1"]))
    federation.serve(credentials=fc.deploy.Credentials(certificate=own.certificate, key=own.key))
    handles = federation.join({"a": 5}, credentials=fc.deploy.Credentials(authority=own.authority))
    assert contracts.total(handles) == 5


def test_plain_text_must_be_asked_for_and_binds_loopback():
    for start in (fc.deploy.Server, lambda: fc.deploy.run_client("127.0.0.1:1", client_id="a")):
        with pytest.raises(ValueError, match="insecure=True"):
            start()
    with fc.deploy.Server(insecure=True) as server:
        assert server.address == "127.0.0.1:7878"


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such permissions.")
def test_private_keys_are_their_owners_alone(authority, tmp_path):
    authority.issue_server(["localhost"])
    authority.issue_client("a")
    assert [stat.S_IMODE(key.stat().st_mode) for key in tmp_path.rglob("key.pem")] == [0o600] * 3
