"""A site is sent a frozen value once, and again whenever it would otherwise lack the right one."""

import threading

import pytest
from deploy.frozen_rounds import DATA, FROZEN_BYTES, TABLE, first, process
from deploy.support import eventually, tampering

import fedcontract as fc
from fedcontract.deploy.frozen import FrozenValues

TRAINING, SITE = process(), {"site1": DATA["site1"]}


def copies_sent(federation, state, training=TRAINING):
    """How often a call sends the table. Its result must be the simulation's."""
    before = federation.server.status().bytes_down
    output = training.next(state, federation.server.clients.of(SITE))
    fc.testing.assert_values_equal(output, training.next(state, SITE))
    return (federation.server.status().bytes_down - before) // TABLE.nbytes


@pytest.fixture
def site(federation):
    federation.serve()
    federation.join(SITE)
    return federation


def test_a_value_that_is_replaced_or_changed_in_place_is_sent_again_and_the_old_one_dropped(site):
    state = first(TABLE.copy())
    assert [copies_sent(site, state), copies_sent(site, state)] == [1, 0]
    state["table"][0] = 100
    assert [copies_sent(site, state), copies_sent(site, state)] == [1, 0]
    assert copies_sent(site, TRAINING.set_model_weights(state, first())) == 1


def test_a_site_keeps_the_values_of_its_last_four_contracts(site):
    studies = [(first(TABLE + n), process(name=f"study{n}")) for n in range(5)]
    assert [copies_sent(site, *study) for study in studies] == [1] * 5
    assert [copies_sent(site, *studies[n]) for n in (1, 2, 3, 4, 0)] == [0, 0, 0, 0, 1]


def test_a_site_that_restarts_is_sent_them_again(federation):
    federation.serve()
    for _ in range(2):
        federation.join(SITE, stop=(stop := threading.Event()))
        try:
            assert [copies_sent(federation, first()) for _ in range(2)] == [1, 0]
        finally:
            stop.set()
        eventually(lambda: not federation.server.clients)


def test_another_server_at_the_same_address_finds_nothing_of_the_first_one(federation):
    federation.serve()
    relay = federation.relay()
    federation.join(SITE, address=relay.address)
    assert [copies_sent(federation, first()) for _ in range(2)] == [1, 0]
    relay.lead_to(federation.serve().address)
    eventually(lambda: "site1" in federation.server.clients)
    assert [copies_sent(federation, first()) for _ in range(2)] == [1, 0]
    relay.cut()  # A lost connection to the same server costs nothing.
    assert copies_sent(federation, first()) == 0


def test_a_value_that_does_not_have_its_hash_is_refused(federation, monkeypatch):
    federation.serve()
    handles = federation.join(SITE, share_errors=True)
    with monkeypatch.context() as patch:
        tampering(patch, "site1", "work", lambda work: work.frozen.update({1: bytes(32)}))
        with pytest.raises(fc.deploy.QuorumError, match="does not have the task's hash"):
            TRAINING.next(first(), handles)
    assert copies_sent(federation, first()) == 1


def test_a_hash_cannot_put_a_value_of_another_type_in_a_slot(site, monkeypatch):
    copies_sent(site, first())
    tampering(monkeypatch, "site1", "work", lambda x: x.frozen.update({2: x.frozen[1]}))
    with pytest.raises(fc.deploy.QuorumError, match="does not have the task's hash"):
        copies_sent(site, first())


@pytest.mark.parametrize("older", ["server", "site"])
def test_with_an_end_that_knows_no_hashes_every_exchange_has_all_values(site, monkeypatch, older):
    if older == "server":
        tampering(
            monkeypatch, "site1", "work", lambda x: (x.frozen.clear(), x.ClearField("server"))
        )
    else:
        monkeypatch.setattr(FrozenValues, "held", lambda *_: {})
    assert [copies_sent(site, first()) for _ in range(2)] == [2, 2]


def test_a_resumed_simulation_counts_each_client_once(tmp_path):
    def run(rounds, **options):
        history = fc.simulation.train(
            TRAINING,
            DATA,
            rounds=rounds,
            sampling=[["site0"], ["site0"], ["site0", "site1"], ["site1", "site2"]],
            evaluation=process(learns=False),
            evaluation_data=SITE,
            evaluate_every=2,
            progress=False,
            **options,
        )
        return [history.series(name) for name in ("bytes_down", "eval_bytes_down")]

    run(2, checkpoint_dir=tmp_path)
    each = 10 * 4 + 4
    assert (
        run(4, checkpoint_dir=tmp_path)
        == run(4)
        == [
            {1: each + FROZEN_BYTES, 2: each, 3: 2 * each, 4: 2 * each + FROZEN_BYTES},
            {2: each + FROZEN_BYTES, 4: each},
        ]
    )


def test_a_simulation_counts_a_replaced_value_again_as_a_deployment_does(federation):
    def replace(history):
        if len(history) == 2:
            history.state = first(TABLE + 1)

    def copies(data):
        options = {"evaluation": process(learns=False), "evaluate_every": 1, "progress": False}
        history = fc.simulation.train(TRAINING, data, rounds=4, callbacks=[replace], **options)
        names = "bytes_down", "eval_bytes_down"
        return [[x.metrics[name] // TABLE.nbytes for x in history] for name in names]

    federation.serve()
    assert copies(SITE) == copies(federation.join(SITE)) == [[1, 0, 1, 0], [0, 0, 0, 0]]
