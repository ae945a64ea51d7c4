"""What the role in a certificate lets its holder do."""

import pytest
from cryptography import x509
from deploy import contracts
from deploy.support import tampering

import fedcontract as fc
from fedcontract.deploy.credentials import enrolled
from fedcontract.deploy.secure import crypto
from fedcontract.deploy.serving.authentication import Authenticator

load = fc.deploy.Credentials.load


def test_one_name_in_three_roles_is_three_parties(federation, authority):
    own = authority.issue_server(["127.0.0.1"])
    server, operator = federation.serve(credentials=own), authority.issue_operator("a")
    analyst = authority.issue_analyst("a")
    assert enrolled(load(own)) == [] and not server.clients.absent()
    with pytest.raises(ValueError, match="of the analyst 'a'"):
        federation.start("a", 1, credentials=analyst).result(30)
    clients = federation.join({"a": 2}, credentials=authority.issue_client("a"))
    authority.revoke("a", role="analyst")
    assert contracts.total(clients) == 2
    authority.revoke("a", role="site")
    assert not server.clients
    assert fc.deploy.server_status(server.address, credentials=operator).rounds_finished == 1


def test_a_release_without_roles_finds_no_site_s_id_in_a_person_s_certificate(authority):
    for folder in authority.issue_analyst("a"), authority.issue_operator("a"):
        subject = x509.load_pem_x509_certificate(load(folder).certificate).subject
        assert not subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)


def test_an_analyst_cannot_pass_as_the_neighbour_that_has_its_name(
    federation, authority, monkeypatch
):
    def replace(share):
        analyst = load(authority.issue_analyst(share.neighbours[0].client))
        crypto.sign(share.neighbours[0], crypto.context_of(share.sum), analyst)

    tampering(monkeypatch, "a", "share", replace)
    server = federation.serve(credentials=authority.issue_server(["127.0.0.1"]))
    for name in "abc":
        federation.join({name: contracts.vector_of(0)}, credentials=authority.issue_client(name))
    contracts.secure_total(server.clients)
    assert "is not genuine. The certificate is another" in server.status().incidents[0].message


class CallFrom:
    """A call as gRPC presents it, since a test has no second machine."""

    def __init__(self, peer):
        self.peer = lambda: peer

    def invocation_metadata(self):
        return [("fedcontract-protocol", "1")]

    def auth_context(self):
        return {}

    def abort(self, code, problem):
        raise PermissionError(f"{code.name}: {problem}")


@pytest.mark.parametrize("role", ["analyst", "operator"])
def test_without_certificates_only_the_server_s_machine_has_a_role(authority, role):
    own = load(authority.issue_server(["localhost"]))
    for credentials in None, fc.deploy.Credentials(certificate=own.certificate, key=own.key):
        caller = Authenticator(credentials).caller
        for peer in "ipv4:127.0.0.1:5", "ipv6:%5B::1%5D:5":
            assert caller(CallFrom(peer), role).role == role
        for peer in "ipv4:192.0.2.1:5", "ipv6:%5B2001:db8::1%5D:5":
            with pytest.raises(PermissionError, match=r"PERMISSION_DENIED: .* server's machine"):
                caller(CallFrom(peer), role)
