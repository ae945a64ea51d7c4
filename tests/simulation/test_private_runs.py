import copy
import pickle

import dp_accounting
import keras
import numpy as np
import private_sums
import pytest
from learning_support import SPEC, federation, linear_keras_model, traced_linear_model
from private_sums import population

import fedcontract as fc
from fedcontract.learning import algorithms
from fedcontract.learning.optimizers import build_sgdm

DATA = federation(range(3, 23))
FIVE = dict(list(DATA.items())[:5])
NOISE = fc.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.5, 5.0, 0.5)
WHOLE, HALVED = dp_accounting.GaussianDpEvent(1.5), dp_accounting.GaussianDpEvent(0.75)


def train(process, data=DATA, **options):
    return fc.simulation.train(process, data, **{"rounds": 3, "progress": False} | options)


@pytest.fixture(scope="module")
def private():
    return algorithms.build_unweighted_fed_avg(
        traced_linear_model(), build_sgdm(0.1), build_sgdm(1.0, 0.5), model_aggregator=NOISE
    )


def direct_epsilon(event, rounds):
    return dp_accounting.rdp.RdpAccountant().compose(event, rounds).get_epsilon(1e-5)


def epsilon_of(history):
    return history[-1].metrics["epsilon"]


@pytest.mark.parametrize(
    ("options", "event"),
    [
        ({"sampling_rate": 0.25}, dp_accounting.PoissonSampledDpEvent(0.25, WHOLE)),
        ({"clients_per_round": 5}, HALVED),
        ({"sampling": [["client0"]] * 3}, HALVED),
        ({"data": FIVE}, WHOLE),
    ],
)
def test_epsilon_is_that_of_the_sampler_really_used(private, options, event):
    history = train(private, **options)
    assert list(history.series("epsilon").values()) == pytest.approx(
        [direct_epsilon(event, n) for n in (1, 2, 3)]
    )
    assert [record.clients for record in history] == [()] * 3
    assert not {"clients", "bytes_up", "seconds", "train/loss"} & set(history.metric_names)


def test_a_rate_from_the_size_of_a_large_population_costs_little_more():
    data = dict.fromkeys(map(str, range(2000)), population(1)["client 0"])
    process = private_sums.process(20)
    given = epsilon_of(train(process, data, sampling_rate=0.01))
    derived = epsilon_of(train(process, data, sampling="poisson", clients_per_round=20))
    assert given < derived < 1.001 * given


