"""What the built-in strategies make of sound and unsound results."""

from types import SimpleNamespace

import numpy as np
import pytest
from flower.support import OK, fitted, model
from ml_dtypes import bfloat16

from fedcontract.flower.common import EvaluateRes, Parameters, parameters_to_ndarrays
from fedcontract.flower.server.strategy import (
    FedAdagrad,
    FedAdam,
    FedAvg,
    FedAvgM,
    FedMedian,
    FedProx,
    FedTrimmedAvg,
    FedYogi,
    Krum,
)
from fedcontract.flower.server.strategy.aggregate import (
    aggregate,
    aggregate_inplace,
    aggregate_krum,
    aggregate_median,
    aggregate_trimmed_avg,
)

OPTIONS = {
    FedAvg: {},
    FedProx: {"proximal_mu": 0.1},
    FedAvgM: {"server_momentum": 0.9},
    FedAdam: {},
    FedYogi: {},
    FedAdagrad: {},
    FedMedian: {},
    FedTrimmedAvg: {},
    Krum: {"num_clients_to_keep": 9},
}
every_strategy = pytest.mark.parametrize("kind", OPTIONS)
SOUND = [([[1.0, 2.0]], 1), ([[2.0, 5.0]], 3), ([[4.0, 3.0]], 2)]


def make(kind, *first, **options):
    return kind(initial_parameters=model(*first or [[0.0, 0.0]]), **OPTIONS[kind], **options)


def merged(strategy, updates, server_round=1, failures=None):
    failures = [] if failures is None else failures
    parameters, _ = strategy.aggregate_fit(server_round, fitted(*updates), failures)
    return parameters and parameters_to_ndarrays(parameters)


@every_strategy
@pytest.mark.parametrize(
    ("update", "cause"),
    [
        (([[9.0]], 1), "Array 0 has the shape (1,), but the model's has (2,)"),
        (([[9.0, 9.0], [9.0]], 1), "It has 2 arrays, but the model has 1"),
        (([[9.0, np.nan]], 1), "Array 0 holds a NaN"),
        (([[9.0, -np.inf]], 1), "an infinity"),
        (([["a", "b"]], 1), "is no number"),
        (([[9.0, 9.0]], -1), "num_examples must be a number, 0 or more, but is -1"),
    ],
)
def test_bad_update_is_left_out_and_attributed(kind, update, cause, caplog):
    failures = []
    got = merged(make(kind), [update, *SOUND], failures=failures)
    np.testing.assert_array_equal(got, merged(make(kind), SOUND))
    assert [(x.record.client_id, x.record.round) for x in failures] == [("0", 1)]
    assert cause in failures[0].record.message and str(failures[0]) in caplog.text
    assert merged(make(kind, accept_failures=False), [update, *SOUND]) is None


@every_strategy
def test_bytes_that_are_no_array_are_refused(kind):
    results, failures = fitted(*SOUND), []
    results[1][1].parameters = Parameters([b"\x80\x04 a pickle"], "numpy.ndarray")
    assert make(kind).aggregate_fit(1, results, failures)[0] is not None
    assert [x.record.client_id for x in failures] == ["1"]


def test_without_a_model_a_majority_decides_the_shapes_and_a_tie_decides_nothing():
    odd = ([[7.0]], 1)
    np.testing.assert_array_equal(merged(FedAvg(), [odd, *SOUND]), merged(FedAvg(), SOUND))
    assert merged(FedAvg(), [odd, SOUND[0]]) is None


def test_clients_that_agree_replace_a_placeholder_but_one_alone_does_not():
    assert merged(make(FedAvg, [0.0]), SOUND)[0].shape == (2,)
    assert merged(make(FedAvg, [0.0]), SOUND[:1]) is None


@every_strategy
def test_round_of_empty_clients_changes_nothing_and_says_why(kind, caplog):
    strategy = make(kind)
    assert merged(strategy, [([[5.0, 5.0]], 0), ([[6.0, 6.0]], 0)]) is None
    assert "no client has any examples" in caplog.text
    np.testing.assert_array_equal(merged(strategy, SOUND), merged(make(kind), SOUND))


def test_empty_client_has_no_effect_on_a_mean_whatever_it_sends():
    got = merged(make(FedAvg, accept_failures=False), [([[np.nan]], 0), *SOUND])
    np.testing.assert_allclose(got, [[15 / 6, 23 / 6]])


@every_strategy
def test_every_dtype_is_kept_and_integers_take_the_nearest(kind):
    def arrays(x):
        floats = [np.float16([x]), np.array([x], bfloat16), np.float32(x)]
        return [*floats, np.int64(x), np.uint8([x]), np.array([x > 0])]

    got = merged(make(kind, *arrays(0)), [(arrays(100), 50_000), (arrays(203), 50_000)])
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in arrays(0)]
    assert np.isfinite(got[0]).all()
    assert got[1].item() == pytest.approx(got[2].item(), rel=2**-8)
    assert [x.item() for x in got[3:]] == [152, 152, True]


def test_extreme_integers_do_not_wrap():
    top = [np.array([np.iinfo(dtype).max], dtype) for dtype in (np.int64, np.uint64, np.int8)]
    for got, wanted in zip(aggregate([(top, 1), (top, 2)]), top, strict=True):
        assert got.item() == pytest.approx(wanted.item(), rel=1e-15)


