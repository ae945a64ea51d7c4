"""Contracts that are proved, their epsilon, and how the report puts it."""

import argparse
import html
import json
import math
import sys

import dp_accounting as dp
import numpy as np
import pytest
from engine.helpers import F32, clients, saved, server

import fedcontract as fc
from fedcontract.cli import audit as command

VISITS = clients(fc.SequenceType({"age": F32, "ward": np.str_}))
DELTA = 1e-5


def noisy(records, fn=lambda visit: visit.age, multiplier=2.0, rate=1.0):
    return fc.sequence_record_sum(
        records, fn, clip=1.0, noise_multiplier=multiplier, sampling_rate=rate
    )


def repeated(count, step):
    return fc.sequence_reduce(fc.sequence_range(count), 0.0, lambda total, _: step(total))


def summing(on_client):
    def study(visits):
        return fc.federated_sum(fc.federated_map(on_client, visits))

    return fc.federated_computation(study, VISITS)


def accountants_epsilon(events, delta=DELTA):
    accountant = dp.rdp.RdpAccountant()
    for (rate, multiplier), count in events.items():
        gaussian = dp.GaussianDpEvent(multiplier)
        event = gaussian if rate == 1 else dp.PoissonSampledDpEvent(rate, gaussian)
        accountant.compose(event, count)
    return accountant.get_epsilon(delta)


@fc.federated_computation(VISITS)
def in_two_stages(visits):
    centre = fc.federated_broadcast(fc.federated_mean(noisy(visits)))

    def spread(own, centre):
        return noisy(own, lambda visit: fc.arrays.abs(visit.age - centre), 3.0, 0.01)

    return fc.federated_sum(fc.federated_map(spread, (visits, centre)))


@fc.federated_computation(VISITS, VISITS)
def of_two_tables(first, second):
    return fc.federated_sum(noisy(first)), fc.federated_sum(noisy(second))


@fc.federated_computation(VISITS)
def securely(visits):
    def encoded(own):
        return fc.arrays.cast(fc.arrays.clip(noisy(own), 0.0, 100.0), np.int32)

    return fc.federated_secure_sum(fc.federated_map(encoded, visits), 100)


@fc.federated_computation(VISITS, clients(F32), server(F32))
def with_unread_arguments(visits, client_states, offset):
    del offset
    return {"total": fc.federated_sum(noisy(visits)), "client_states": client_states}


def checked(own):
    total = noisy(own)
    return fc.arrays.require(total > 0, total, "Too few.")


def through_maps(own):
    ages = fc.sequence_map(lambda visit: visit.age, own)
    return noisy(fc.sequence_map(lambda x: fc.arrays.require(x > 0, x, "No."), ages), lambda x: x)


def through_a_graph(own):
    import tensorflow as tf

    @fc.tf_computation(F32)
    def jittered(age):
        tf.debugging.assert_positive(age)
        return age + tf.random.normal([])

    return noisy(own, lambda visit: jittered(visit.age))


def descent(own):
    def step(weight):
        return weight - noisy(own, lambda visit: weight - visit.age, 3.0, 0.01)

    return repeated(3, lambda start: start + repeated(20, step))


def for_each_threshold(own):
    def above(low):
        return noisy(own, lambda visit: visit.age - fc.arrays.cast(low, F32))

    return fc.sequence_sum(fc.sequence_map(above, fc.sequence_range(4)))


ONCE = {(1.0, 2.0): 1}
PROVED = {
    "one sum": (lambda: summing(noisy), ONCE),
    "a placed sequence that leaves as it is": (
        lambda: fc.federated_computation(lambda visits: noisy(visits), VISITS),
        ONCE,
    ),
    "the same sum twice": (lambda: summing(lambda x: noisy(x) + noisy(x)), {(1.0, 2.0): 2}),
    "a sum that nothing uses": (lambda: summing(lambda x: [noisy(x), noisy(x)][0]), ONCE),
    "maps over records": (lambda: summing(through_maps), ONCE),
    "a graph that draws and asserts": (lambda: summing(through_a_graph), ONCE),
    "a check of the noisy sum": (lambda: summing(checked), ONCE),
    "a secure sum": (lambda: securely, ONCE),
    "state that is passed on": (lambda: with_unread_arguments, ONCE),
    "two tables": (lambda: of_two_tables, {(1.0, 2.0): 2}),
    "two stages": (lambda: in_two_stages, {(1.0, 2.0): 1, (0.01, 3.0): 1}),
    "nested loops": (lambda: summing(descent), {(0.01, 3.0): 60}),
    "a map over a range": (lambda: summing(for_each_threshold), {(1.0, 2.0): 4}),
    "a loop of no turns": (lambda: summing(lambda x: repeated(0, lambda _: noisy(x))), {}),
    "no use of the data": (lambda: summing(lambda _: 1.0), {}),
}


