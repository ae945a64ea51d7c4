"""The private mean: its bound, its noise, and what else it releases."""

import logging

import numpy as np
import pytest
import tensorflow as tf
from ml_dtypes import bfloat16, finfo

import fedcontract as fc
from fedcontract.aggregators import DifferentiallyPrivateFactory, GaussianMechanism
from fedcontract.framework import ExecutionContext, LocalExecutor, ReferenceExecutor, use_context

fixed = DifferentiallyPrivateFactory.gaussian_fixed
adaptive = DifferentiallyPrivateFactory.gaussian_adaptive

PAIR = fc.TensorType(np.float32, [2])
LONG = fc.TensorType(np.float32, [200_000])


def one_round(factory, value_type, values):
    process = factory.create(value_type)
    return process.next(process.initialize(), values)


def keyed():
    return use_context(ExecutionContext(ReferenceExecutor(), noise_key=0))


def test_values_are_clipped_as_a_whole_and_divided_by_the_expected_count(executor):
    values = [{"a": 3.0, "b": [0.0, 4.0]}, {"a": 0.1, "b": [0.2, 0.0]}]
    result = one_round(fixed(0, 4, clip=1.0), {"a": np.float32, "b": PAIR}, values).result
    np.testing.assert_allclose([result["a"], *result["b"]], [0.175, 0.05, 0.2], 1e-6)


@pytest.mark.parametrize("clients", [0, 3])
def test_noise_has_the_stated_deviation_even_with_no_clients(clients):
    values = [np.full(LONG.shape, 2e-3, np.float32)] * clients
    with keyed():
        result = one_round(fixed(1.5, 10, clip=2.0), LONG, values).result
        exact = one_round(fixed(0, 10, clip=2.0), LONG, values).result
    noise = result - exact
    assert noise.std() == pytest.approx(1.5 * 2.0 / 10, rel=0.005)
    assert abs(noise.mean()) < 4 * noise.std() / np.sqrt(noise.size)


def test_adaptive_noise_leaves_room_for_the_count_and_uses_the_clip_of_this_round():
    factory = adaptive(1.2, 15, initial_l2_norm_clip=2.0, learning_rate=1.0)
    process, for_values = factory.create(LONG), (1.2**-2 - (2 * 15 / 20) ** -2) ** -0.5
    assert factory.privacy == GaussianMechanism(1.2, 15)
    with keyed():
        state, clip = process.initialize(), 2.0
        for _ in range(2):
            state, result, measurements = process.next(
                state, [np.zeros(LONG.shape, np.float32)] * 15
            )
            assert result.std() == pytest.approx(for_values * clip / 15, rel=0.005)
            clip = measurements["dp_query_metrics"]["clip"]
    assert clip < 1


@pytest.mark.parametrize(("given", "stddev"), [(None, 5.0), (8.0, 8.0)])
def test_the_count_has_the_stated_noise_apart_from_that_of_the_values(given, stddev):
    process = adaptive(1.0, 100, 1.0, learning_rate=1.0, clipped_count_stddev=given).create(
        np.float32
    )
    with keyed():
        state = process.initialize()
        outputs = [process.next(state, []) for _ in range(1000)]
    count_noise = [-100 * np.log(x.measurements["dp_query_metrics"]["clip"]) for x in outputs]
    assert np.std(count_noise) == pytest.approx(stddev, rel=0.07)
    assert abs(np.corrcoef(count_noise, [x.result for x in outputs])[0, 1]) < 0.1


def test_the_adaptive_clip_follows_the_paper(executor):
    values = np.random.default_rng(0).normal(size=(9, 2)).astype(np.float32)
    norms = np.linalg.norm(values, axis=1)
    process = adaptive(0, 10, 0.5, 0.7, learning_rate=0.9).create(PAIR)
    state, clip = process.initialize(), 0.5
    for _ in range(5):
        state, result, measurements = process.next(state, list(values))
        np.testing.assert_allclose(result, np.minimum(1, clip / norms) @ values / 10, 1e-4)
        clip *= np.exp(-0.9 * (np.sum((norms <= clip) - 0.5) / 10 + 0.5 - 0.7))
        assert measurements["dp_query_metrics"]["clip"] == pytest.approx(clip, rel=1e-5)


@pytest.mark.parametrize(("norm", "limit"), [(0.0, 1e-12), (1e19, 1e18)])
def test_the_adaptive_clip_never_reaches_zero_or_infinity(norm, limit):
    output = one_round(adaptive(0, 1, learning_rate=1e4), PAIR, [[norm, 0.0]])
    assert output.measurements["dp_query_metrics"]["clip"] == np.float32(limit)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 3e38])
@pytest.mark.parametrize(
    "factory", [fixed(1, 20, 1.0), adaptive(1, 20, 1.0)], ids=["fixed", "adaptive"]
)
def test_a_value_with_no_finite_norm_is_as_if_its_client_had_not_come(factory, bad, executor):
    def run(*others):
        with use_context(ExecutionContext(executor, noise_key=0)):
            output = one_round(factory, (PAIR, np.float32), [([3.0, 4.0], 1.0), *others])
        return np.hstack(fc.structure.flatten(output))

    assert np.isfinite(run()).all()
    np.testing.assert_array_equal(run(([bad, 0.5], 0.5)), run())