@pytest.mark.parametrize("kind", [FedAvgM, FedAdagrad, FedAdam, FedYogi])
def test_optimizer_follows_its_formula_for_five_rounds(kind):
    rng, x = np.random.default_rng(0), np.zeros(2)
    strategy, m, v = make(kind), 0.0, 0.0
    for t in range(1, 6):
        updates = [([x + rng.normal(size=2)], count) for count in (1, 3)]
        d = (updates[0][0][0] + 3 * updates[1][0][0]) / 4 - x
        if kind is FedAvgM:
            x = x + (m := 0.9 * m + d)
        elif kind is FedAdagrad:
            x = x + 0.1 * d / (np.sqrt(v := v + d**2) + 1e-9)
        elif kind is FedAdam:
            m, v = 0.9 * m + 0.1 * d, 0.99 * v + 0.01 * d**2
            x = x + np.sqrt(1 - 0.99 ** (t + 1)) / (1 - 0.9 ** (t + 1)) * 0.1 * m / (v**0.5 + 1e-9)
        else:
            m, v = 0.9 * m + 0.1 * d, v - 0.01 * d**2 * np.sign(v - d**2)
            x = x + 0.01 * m / (np.sqrt(v) + 1e-3)
        np.testing.assert_allclose(merged(strategy, updates, t)[0], x, rtol=1e-9)


@pytest.mark.parametrize("kind", [FedAdagrad, FedAdam, FedYogi])
def test_step_that_is_not_finite_is_never_committed(kind, caplog):
    strategy = make(kind)
    assert merged(strategy, [([[1e200, 0.0]], 1)]) is None
    assert "would not be finite" in caplog.text
    np.testing.assert_array_equal(merged(strategy, SOUND, 2), merged(make(kind), SOUND, 2))


def test_sum_that_overflows_is_never_committed():
    assert merged(make(FedAvg), [([[1.0, 0.0]], 10**308)] * 2) is None
    assert merged(make(FedAvg), [([[1e308, 0.0]], 10)] * 2)[0].tolist() == [1e308, 0]


@every_strategy
def test_subclass_of_any_strategy_gets_the_plain_mean_from_fedavg(kind):
    parameters, _ = FedAvg.aggregate_fit(make(kind), 1, fitted(*SOUND), [])
    assert parameters_to_ndarrays(parameters)[0].tolist() == [15 / 6, 23 / 6]


def test_each_rule_is_also_a_function():
    results = [([np.array(x) for x in arrays], count) for arrays, count in SOUND]
    for found, strategy in [
        (aggregate_inplace(fitted(*SOUND)), FedAvg()),
        (aggregate_median(results), FedMedian()),
        (aggregate_trimmed_avg(results, 0.2), FedTrimmedAvg()),
        (aggregate_krum(results, 0, 0), Krum()),
        (aggregate_krum(results, 0, 2), Krum(num_clients_to_keep=2)),
    ]:
        np.testing.assert_array_equal(found, merged(strategy, SOUND))
    with pytest.raises(ValueError, match="Result 3 is refused"):
        aggregate_median([*results, ([np.array([np.nan, 0])], 1)])


def test_momentum_survives_a_first_round_with_no_aggregate():
    strategy = make(FedAvgM)
    assert merged(strategy, []) is None
    np.testing.assert_allclose(merged(strategy, SOUND, 2), merged(make(FedAvg), SOUND))


def test_krum_takes_the_earlier_of_two_that_tie():
    rng = np.random.default_rng(0)
    for _ in range(20):
        first = rng.normal(size=50)
        updates = [([first], 1), ([first + rng.normal(size=50) / 9], 1), ([first + 5], 1)]
        np.testing.assert_array_equal(merged(Krum(), updates)[0], first)


def test_evaluation_leaves_out_bad_losses_and_empty_clients():
    def evaluate(*pairs):
        results = [
            (SimpleNamespace(cid=str(cid)), EvaluateRes(OK, loss, count, {}))
            for cid, (loss, count) in enumerate(pairs)
        ]
        failures = []
        loss, _ = FedAvg().aggregate_evaluate(1, results, failures)
        return loss, [x.record.client_id for x in failures]

    assert evaluate((1.0, 1), (np.nan, 2), (5.0, -1), (np.nan, 0), (2.0, 3)) == (1.75, ["1", "2"])
    assert evaluate((1.0, 0), (2.0, 0)) == (None, [])


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: FedAvg(initial_parameters=[np.zeros(2)]), "Use ndarrays_to_parameters"),
        (lambda: FedAvgM(server_momentum=0.5), "needs initial_parameters"),
        (lambda: FedAdam(), "initial_parameters"),
        (lambda: FedTrimmedAvg(beta=0.5), "under 0.5"),
        (lambda: Krum(num_clients_to_keep=-1), "negative"),
        (lambda: aggregate([([np.zeros(2)], 1), ([np.zeros(1)], 1)]), "Result 1 is refused"),
        (lambda: aggregate([([np.zeros(2)], 0)]), "no result has any examples"),
    ],
)
def test_bad_argument_is_named(build, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        build()