def test_clients_whose_state_shows_their_rounds_earn_no_credit_for_sampling():
    process = private_sums.process(5, 1.5, keep_state=True)
    history = train(process, population(20), sampling_rate=0.25)
    assert epsilon_of(history) == pytest.approx(direct_epsilon(WHOLE, 3))
    with pytest.raises(ValueError, match="fixed size if clients keep state"):
        train(process, population(20), clients_per_round=5)


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (30, {}, "multiplies the update by 3\\."),
        (14, {}, "multiplies the update by 1.4"),
        (6, {}, "multiplies the update by 0.6"),
        (30, {"clients_per_round": 25}, "multiplies the update by 2.5"),
        (30, {"sampling_rate": 0.1}, "multiplies the update by 0.3"),
        (30, {"sampling": [list(population(30))]}, "multiplies the update by 3\\."),
        (10, {"sampling": "poisson", "clients_per_round": 10}, "10 out of 10 clients"),
        (30, {"sampling_rate": 0.3, "clients_per_round": 10}, "leave out clients_per_round"),
        (30, {"sampling_rate": 10}, "at most 1"),
    ],
)
def test_a_cohort_that_does_not_fit_is_refused_before_it_costs_anything(
    count, options, message, tmp_path
):
    with pytest.raises(ValueError, match=message):
        train(private_sums.process(10), population(count), checkpoint_dir=tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_a_function_that_gives_cohorts_is_asked_once_a_round(private, caplog):
    cohorts = iter([["client0"], ["client1"], ["client2"]])
    assert len(train(private, sampling=lambda _: next(cohorts), max_epsilon=100)) == 3
    assert "takes the cohorts of your function as given" in caplog.text


def test_a_run_stops_before_it_would_pass_its_budget(private, tmp_path):
    budget = direct_epsilon(WHOLE, 4) + 1e-6
    for _ in range(2):
        history = train(private, FIVE, rounds=9, max_epsilon=budget, checkpoint_dir=tmp_path)
        assert len(history) == 4
        assert "epsilon" in history.stop_reason


def test_epsilon_carries_on_from_the_run_that_made_the_first_state(private, tmp_path):
    first = train(private, FIVE, rounds=2)
    for state in (
        first.state,
        copy.deepcopy(first.state),
        pickle.loads(pickle.dumps(first.state)),
        private.set_model_weights(private.initialize(), first.weights),
    ):
        second = train(private, FIVE, initial_state=state)
        assert epsilon_of(second) == pytest.approx(direct_epsilon(WHOLE, 5))
    for rounds in 1, 2:
        third = train(
            private, FIVE, rounds=rounds, initial_state=second.state, checkpoint_dir=tmp_path
        )
        assert epsilon_of(third) == pytest.approx(direct_epsilon(WHOLE, 5 + rounds))
    spent = train(private, FIVE, initial_state=third.state, max_epsilon=epsilon_of(third))
    assert len(spent) == 0


def test_epsilon_carries_on_from_weights_that_the_model_has_loaded(private):
    first = train(private, FIVE, rounds=2)

    def model_fn():
        model = linear_keras_model()
        first.weights.assign_weights_to(model)
        return fc.learning.from_keras_model(model, "mse", SPEC)

    tuning = algorithms.build_unweighted_fed_avg(model_fn, build_sgdm(0.01), model_aggregator=NOISE)
    for state in None, tuning.initialize():
        history = train(tuning, FIVE, initial_state=state)
        assert epsilon_of(history) == pytest.approx(direct_epsilon(WHOLE, 5))


def two_layers(weights=None, *, freeze=False):
    """A private process whose model has loaded these weights."""

    def model_fn():
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2), keras.layers.Dense(1)])
        if weights is not None:
            model.set_weights(weights)
        model.layers[0].trainable = not freeze
        return fc.learning.from_keras_model(model, "mse", SPEC)

    return algorithms.build_unweighted_fed_avg(model_fn, build_sgdm(0.01), model_aggregator=NOISE)


def test_epsilon_carries_on_from_any_layer_of_any_round_of_an_interrupted_run():
    kept = []

    def keep(history):
        kept.append(history.weights.trainable)
        if len(history) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(two_layers(), FIVE, rounds=9, callbacks=[keep])
    new_head = [np.ones([2, 1], np.float32), np.zeros([1], np.float32)]
    for process, earlier in (
        (two_layers(kept[1], freeze=True), 2),
        (two_layers([*kept[3][:2], *new_head]), 4),
        (two_layers(), 0),
    ):
        history = train(process, FIVE, rounds=1)
        assert epsilon_of(history) == pytest.approx(direct_epsilon(WHOLE, earlier + 1))


def test_the_ledger_of_a_run_with_no_guarantee_gives_none(private):
    plain = algorithms.build_unweighted_fed_avg(traced_linear_model(), build_sgdm(0.1))
    for first in train(plain, FIVE), train(private, FIVE, noise_key=2):
        state = private.set_model_weights(private.initialize(), first.weights)
        second = train(private, FIVE, initial_state=state, privacy_spent=first.privacy_spent)
        assert epsilon_of(second) == np.inf


def test_an_older_ledger_does_not_undercut_what_a_state_has_cost(private):
    first = train(private, FIVE, rounds=1)
    second = train(private, FIVE, initial_state=first.state)
    for stated in first.privacy_spent, second.privacy_spent:
        third = train(private, FIVE, initial_state=second.state, privacy_spent=stated)
        assert epsilon_of(third) == pytest.approx(direct_epsilon(WHOLE, 7))
    for wrong in 0.0, epsilon_of(second), fc.learning.PrivacyAccountant():
        with pytest.raises(TypeError, match="Expected a ledger"):
            train(private, FIVE, initial_state=second.state, privacy_spent=wrong)