@pytest.mark.parametrize(("build", "events"), PROVED.values(), ids=PROVED)
def test_epsilon_is_the_accountants_for_the_sums_that_run(build, events):
    report = fc.audit.report(build())
    assert report.proof.leak is None and report.proof.beyond_record_sums is None
    assert report.proof.noisy_sums == events
    thrice = {event: 3 * count for event, count in events.items()}
    expected = accountants_epsilon(thrice)
    assert report.epsilon(DELTA, rounds=3) == pytest.approx(expected, rel=1e-12)


def test_the_proof_says_which_arguments_hold_records():
    report = fc.audit.report(with_unread_arguments)
    (source,) = report.proof.records
    assert (source.name, source.position) == ("visits", 0)
    assert source.record == str(VISITS.member.element)
    assert report.columns == ("age",)


@pytest.mark.parametrize("multiplier", [0.0, 1e-300, 1e-160, 1e-40, 1e-9])
def test_next_to_no_noise_never_gives_a_small_epsilon(multiplier):
    assert fc.audit.epsilon_of({(0.5, multiplier): 1}, DELTA) > 1e15


@pytest.mark.parametrize("faint", [(1e-3, 1e6), (1e-12, 1e6), (5e-324, 1.0), (0.5, 1e300)])
def test_sums_whose_loss_is_lost_in_rounding_cannot_cancel_that_of_another(faint):
    alone = fc.audit.epsilon_of(ONCE, DELTA)
    assert fc.audit.epsilon_of(ONCE | {faint: 10**30}, DELTA) >= alone
    assert fc.audit.epsilon_of(ONCE | {faint: 10**400}, DELTA) == math.inf


def test_the_least_multiplier_keeps_to_the_budget():
    multiplier = fc.audit.noise_multiplier_of(1.0, DELTA, count=5)
    assert accountants_epsilon({(1, multiplier): 5}) <= 1.0
    assert accountants_epsilon({(1, multiplier - 1e-3): 5}) > 1.0


@pytest.mark.parametrize("contract", [summing(noisy), summing(fc.sequence_length)])
@pytest.mark.parametrize(("delta", "rounds"), [(0, 1), (1, 1), ("1e-5", 1), (0.1, 0), (0.1, 1.5)])
def test_a_wrong_delta_or_number_of_rounds_is_refused(contract, delta, rounds):
    with pytest.raises(ValueError, match=r"(delta|rounds) must be"):
        fc.audit.report(contract).epsilon(delta, rounds=rounds)


def test_every_view_states_the_bound_and_what_a_record_is():
    report = fc.audit.report(summing(noisy))
    assert 2.16 < report.epsilon(DELTA) < 2.17
    for view in (str(report), report.to_json(), html.unescape(report._repr_html_())):
        assert "Epsilon is 2.17, with a delta of 1e-05, for one call." in view
        assert "more than 8.73 times as likely" in view and "0.001 per cent" in view
        assert "One record is one element of argument: <age=float32,ward=str" in view
    assert "Privacy of each record: proved" in str(report)
    assert "The client adds Gaussian noise of 2 times that bound." in str(report)
    assert "none found" not in str(report)
    assert "too large to promise" in report.to_text(rounds=100)


def test_a_value_is_described_as_a_record_sum_only_if_no_other_data_is_in_it():
    def on_client(own):
        count = fc.arrays.cast(fc.sequence_length(own), F32)
        return {
            "looped": repeated(2, lambda total: total + noisy(own)),
            "exact": fc.sequence_record_sum(own, lambda visit: visit.age),
            "divided": noisy(own) / count,
            "capturing": noisy(own, lambda _: count),
        }

    uploads = fc.audit.report(summing(on_client)).uploads
    found = [[x.noise_multiplier for x in value.record_sums] for value in uploads]
    assert found == [[2.0], [0.0], [], []]


def test_a_report_prints_without_the_accountant(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    report = fc.audit.report(summing(noisy))
    assert "fedcontract[privacy]" in str(report)
    assert json.loads(report.to_json())["proof"]["epsilon"] is None
    with pytest.raises(ImportError, match="privacy"):
        report.epsilon(DELTA)


def test_the_command_states_epsilon_for_a_delta_and_rounds(tmp_path, capsys):
    def audit(*flags):
        command.configure(parser := argparse.ArgumentParser())
        return command.run(parser.parse_args([str(path), *flags]))

    (path := tmp_path / "contract.pb").write_bytes(saved(summing(noisy)))
    assert audit("--json", "--delta", "1e-6", "--rounds", "4") == 0
    proof = json.loads(capsys.readouterr().out)["proof"]
    assert proof["epsilon"] == pytest.approx(accountants_epsilon({(1, 2.0): 4}, 1e-6))
    assert proof["noisy_sums"] == [{"sampling_rate": 1.0, "noise_multiplier": 2.0, "count": 1}]
    assert audit("--delta", "2") == 2
    assert "delta must be above 0 and below 1" in capsys.readouterr().err


def test_a_noisy_sum_may_be_kept_as_state():
    @fc.federated_computation(VISITS, clients(F32))
    def keeping(visits, client_states):
        return {"total": fc.federated_sum(own := noisy(visits)), "client_states": own}

    assert fc.audit.report(keeping).proof.noisy_sums == {(1.0, 2.0): 1}
