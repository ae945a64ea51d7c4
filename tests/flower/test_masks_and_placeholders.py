"""Models that are not finite on purpose, first models that stand in, and runs that never train."""

import numpy as np
import pytest
from flower.support import Gathering, client_fn_of, fitted, model, run, virtual
from flower.test_strategies import OPTIONS, SOUND, every_strategy, make, merged
from ml_dtypes import bfloat16

import fedcontract as fc
import fedcontract.flower as fl
from fedcontract.flower.server.strategy import FedAdam, FedAvg, Krum
from fedcontract.flower.server.strategy.aggregate import aggregate

pytestmark = pytest.mark.usefixtures("warm_workers")

MASK = np.triu(np.full((3, 3), -np.inf, np.float32), 1)
ODD = np.array([np.inf, np.nan, -np.inf, 2.0])
UNTRAINED = "No round has changed the model"


def with_arrays(*extra):
    return [([*arrays, *extra], count) for arrays, count in SOUND]


def causes(failures):
    records = [getattr(failure, "record", failure) for failure in failures]
    return {x.client_id: f"{x.error_type}: {x.message}" for x in records}


@every_strategy
def test_constants_that_are_not_finite_stay_and_change_no_other_weight(kind):
    constants = [MASK, ODD, np.array(np.inf, np.float16), np.array([-np.inf, 0], bfloat16)]
    strategy, plain = make(kind, [0.0, 0.0], *constants), make(kind)
    for number in (1, 2, 3):
        got = merged(strategy, with_arrays(*constants), number)
        assert repr(got) == repr([*merged(plain, SOUND, number), *constants])


@every_strategy
def test_array_trains_around_its_fixed_infinities(kind):
    updates = [([[*weights, -np.inf]], count) for (weights,), count in SOUND]
    (got,) = merged(make(kind, [0.0, 0.0, -np.inf]), updates)
    assert got.tolist() == [*merged(make(kind), SOUND)[0], -np.inf]


@every_strategy
def test_bounds_that_start_at_infinity_take_the_clients_values(kind):
    got = merged(make(kind, [0.0, 0.0], [np.inf, -np.inf]), with_arrays([1.0, -np.inf]))
    assert got[1].tolist() == [1, -np.inf]


@every_strategy
@pytest.mark.parametrize("spoilt", [MASK.T, -MASK, MASK + np.nan])
@pytest.mark.parametrize("first", [[[0.0, 0.0], MASK], [[0.0, 0.0], np.zeros((3, 3))], [[0.0]]])
def test_client_that_diverges_beside_a_mask_is_refused(kind, spoilt, first):
    updates, failures = [([[1.0, 1.0], spoilt], 1), *with_arrays(MASK)], []
    got = merged(make(kind, *first), updates, failures=failures)
    assert causes(failures) == {"0": "UpdateRefused: Array 1 holds a NaN or an infinity."}
    assert repr(got) == repr(merged(make(kind, *first), updates[1:]))
    np.testing.assert_array_equal(got[1], MASK)


@pytest.mark.parametrize(
    ("first", "diverged"),
    [
        ([0.0, 0.0], [1, np.inf]),
        ([0.0, 0.0], [-np.inf] * 2),
        ([0.0], [1, np.nan]),
        ([1.0, 2.0], [1, -np.inf]),
    ],
)
def test_clients_that_diverge_alike_do_not_make_a_mask(first, diverged):
    assert merged(make(FedAvg, first), [([diverged], 1)] * 3) is None


def test_constant_that_is_all_minus_infinity_may_follow_a_placeholder():
    got = merged(make(FedAvg, [0.0]), with_arrays(np.array(-np.inf)))
    assert repr(got) == repr([*merged(make(FedAvg), SOUND), np.array(-np.inf)])