def test_reports_that_name_the_cohort_earn_no_credit_for_sampling():
    process = algorithms.build_unweighted_fed_avg(
        traced_linear_model(), build_sgdm(0.1), model_aggregator=NOISE, report_client_updates=True
    )
    assert epsilon_of(train(process, sampling_rate=0.25)) == pytest.approx(direct_epsilon(WHOLE, 3))


def test_a_baseline_without_noise_needs_a_cohort_that_fits_too():
    process = algorithms.build_unweighted_fed_avg(
        traced_linear_model(), build_sgdm(0.1), model_aggregator=fc.learning.dp_aggregator(0.0, 5)
    )
    with pytest.raises(ValueError, match="multiplies the update by 4\\."):
        train(process)
    assert train(process, clients_per_round=5)[-1].metrics["clients"] == 5


def test_a_stated_cost_counts_once_whatever_the_folder_holds(tmp_path):
    def crash(_):
        raise KeyboardInterrupt

    def spent(rounds, multiplier=1.0, **options):
        process = private_sums.process(5, multiplier)
        history = train(process, population(5), rounds=rounds, checkpoint_dir=tmp_path, **options)
        return {x["noise_multiplier"]: x["rounds"] for x in history.privacy_spent}

    def ledger(multiplier, rounds):
        return [{"noise_multiplier": multiplier, "sampling_rate": 1.0, "rounds": rounds}]

    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            spent(1, 20.0, central_evaluation=crash)
    assert spent(1, privacy_spent=ledger(0.5, 1)) == {20: 3, 0.5: 1, 1: 1}
    for rounds in 2, 3:
        assert spent(rounds, privacy_spent=ledger(1.0, 50)) == {20: 3, 0.5: 1, 1: 50 + rounds}


def test_a_first_state_of_unknown_past_needs_its_cost_stated(private):
    fresh = private.initialize()
    assert len(train(private, FIVE, initial_state=fresh)) == 3
    by_hand = private.next(fresh, FIVE).state
    only_its_momentum = private.set_model_weights(by_hand, private.get_model_weights(fresh))
    with_a_known_key = train(private, FIVE, noise_key=1).state
    for state in by_hand, only_its_momentum, with_a_known_key:
        with pytest.raises(ValueError, match="privacy_spent="):
            train(private, FIVE, initial_state=state)
    accountant = fc.learning.PrivacyAccountant()
    accountant.record(private.privacy, sampling_rate=1.0)
    for spent, rounds in (accountant.ledger, 4), ([], 3):
        history = train(private, FIVE, initial_state=by_hand, privacy_spent=spent)
        assert epsilon_of(history) == pytest.approx(direct_epsilon(WHOLE, rounds))
        assert history.privacy_spent == [accountant.ledger[0] | {"rounds": rounds}]


def test_private_cohorts_and_noise_follow_no_seed_unless_the_key_is_fixed(private, caplog):
    def run(**options):
        opened = []

        class Watched(dict):
            def __getitem__(self, client):
                opened.append(client)
                return super().__getitem__(client)

        history = train(private, Watched(DATA), sampling="poisson", clients_per_round=10, **options)
        return opened, history.weights.trainable[1].item()

    first, second = run(), run()
    assert first[0] != second[0]
    assert first[1] != second[1]
    assert "no privacy holds" not in caplog.text
    assert run(noise_key=7) == run(noise_key=7) != run(noise_key=8)
    assert "no privacy holds" in caplog.text


def test_a_run_that_is_not_private_may_have_a_rate_too():
    process = algorithms.build_weighted_fed_avg(traced_linear_model(), build_sgdm(0.1))
    by_rate = train(process, sampling_rate=0.25)
    by_size = train(process, sampling="poisson", clients_per_round=5)
    assert [x.clients for x in by_rate] == [x.clients for x in by_size]
    assert np.array_equal(by_rate.weights.trainable[0], by_size.weights.trainable[0])
