"""On real sites, one more or less moves a round's sum by no more than the accountant assumes."""

import threading

import dp_accounting
import numpy as np
import pytest
from deploy.support import eventually
from private_sums import assumed_sensitivity, population, process, sums

import fedcontract as fc

BROKEN = np.zeros(3, np.float32)  # It has the wrong shape, so its site fails in every round.
WAYS = [
    {},
    {"dropout_rate": 0.4},
    {"clients_per_round": 3, "dropout_rate": 0.2},
    {"sampling_rate": 0.5},
]


@pytest.mark.parametrize("secure", [False, True])
def test_neighbouring_federations_have_neighbouring_sums(federation, secure):
    federation.serve(quorum=0.5)
    sites = federation.join(population(3) | dict.fromkeys("xyz", BROKEN))
    moves = set()
    for seed, way in enumerate(WAYS):
        # Half of the sites fail, so the loss of a sound one would tip the quorum.
        options = {"rounds": 2, "seed": seed, "raise_if_all_fail": False} | way
        private = process(3 if way else len(sites), secure=secure)
        whole, history = sums(private, sites, **options)
        for leaver in sites:
            fewer = {client: own for client, own in sites.items() if client != leaver}
            other, neighbour = sums(private, fewer, **options)
            assert history.privacy_spent == neighbour.privacy_spent
            assert [x.metrics for x in history] == [x.metrics for x in neighbour]
            moved = np.abs(whole - other).sum(axis=1).round(3)
            assert moved.max() <= assumed_sensitivity(history), (leaver, options)
            moves |= set(moved)
    assert moves == {0, 1, 2}


def test_a_cohort_that_the_sites_can_see_earns_no_credit(federation):
    server = federation.serve()
    federation.join(population(4))

    def epsilon(secure, data=server.clients, **options):
        return sums(process(3, secure=secure), data, rounds=1, **options)[1][0].metrics["epsilon"]

    def of_a_gaussian(multiplier):
        event = dp_accounting.GaussianDpEvent(multiplier)
        return pytest.approx(dp_accounting.rdp.RdpAccountant().compose(event).get_epsilon(1e-5))

    assert epsilon(False) == epsilon(True) == of_a_gaussian(1.0)
    assert epsilon(False, sampling_rate=0.5) == of_a_gaussian(1.0)
    assert epsilon(False, server.clients.of(population(4)), sampling_rate=0.5) == of_a_gaussian(1.0)
    assert epsilon(True, sampling_rate=0.5) == of_a_gaussian(0.5)
    assert epsilon(False, sampling="poisson", clients_per_round=2) > epsilon(False)


def test_a_secure_poisson_run_outlasts_cohorts_of_one(federation):
    server = federation.serve()
    federation.join(population(4))
    options = {"rounds": 12, "sampling": "poisson", "clients_per_round": 2}
    plain, secure = (
        sums(process(2, 1e-4, secure=x), server.clients, **options)[0].sum(axis=1).round()
        for x in (False, True)
    )
    assert 1 in plain
    assert list(secure) == [0 if size == 1 else size for size in plain]


def test_a_secure_run_whose_every_round_would_be_empty_is_refused(federation):
    server = federation.serve()
    federation.join(population(3))
    with pytest.raises(ValueError, match="A secure sum needs two clients"):
        sums(process(1, secure=True), server.clients, rounds=2, clients_per_round=1)
    assert server.status().rounds_started == 0


def test_a_site_that_leaves_does_not_change_the_rate_of_the_others(federation):
    server, stop = federation.serve(grace=0), threading.Event()
    (first, own), *others = population(4).items()
    federation.join({first: own}, stop=stop)
    federation.join(dict(others))

    def leave(_):
        stop.set()
        eventually(lambda: first not in server.clients)

    options = {"sampling": "poisson", "clients_per_round": 3, "callbacks": [leave]}
    history = fc.simulation.train(process(3), server.clients, rounds=3, progress=False, **options)
    assert [(x["rate_from"], x["rounds"]) for x in history.privacy_spent] == [([3, 4], 3)]
    assert [list(record.absent) for record in history] == [[], [first], [first]]


def test_a_site_that_runs_out_of_rounds_ends_a_run_whose_cohorts_have_a_fixed_size(
    federation, tmp_path
):
    server = federation.serve()
    (first, own), *others = population(4).items()
    federation.join({first: own}, policy=fc.audit.Policy(max_rounds=1), work_dir=tmp_path)
    federation.join(dict(others))
    with pytest.raises(fc.deploy.QuorumError, match="used up its max_rounds"):
        sums(process(3), server.clients, rounds=9, clients_per_round=3)
    assert len(sums(process(4), server.clients, rounds=2)[1].failures) == 2


def test_a_run_on_a_copy_of_the_roster_records_who_is_absent(federation):
    server, stop = federation.serve(grace=0), threading.Event()
    (first, own), *others = population(4).items()
    federation.join({first: own}, stop=stop)
    chosen = federation.join(dict(others))
    stop.set()
    eventually(lambda: first not in server.clients)
    for data, absent in (dict(server.clients), [first]), (chosen, []):
        assert list(sums(process(3), data, rounds=1)[1][0].absent) == absent
