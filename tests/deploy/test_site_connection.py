"""A client neither ends nor dials again in silence."""

from deploy import contracts
from deploy.support import eventually

from fedcontract.deploy.contracts import Contracts


def test_a_client_stays_though_an_announced_contract_is_gone(federation, monkeypatch):
    monkeypatch.setattr(Contracts, "announced", ["0" * 64])
    server = federation.serve()
    end = federation.start("a", 1)
    eventually(lambda: "a" in server.clients or end.done())
    assert not end.done() and contracts.total(server.clients) == 1


def test_a_client_says_that_it_has_lost_its_connection(federation, caplog):
    federation.serve()
    relay = federation.relay()
    contracts.total(federation.join({"a": 1}, address=relay.address))
    relay.cut()
    eventually(lambda: "'a' has lost its connection" in caplog.text, 10)
