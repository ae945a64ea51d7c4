"""Epsilon, against direct calls of `dp-accounting`."""

import json
import math
import sys

import dp_accounting as dp
import pytest

from fedcontract.aggregators import DifferentiallyPrivateFactory, GaussianMechanism
from fedcontract.learning import PrivacyAccountant, noise_multiplier_for

DELTA = 1e-5
MECHANISM = GaussianMechanism(1.1, 100)


def spent(rounds, mechanism=MECHANISM, **sampling):
    accountant = PrivacyAccountant()
    for _ in range(rounds):
        accountant.record(mechanism, **sampling)
    return accountant


def directly(*events):
    epsilon = dp.rdp.RdpAccountant().compose(dp.ComposedDpEvent(list(events))).get_epsilon(DELTA)
    return pytest.approx(epsilon, rel=1e-9)


def poisson(rate, event, rounds):
    return dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(rate, event), rounds)


def test_poisson_rounds_equal_a_direct_call():
    expected = directly(poisson(0.01, dp.GaussianDpEvent(1.1), 300))
    assert spent(300, sampling_rate=0.01).epsilon(DELTA) == expected


def test_other_sampling_gets_no_credit_and_twice_the_sensitivity():
    assert spent(3).epsilon(DELTA) == directly(*[dp.GaussianDpEvent(1.1 / 2)] * 3)


def test_full_participation_is_the_plain_gaussian_mechanism():
    assert spent(3, sampling_rate=1).epsilon(DELTA) == directly(*[dp.GaussianDpEvent(1.1)] * 3)


def test_adaptive_clipping_is_accounted_as_its_two_releases():
    factory = DifferentiallyPrivateFactory.gaussian_adaptive(1.2, 15, clipped_count_stddev=0.75)
    values, count = dp.GaussianDpEvent(2.0), dp.GaussianDpEvent(0.75 / 0.5)
    expected = directly(poisson(0.01, dp.ComposedDpEvent([values, count]), 50))
    assert spent(50, factory.privacy, sampling_rate=0.01).epsilon(DELTA) == expected


def test_rounds_of_different_kinds_add_up_across_a_restore():
    before = spent(20, sampling_rate=0.01)
    restored = PrivacyAccountant(json.loads(json.dumps(before.ledger)))
    assert restored.epsilon(DELTA) == before.epsilon(DELTA)
    restored.record(GaussianMechanism(8, 10))
    restored.record(MECHANISM, sampling_rate=0.01)
    assert restored.ledger == [
        {"noise_multiplier": 1.1, "sampling_rate": 0.01, "rounds": 21},
        {"noise_multiplier": 8.0, "sampling_rate": None, "rounds": 1},
    ]
    expected = directly(poisson(0.01, dp.GaussianDpEvent(1.1), 21), dp.GaussianDpEvent(4.0))
    assert restored.epsilon(DELTA) == expected


def test_looking_one_round_ahead_records_nothing():
    accountant = spent(4, sampling_rate=0.01)
    ahead = accountant.epsilon_after(MECHANISM, DELTA, sampling_rate=0.01)
    assert accountant.epsilon(DELTA) < ahead == spent(5, sampling_rate=0.01).epsilon(DELTA)


def test_no_round_spends_nothing_and_one_without_noise_everything():
    accountant = PrivacyAccountant()
    assert accountant.epsilon(DELTA) == 0
    accountant.record(None, sampling_rate=0.01)
    ledger = json.loads(json.dumps(accountant.ledger, allow_nan=False))
    assert PrivacyAccountant(ledger).epsilon(DELTA) == math.inf


@pytest.mark.parametrize(("budget", "rate"), [(2.0, 0.01), (0.5, None), (500.0, 1.0)])
def test_the_noise_for_a_budget_is_enough_and_no_more(budget, rate):
    def epsilon(multiplier):
        return spent(100, GaussianMechanism(multiplier, 10), sampling_rate=rate).epsilon(DELTA)

    multiplier = noise_multiplier_for(budget, DELTA, rounds=100, sampling_rate=rate)
    assert epsilon(multiplier) <= budget < epsilon(multiplier - 1e-3)


def test_orders_that_the_accountant_leaves_out_are_not_logged(caplog):
    assert spent(1, GaussianMechanism(0.7, 1), sampling_rate=0.5).epsilon(DELTA) < math.inf
    assert not caplog.records


def entry(**changes):
    return [{"noise_multiplier": 1.0, "sampling_rate": None, "rounds": 1, **changes}]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: spent(1, sampling_rate=100), ValueError, "sampling_rate"),
        (lambda: spent(1, sampling_rate=0), ValueError, "sampling_rate"),
        (lambda: spent(1, sampling_rate=True), ValueError, "sampling_rate"),
        (lambda: spent(1, 1.0), TypeError, "`privacy` attribute"),
        (lambda: spent(0).epsilon(0), ValueError, "delta"),
        (lambda: spent(1).epsilon(1e5), ValueError, "delta"),
        (lambda: PrivacyAccountant(entry(rounds=-1)), ValueError, "rounds"),
        (lambda: PrivacyAccountant(entry(rounds=1.5)), ValueError, "rounds"),
        (lambda: PrivacyAccountant(entry(noise_multiplier=math.nan)), ValueError, "noise_mult"),
        (lambda: PrivacyAccountant(entry(mechanism="laplace")), ValueError, "has the keys"),
        (lambda: PrivacyAccountant(entry()[0]), ValueError, "has the keys"),
        (lambda: noise_multiplier_for(0, DELTA, rounds=1), ValueError, "epsilon"),
        (lambda: noise_multiplier_for(1, DELTA, rounds=0), ValueError, "rounds"),
    ],
)
def test_bad_numbers_and_damaged_ledgers_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_without_the_package_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    with pytest.raises(ImportError, match=r"fedcontract\[privacy\]"):
        PrivacyAccountant()