def test_krum_measures_distances_around_a_mask():
    updates = [([[x], MASK], 1) for x in (50.0, 1.0, 2.0, 4.0)]
    updates.insert(1, ([[1.5], np.zeros((3, 3))], 1))
    got = merged(Krum(initial_parameters=model([0.0], MASK), num_malicious_clients=1), updates)
    assert repr(got) == repr([np.array([2.0]), MASK])


def test_own_strategy_can_average_models_with_a_mask():
    np.testing.assert_array_equal(aggregate(with_arrays(MASK))[1], MASK)
    with pytest.raises(ValueError, match="Result 0 is refused"):
        aggregate([([[1.0, 1.0], MASK.T], 1), *with_arrays(MASK)])


@every_strategy
@pytest.mark.parametrize("first", [[], [[]], [np.ones(5)], [[1], [2]], [["none"]]])
def test_placeholder_gives_way_to_the_clients_aggregate(kind, first):
    strategy, failures = kind(initial_parameters=model(*first), **OPTIONS[kind]), []
    got = merged(strategy, [([[7.0] * 3], 1), *SOUND], failures=failures)
    assert list(causes(failures)) == ["0"]
    steps = hasattr(strategy, "current_weights")
    np.testing.assert_array_equal(got, merged(make(FedAvg if steps else kind), SOUND))
    later = [([np.add(weights, 1)], count) for (weights,), count in SOUND]
    np.testing.assert_array_equal(merged(strategy, later, 2), merged(make(kind, *got), later, 2))


@every_strategy
@pytest.mark.parametrize("first", [[0.0], 0, [0, 0]])
def test_placeholder_that_broadcasts_is_the_start_of_the_step(kind, first):
    np.testing.assert_array_equal(merged(make(kind, first), SOUND), merged(make(kind), SOUND))


def test_model_that_a_client_has_trained_is_no_placeholder():
    odd = [([[7.0] * 3], 1)] * 4
    assert merged(make(FedAvg, [1.0, 1.0]), [SOUND[0], *odd])[0].shape == (2,)
    assert merged(make(FedAvg), [SOUND[0], *odd[:2]])[0].shape == (2,)
    assert merged(make(FedAvg), [([[0.0, 0.0]], 1), *odd[:2]])[0].shape == (3,)
    assert merged(make(FedAvg), [([[0.0, 0.0]], 1)] * 2 + odd[:2])[0].shape == (2,)


def test_client_that_is_sampled_alone_replaces_only_a_model_of_zeros():
    def shape(first):
        strategy = make(FedAvg, first, fraction_fit=0, min_fit_clients=1)
        manager = fl.server.SimpleClientManager()
        for proxy, _ in fitted(*SOUND):
            manager.register(proxy)
        strategy.configure_fit(1, strategy.initial_parameters, manager)
        return (got := merged(strategy, SOUND[:1])) and got[0].shape

    assert shape([0.0]) == (2,) and shape([0.5]) is None


def test_run_with_a_mask_trains_from_a_placeholder_and_names_bad_clients(engine):
    def fit(number, arrays, config, state):
        state["fits"] = state.get("fits", 0) + 1
        weights = arrays[0] + np.full((1, 3), number, np.float32)
        bad = {3: [arrays[0]], 4: [weights, MASK.T], 5: [weights * np.nan, MASK]}
        return bad.get(number, [weights, MASK]), 1 + number, {"fits": state["fits"]}

    history, models = run(
        engine,
        fit,
        count=7,
        rounds=2,
        initial_parameters=model(np.zeros(1)),
        fit_metrics_aggregation_fn=lambda pairs: {"fits": [x["fits"] for _, x in pairs]},
    )
    step = np.average([0, 1, 2, 6], weights=[1, 2, 3, 7])
    np.testing.assert_allclose([x[0] for x in models[1:]], [[[step] * 3], [[2 * step] * 3]])
    np.testing.assert_array_equal(models[-1][1], MASK)
    assert history.metrics_distributed_fit["fits"] == [(1, [1] * 4), (2, [2] * 4)]
    for number in (1, 2):
        assert causes(x for x in history.failures if x.round == number) == {
            "3": "UpdateRefused: It has 1 arrays, but the model has 2.",
            "4": "UpdateRefused: Array 1 holds a NaN or an infinity.",
            "5": "UpdateRefused: Array 0 holds a NaN or an infinity.",
        }


