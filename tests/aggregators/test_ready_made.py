"""The ready-made aggregators, alone and in federated averaging."""

import logging

import learning_support as support
import numpy as np
import pytest

import fedcontract as fc
from fedcontract import aggregators as agg

FLOAT = fc.TensorType(np.float32)


@pytest.mark.parametrize("weighted", [True, False])
def test_secure_aggregator_matches_the_plain_mean_in_every_round(executor, weighted):
    vector, rng = fc.TensorType(np.float32, [20]), np.random.default_rng(0)
    factory = fc.learning.secure_aggregator(weighted=weighted)
    process = factory.create(vector, FLOAT) if weighted else factory.create(vector)
    state = process.initialize()
    # The first round has elements of up to 50. Tiny updates then draw the bounds down.
    for norm in [None, *[1e-3] * 25, 50.0]:
        rows = rng.uniform(-50, 50, (3, 20))
        if norm:
            rows *= norm / np.linalg.norm(rows, axis=1, keepdims=True)
        weights = rng.choice([0.1, 1.0, 20_000.0], 3) if weighted else None
        extra = [list(np.float32(weights))] if weighted else []
        state, result, _ = process.next(state, list(np.float32(rows)), *extra)
        np.testing.assert_allclose(result, np.average(rows, 0, weights), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["robust", "compression", "secure"])
def test_a_corrupt_update_is_zeroed(executor, name):
    factory = getattr(fc.learning, f"{name}_aggregator")()
    process = factory.create(fc.TensorType(np.float32, [2]), FLOAT)
    output = process.next(process.initialize(), [[0.3, 0.6], [1e9, 0], [np.nan, 0]], [1.0] * 3)
    np.testing.assert_allclose(output.result, [0.1, 0.2], rtol=1e-5)
    assert output.measurements["zeroed_count"] == 2


def test_robust_aggregator_starts_by_clipping_to_one():
    process = fc.learning.robust_aggregator(weighted=False).create(fc.TensorType(np.float32, [2]))
    np.testing.assert_allclose(process.next(process.initialize(), [[3.0, 4.0]]).result, [0.6, 0.8])


def test_compression_aggregator_has_eight_bits_for_a_large_tensor():
    row = np.random.default_rng(0).normal(size=20_001).astype(np.float32)
    factory = fc.learning.compression_aggregator(clipping=False, weighted=False)
    process = factory.create(fc.TensorType(np.float32, row.shape))
    result = process.next(process.initialize(), [row]).result
    assert len(np.unique(result)) <= 256
    assert np.abs(result - row).max() <= np.ptp(row) / 255 + 1e-6


def test_dp_aggregator_counts_zeroed_clients_only_when_it_claims_no_privacy():
    for noise, is_private in [(0.0, False), (0.5, True)]:
        factory = fc.learning.dp_aggregator(noise, 100.0)
        process = factory.create(FLOAT)
        measured = process.next(process.initialize(), [0.01, 1e9]).measurements
        assert (factory.privacy is not None) == is_private
        assert ("zeroed_count" in measured) != is_private


def fed_avg(aggregator):
    return fc.learning.algorithms.build_weighted_fed_avg(
        support.traced_linear_model(),
        fc.learning.optimizers.build_sgdm(0.2),
        model_aggregator=aggregator,
    )


@pytest.mark.parametrize(
    ("factory", "learns"),
    [
        (agg.MeanFactory(), False),
        (agg.MedianFactory(), True),
        (agg.TrimmedMeanFactory(0.2), True),
        (agg.KrumFactory(2), True),
    ],
    ids=["mean", "median", "trimmed", "krum"],
)
def test_training_with_a_fifth_of_the_clients_sending_garbage(factory, learns, caplog):
    # Seeds that are multiples of 4 share the model y = 2 * x0 - x1.
    data = [support.examples(12, 4 * client) for client in range(10)]
    for bad in data[:2]:
        bad["y"] = np.random.default_rng(1).normal(0, 1e4, (12, 1)).astype(np.float32)
    data.append(support.examples(0, 0))
    process = fed_avg(factory)
    with caplog.at_level(logging.DEBUG, "fedcontract"):
        state, _ = support.run(process, [fc.simulation.batches(x, 3) for x in data], 15)
    error = np.abs(process.get_model_weights(state).trainable[0].ravel() - [2, -1, 0]).max()
    assert error < 0.05 if learns else error > 10
    fusions = [line for line in caplog.messages if line.startswith("fuse:")]
    assert fusions and all("built a graph" in line for line in fusions)


@pytest.mark.parametrize(
    ("factory", "tolerance"),
    [
        (fc.learning.secure_aggregator(), 1e-5),
        (agg.MeanFactory(agg.EncodedSumFactory(quantization_bits=16)), 1e-4),
    ],
    ids=["secure", "quantised"],
)
def test_fused_training_on_integers_matches_plain_averaging(factory, tolerance, caplog):
    data, process = support.federation(), fed_avg(factory)
    with caplog.at_level(logging.DEBUG, "fedcontract"):
        state, _ = support.run(process, data, 3)
    weights, sizes = [support.KERNEL, support.BIAS], list(map(support.size_of, data.values()))
    for _ in range(3):
        trained = [support.local_sgd(weights, batches, 0.2) for batches in data.values()]
        weights = support.weighted_mean(trained, sizes)
    support.assert_close(process.get_model_weights(state).trainable, weights, tolerance)
    fusions = [line for line in caplog.messages if line.startswith("fuse:")]
    assert fusions and all("built a graph" in line for line in fusions)


@pytest.mark.parametrize("name", ["robust", "compression"])
def test_a_debugging_wrapper_sees_the_clipped_updates(name):
    factory = getattr(fc.learning, f"{name}_aggregator")(
        zeroing=False, debug_measurements_fn=lambda mean: agg.zeroing_factory(1.5, mean)
    )
    process = factory.create(FLOAT, FLOAT)
    measured = process.next(process.initialize(), [7.0], [1.0]).measurements
    assert (measured["clipped_count"], measured["clipping"]["zeroed_count"]) == (1, 0)
