"""Each factory equals a short NumPy version of itself, and composes with the others."""

import collections
import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fedcontract as fc
from fedcontract import aggregators as agg

pytestmark = pytest.mark.usefixtures("executor")

FLOAT = fc.TensorType(np.float32)
VECTOR = fc.TensorType(np.float32, [7])
STRUCT = fc.to_type(collections.OrderedDict(w=(np.float32, [2, 3]), b=np.float32))
quantile = agg.PrivateQuantileEstimationProcess.no_noise


def cohort(size, seed=0):
    """A row of 7 numbers for each client, with norms that differ, and the clients' weights."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(size, 7)) * rng.uniform(0.1, 3, (size, 1))
    return rows.astype(np.float32), rng.integers(1, 9, size).astype(np.float32)


def structs(rows):
    return [collections.OrderedDict(w=row[:6].reshape(2, 3), b=row[6]) for row in rows]


def flat(struct):
    return np.append(struct["w"], struct["b"])


def create(factory, value_type):
    if isinstance(factory, agg.WeightedAggregationFactory):
        return factory.create(value_type, FLOAT)
    return factory.create(value_type)


def once(factory, value_type, *per_client):
    process = create(factory, value_type)
    return process.next(process.initialize(), *map(list, per_client))


def close(got, wanted, tolerance=1e-5):
    np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


def test_means_equal_numpy():
    rows, weights = cohort(9)
    weighted = once(agg.MeanFactory(), STRUCT, structs(rows), weights)
    close(flat(weighted.result), np.average(rows, 0, weights))
    close(flat(once(agg.UnweightedMeanFactory(), STRUCT, structs(rows)).result), rows.mean(0))
    ignoring = agg.as_weighted_aggregator(agg.UnweightedMeanFactory())
    close(once(ignoring, VECTOR, rows, weights).result, rows.mean(0))


def test_half_floats_do_not_overflow_on_the_way():
    half = fc.TensorType(np.float16, [2])
    factory = agg.clipping_factory(500.0, agg.MeanFactory())
    result = once(factory, half, [np.float16([3000, 4000])] * 3, [1e5] * 3).result
    np.testing.assert_array_equal(result, np.float16([300, 400]), strict=True)


@pytest.mark.parametrize(
    ("factory", "expected"),
    [
        (agg.clipping_factory(3.0, agg.UnweightedMeanFactory()), 3),
        (agg.SecureSumFactory(bfloat16(2)), 640),
        (agg.EncodedSumFactory(), 1280),
        (agg.TrimmedMeanFactory(0.0), 4),
    ],
    ids=["clipped mean", "secure", "quantised", "trimmed"],
)
def test_bfloat16_does_not_stall_on_the_way(factory, expected):
    values = np.full((320, 1), 4, bfloat16)
    weights = [np.ones(320)] * isinstance(factory, agg.WeightedAggregationFactory)
    result = once(factory, fc.TensorType(bfloat16, [1]), values, *weights).result
    np.testing.assert_array_equal(result, np.array([expected], bfloat16), strict=True)


@pytest.mark.parametrize("secure", [False, True])
def test_adaptive_clipping_equals_numpy_over_rounds(secure):
    bounds = quantile(1.0, 0.8, 0.7, multiplier=1.5, increment=0.1, secure_estimation=secure)
    process = create(agg.clipping_factory(bounds, agg.MeanFactory()), STRUCT)
    state, estimate = process.initialize(), 1.0
    for seed in range(5):
        rows, weights = cohort(9, seed)
        state, result, measured = process.next(state, structs(rows), list(weights))
        norms, bound = np.linalg.norm(rows, axis=1), 1.5 * estimate + 0.1
        close(flat(result), np.average(rows * np.minimum(1, bound / norms)[:, None], 0, weights))
        close(measured["clipping_norm"], bound)
        assert measured["clipped_count"] == np.sum(norms > bound)
        estimate *= math.exp(0.7 * (0.8 - np.mean(norms <= estimate)))


@pytest.mark.parametrize("order", [1.0, 2.0, math.inf])
def test_adaptive_zeroing_equals_numpy_over_rounds(order):
    factory = agg.zeroing_factory(quantile(3.0, 0.6, 1.0), agg.SumFactory(), order)
    process = factory.create(STRUCT)
    state, estimate = process.initialize(), 3.0
    for seed in range(4):
        rows, _ = cohort(9, seed)
        state, result, measured = process.next(state, structs(rows))
        is_kept = np.linalg.norm(rows, order, axis=1) <= estimate
        close(flat(result), rows[is_kept].sum(0))
        assert measured["zeroed_count"] == np.sum(~is_kept)
        estimate *= math.exp(0.6 - is_kept.mean())


@pytest.mark.parametrize("bound", [100.0, math.inf])
def test_zeroing_removes_values_that_are_not_finite(bound):
    rows, _ = cohort(4)
    rows[0, 2], rows[1, 6] = np.nan, -np.inf
    output = once(agg.zeroing_factory(bound, agg.SumFactory()), STRUCT, structs(rows))
    close(flat(output.result), rows[2:].sum(0))
    assert output.measurements["zeroed_count"] == 2


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("bound", [2.0, quantile(2.0, 0.5, 1.0)], ids=["fixed", "adaptive"])
def test_clipping_replaces_a_value_that_is_not_finite_by_zeros(bound, bad):
    rows = np.float32([[1e6] * 6 + [bad], [0.5] * 7])
    process = agg.clipping_factory(bound, agg.SumFactory()).create(STRUCT)
    state, result, measured = process.next(process.initialize(), structs(rows))
    close(flat(result), rows[1])
    assert measured["clipped_count"] == 1
    close(process.next(state, []).measurements["clipping_norm"], 2.0)


def test_an_estimate_stays_when_nobody_comes_and_can_be_mapped():
    halve = fc.federated_computation(
        lambda x: fc.federated_map(lambda y: y / 2, x), fc.FederatedType(np.float32, fc.SERVER)
    )
    process = quantile(4.0, 0.5, 1.0).map(halve)
    state = process.next(process.initialize(), [])
    assert process.report(state) == 2.0
    close(process.report(process.next(state, [1.0, 2.0])), 2 * math.exp(-0.5))


def test_an_estimation_process_checks_its_report():
    process = quantile(4.0, 0.5, 1.0)
    of_ints = fc.federated_computation(lambda x: x, fc.FederatedType(np.int32, fc.SERVER))
    with pytest.raises(TypeError, match="for report"):
        fc.templates.EstimationProcess(process.initialize, process.next, of_ints)


def test_quantisation_is_unbiased_and_differs_by_client_and_round():
    row = np.float32([0, 0.1, 0.3, 0.5, 0.77, 0.9, 1])
    process = agg.EncodedSumFactory(quantization_bits=1).create(VECTOR)
    first = process.next(process.initialize(), [row] * 200)
    second = process.next(first.state, [row] * 200)
    for total in (first.result, second.result):
        np.testing.assert_array_equal(total, np.round(total))
        assert np.all(np.abs(total - 200 * row) <= 4 * np.sqrt(200 * row * (1 - row)))
    assert not np.array_equal(first.result, second.result)
    np.testing.assert_array_equal(process.next(first.state, [row] * 200).result, second.result)


@pytest.mark.parametrize(("bits", "sent"), [(3, "uint8"), (8, "uint8"), (16, "uint16")])
def test_quantisation_picks_a_neighbouring_level_and_sends_small_integers(bits, sent):
    (row,), _ = cohort(1)
    process = agg.EncodedSumFactory(quantization_bits=bits).create(VECTOR)
    result = process.next(process.initialize(), [row]).result
    step = np.ptp(row) / (2**bits - 1)
    assert np.all(np.abs(result - row) <= step + 1e-6)
    levels = (result.astype(np.float64) - row.min()) / step
    np.testing.assert_allclose(levels, np.round(levels), atol=0.02)
    assert f"{sent}[7]" in str(fc.framework.compile(process.next))


def test_quantisation_leaves_integers_small_tensors_and_constants_exact():
    types = fc.to_type([(np.int64, [3]), (np.float32, [2]), (np.float32, [3])])
    value = [np.int64([2**60 + 1, 0, -5]), np.float32([0.1, 0.7]), np.float32([0.3] * 3)]
    factory = agg.EncodedSumFactory.quantize_above_threshold(1, threshold=2)
    for got, each in zip(once(factory, types, [value] * 2).result, value, strict=True):
        np.testing.assert_array_equal(got, each + each, strict=True)


@pytest.mark.parametrize(("upper", "lower"), [(2.0, None), (1.3, -0.4), (3.0, 0.5), (-0.5, -2.0)])
def test_secure_sum_clips_and_says_what_it_did(upper, lower):
    rows, _ = cohort(9)
    output = once(agg.SecureSumFactory(upper, lower), STRUCT, structs(rows))
    lower = -upper if lower is None else lower
    close(flat(output.result), rows.clip(lower, upper).sum(0), 1e-6)
    assert output.measurements == {
        "secure_upper_clipped_count": (rows > upper).any(1).sum(),
        "secure_lower_clipped_count": (rows < lower).any(1).sum(),
        "secure_upper_threshold": upper,
        "secure_lower_threshold": lower,
        "secure_clipped_elements": ((rows > upper) | (rows < lower)).sum(),
        "secure_masking_is_simulated": True,
    }


def test_secure_sum_follows_an_adaptive_bound():
    process = agg.SecureSumFactory(quantile(1.0, 0.9, 1.0)).create(VECTOR)
    state, bound = process.initialize(), 1.0
    for seed in range(4):
        rows, _ = cohort(9, seed)
        state, result, _ = process.next(state, list(rows))
        close(result, rows.clip(-bound, bound).sum(0))
        bound *= math.exp(0.9 - np.mean(np.abs(rows).max(1) <= bound))


def test_secure_sum_keeps_integers_and_zeros_exact():
    types = fc.to_type([(np.int8, [2]), np.float64])
    values = [[np.int8([-7, 100]), 0.0], [np.int8([-100, 3]), 0.0]]
    integers, zero = once(agg.SecureSumFactory(21, -10), types, values).result
    np.testing.assert_array_equal(integers, np.int8([-17, 24]), strict=True)
    assert zero == 0


def test_secure_sum_fails_where_its_total_would_be_wrong():
    with pytest.raises(fc.framework.ComputationError, match="does not fit in int8"):
        once(agg.SecureSumFactory(100), fc.TensorType(np.int8), [100, 100])
    with pytest.raises(fc.framework.ComputationError, match="cannot add NaN"):
        once(agg.SecureSumFactory(1.0), FLOAT, [0.5, np.nan])


def trimmed_mean(rows, fraction):
    cut = int(fraction * len(rows))
    return np.sort(rows, 0)[cut : len(rows) - cut].mean(0)


def krum(rows, bad, selected):
    distances = np.sort(((rows[:, None].astype(np.float64) - rows) ** 2).sum(-1))
    scores = distances[:, 1 : 1 + max(len(rows) - bad - 2, 1)].sum(1)
    return rows[np.argsort(scores, kind="stable")[:selected]].mean(0)


@pytest.mark.parametrize(
    ("factory", "reference"),
    [
        (agg.MedianFactory(), lambda rows: np.median(rows, 0)),
        (agg.TrimmedMeanFactory(0.25), lambda rows: trimmed_mean(rows, 0.25)),
        (agg.KrumFactory(2), lambda rows: krum(rows, 2, 1)),
        (agg.KrumFactory(1, num_selected=3), lambda rows: krum(rows, 1, 3)),
    ],
    ids=["median", "trimmed", "krum", "multi-krum"],
)
def test_robust_factories_count_each_present_client_once(factory, reference):
    process = create(factory, STRUCT)
    for present in (0, 1, 2, 8, 11):
        rows, weights = cohort(present + 2, seed=present)
        weights[0], rows[-1, 3] = 0, np.nan
        if present > 2:
            rows[1], weights[1] = 3e38, 1e9
        output = process.next(process.initialize(), structs(rows), list(weights))
        close(flat(output.result), reference(rows[1:-1]) if present else np.zeros(7))
        assert output.measurements == {"held_count": present + 2, "present_count": present}
    close(flat(process.next(process.initialize(), [], []).result), np.zeros(7))


class GrowingSum(agg.UnweightedAggregationFactory):
    """A user's factory, with a state: the sum times the number of the round."""

    def create(self, value_type):
        initialize = fc.federated_computation(lambda: fc.federated_value(1.0, fc.SERVER))

        @fc.federated_computation(
            initialize.type_signature.result, fc.FederatedType(value_type, fc.CLIENTS)
        )
        def step(state, value):
            result = fc.federated_map(lambda n, total: total * n, (state, fc.federated_sum(value)))
            renewed = fc.federated_map(lambda n: n + 1, state)
            return fc.templates.MeasuredProcessOutput(renewed, result, state)

        return fc.templates.AggregationProcess(initialize, step)


def test_a_users_factory_keeps_its_state_and_measurements_inside_ours():
    factory = agg.zeroing_factory(9.0, agg.clipping_factory(5.0, agg.MeanFactory(GrowingSum())))
    process = create(factory, fc.TensorType(np.float32, [2]))
    state = process.initialize()
    for number in (1, 2):
        state, result, measured = process.next(state, [[6.0, 8.0], [0.0, 99.0]], [3.0, 1.0])
        close(result, [2.25 * number, 3.0 * number])
        assert measured["zeroing"]["clipping"]["mean_value"] == number


def test_zeroing_removes_nan_in_a_step_fused_with_tensorflow():
    vector = fc.TensorType(np.float32, [100])
    process = agg.zeroing_factory(9.0, agg.SumFactory()).create(vector)
    doubled = fc.tf_computation(lambda x: 2 * x, vector)

    @fc.federated_computation(fc.FederatedType(vector, fc.CLIENTS))
    def total(values):
        return process.next(process.initialize(), fc.federated_map(doubled, values)).result

    rows = np.ones((4, 100), np.float32)
    rows[0, 0] = rows[1, 41] = rows[2, 99] = np.nan
    close(total(list(rows)), np.full(100, 2.0))