def test_only_client_replaces_any_placeholder(engine):
    _, models = run(engine, lambda *_: ([[1.0, 2.0]], 1, {}), 1, initial_parameters=model([9.0]))
    assert models[-1][0].tolist() == [1, 2]


def diverging(number, arrays, config, state):
    return [arrays[0] + (np.nan if config.get("diverges", True) else 1)], 1, {}


@pytest.mark.parametrize("kind", [FedAdam, Gathering])
def test_run_in_which_every_update_is_refused_raises_and_saves_nothing(engine, kind, tmp_path):
    saving = {"checkpoint_dir": tmp_path} if engine is virtual else {}
    with pytest.raises(fc.framework.ClientError, match=f"{UNTRAINED}.* holds a NaN") as raised:
        run(engine, diverging, count=2, rounds=2, kind=kind, config=saving)
    assert list(raised.value.failures) == ["0", "1"]
    assert not list(tmp_path.glob("*.ckpt"))


def test_checkpoint_of_an_untrained_model_does_not_end_as_if_all_were_well(tmp_path):
    run(virtual, diverging, config={"checkpoint_dir": tmp_path, "stop_if_all_fail": False})
    with pytest.raises(fc.framework.ClientError, match=UNTRAINED):
        run(virtual, diverging, config={"checkpoint_dir": tmp_path})


def test_run_goes_on_after_a_round_in_which_every_update_is_refused():
    history, models = run(
        virtual, diverging, rounds=3, on_fit_config_fn=lambda number: {"diverges": number != 2}
    )
    assert models[-1][0].tolist() == [1, 1] and len(history.failures) == 6


@pytest.mark.parametrize(
    ("fit", "options", "cause"),
    [
        (lambda n, x, *_: ([x[0] + 1], n - 1, {}), {"accept_failures": False}, "accept_failures"),
        (lambda n, x, *_: ([[1e308, 0]], 9, {}), {"kind": FedAdam}, "would not be finite"),
        (lambda n, x, *_: ([np.ones(3 + n)], 1, {}), {}, r"has the shape \(3,\)"),
        (lambda n, x, *_: ([x[0] + 1], 0, {}), {"rounds": 2}, "no client has any examples"),
        (diverging, {"min_fit_clients": 4}, "4 clients could not be sampled from 3"),
    ],
)
def test_run_that_never_changes_the_model_says_why(fit, options, cause):
    with pytest.raises(fc.framework.ComputationError, match=f"{UNTRAINED}.*{cause}"):
        run(virtual, fit, **options)


def test_server_with_its_own_loop_raises_too():
    class Own(fl.server.Server):
        def fit(self, num_rounds, timeout):
            self.parameters = model([0.0])
            self.fit_round(1, timeout)
            return fl.server.History(), 0.0

    server = Own(client_manager=fl.server.SimpleClientManager())
    with pytest.raises(fc.framework.ClientError, match=UNTRAINED):
        virtual(client_fn_of(diverging), 2, None, None, server=server)


def test_clients_with_no_fit_may_only_evaluate():
    class Judge(fl.client.NumPyClient):
        def evaluate(self, parameters, config):
            return 0.5, 1, {}

    def start(**options):
        strategy = FedAvg(initial_parameters=model([0.0]), **options)
        return virtual(lambda context: Judge(), 2, None, strategy)

    assert start().losses_distributed == [(1, 0.5)]
    with pytest.raises(fc.framework.ComputationError, match="no client has a method named fit"):
        start(fraction_evaluate=0)