def test_a_fused_stage_clips_and_drops_as_the_reference_does(caplog):
    process = adaptive(1, 20, 1.0).create(PAIR)

    @fc.federated_computation(process.state_type, fc.FederatedType(PAIR, fc.CLIENTS))
    def after_a_leaf(state, values):
        return process.next(
            state, fc.federated_map(fc.tf_computation(lambda x: tf.negative(x)), values)
        )

    def run(executor):
        values = [[3.0, 4.0], [np.nan, 1.0], [0.0, 0.0], [np.inf, 1.0], [0.1, 0.2], [3e38, 0.0]] * 4
        with use_context(ExecutionContext(executor, noise_key=0)):
            return np.hstack(fc.structure.flatten(after_a_leaf(1.0, values)))

    with caplog.at_level(logging.DEBUG, "fedcontract"):
        fused = run(LocalExecutor())
    (message,) = [message for message in caplog.messages if message.startswith("fuse:")]
    assert "built a graph" in message
    np.testing.assert_allclose(fused, run(ReferenceExecutor()), 1e-5, equal_nan=False)


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("clip", [1e-12, 0.3])
def test_no_client_moves_the_sum_by_more_than_the_clip(dtype, clip):
    process = fixed(0, clip, clip).create(fc.TensorType(dtype, [50]))  # The result is sum / clip.
    rng, largest = np.random.default_rng(0), np.log10(finfo(dtype).max) - 1
    for exponent in np.linspace(-min(largest, 45), min(largest, 45), 30):
        value = (rng.normal(size=50) * 10.0**exponent).astype(dtype)
        result = process.next(process.initialize(), [value]).result
        assert result.dtype == dtype
        assert np.linalg.norm(result.astype(np.float64)) <= 1 + max(1e-6, float(finfo(dtype).eps))


def test_noise_is_added_before_a_bfloat16_total_is_rounded():
    # The total 2056 lies halfway between two numbers, so even faint noise decides between them.
    values = [np.full(1000, x, bfloat16) for x in (2048, 8)]
    result = one_round(fixed(1e-6, 1, 1e5), fc.TensorType(bfloat16, [1000]), values).result
    assert set(result.tolist()) == {2048, 2064} and 400 < np.sum(result == 2064) < 600


def test_half_precision_values_are_added_without_overflow(executor):
    assert one_round(fixed(0, 4, 1e5), np.float16, [np.float16(6e4)] * 4).result == 6e4


def test_a_round_that_is_run_again_gets_new_noise(executor):
    process = fixed(1, 1, 1).create(PAIR)
    state = process.initialize()

    def run():
        with use_context(ExecutionContext(executor, seed=0)):
            return process.next(state, [[1.0, 0.0]]).result

    assert (run() != run()).all()


def test_no_measurement_or_state_is_free_of_noise():
    assert fc.structure.flatten(one_round(fixed(1, 20, 1), PAIR, [[1.0, 0.0]])[::2]) == []
    first, second = (
        one_round(adaptive(1, 1000, learning_rate=5), PAIR, [[1.0, 0.0]]) for _ in "12"
    )
    state, clip = fc.structure.flatten(first[::2])
    assert state == clip != second.state


def test_with_a_fixed_clip_only_the_clipped_values_leave_a_client():
    (stage,) = fc.framework.compile(fixed(1, 20, 1).create(PAIR).next).plan.stages
    assert [total.type for total in stage.totals] == [PAIR] and not stage.outputs


@pytest.mark.parametrize("multiplier", [0, 0.5])
def test_privacy_is_claimed_exactly_when_the_contract_has_noise(multiplier):
    for factory in (fixed(multiplier, 8, 1), adaptive(multiplier, 8, clipped_count_stddev=2)):
        assert factory.privacy == (GaussianMechanism(0.5, 8) if multiplier else None)
        contract = str(fc.framework.parse(factory.create(PAIR).next))
        assert ("federated_noise" in contract) == bool(multiplier)


def test_a_saved_process_keeps_no_key():
    def saved():
        with keyed():
            next_fn = adaptive(1, 20).create(PAIR).next
        return fc.framework.serialize_computation(next_fn).SerializeToString()

    assert saved() == saved()
    first, second = (fc.framework.deserialize_computation(saved())(0.1, []) for _ in "12")
    assert (first.result != second.result).all()


@pytest.mark.parametrize(
    ("value_type", "message"),
    [
        ({"kernel": PAIR, "steps": np.int64}, r"got int64 at value\.steps"),
        ([PAIR, [np.bool_]], r"got bool at value\[1\]\[0\]"),
        (fc.TensorType(np.float32, [None]), "known shape"),
        (fc.FederatedType(np.float32, fc.CLIENTS), "no placement"),
    ],
)
def test_what_noise_cannot_cover_is_refused_by_name(value_type, message):
    with pytest.raises(TypeError, match=message):
        fixed(0, 1, 1).create(value_type)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: fixed(-1, 1, 1), ValueError, "noise_multiplier"),
        (lambda: fixed(np.nan, 1, 1), ValueError, "noise_multiplier"),
        (lambda: fixed("1", 1, 1), TypeError, "noise_multiplier"),
        (lambda: fixed(0, 0, 1), ValueError, "clients_per_round"),
        (lambda: fixed(1, 1, 0), ValueError, "clip must be from"),
        (lambda: fixed(1, 1, np.inf), ValueError, "clip must be from"),
        (lambda: adaptive(1, 10), ValueError, "clipped_count_stddev is 0.5"),
        (lambda: adaptive(1, 100, target_unclipped_quantile=50), ValueError, "from 0 to 1"),
        (lambda: adaptive(1, 100, learning_rate=-1), ValueError, "learning_rate"),
        (lambda: DifferentiallyPrivateFactory(object()), TypeError, "gaussian_fixed"),
        (lambda: GaussianMechanism(0, 1), ValueError, "noise_multiplier"),
    ],
)
def test_settings_that_make_no_sense_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
