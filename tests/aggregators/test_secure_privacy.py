"""Secure sums under clipping and under differential privacy."""

import numpy as np
import pytest

import fedcontract as fc
from fedcontract import aggregators as agg

VECTOR = fc.TensorType(np.float32, [5])
PRIVATE = agg.DifferentiallyPrivateFactory
RECIPES = {
    "fixed": lambda **secure: PRIVATE.gaussian_fixed(0.5, 20, 1.0, **secure),
    "adaptive": lambda **secure: PRIVATE.gaussian_adaptive(0.5, 20, 1.0, **secure),
    "ready-made": lambda **secure: fc.learning.dp_aggregator(0.5, 20, **secure),
    "no noise": lambda **secure: fc.learning.dp_aggregator(0.0, 20, **secure),
}


def ways_out(process):
    return {upload.how for upload in fc.audit.report(process.next).uploads}


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_private_mean_from_secure_sums_has_the_same_values_noise_and_account(recipe, monkeypatch):
    # The same draws for both, though their nodes differ. The result then shows the noise's scale.
    monkeypatch.setattr(
        "fedcontract.ir.noise.standard_normal", lambda _, __, like: np.ones(like.shape, like.dtype)
    )
    plain, secure = recipe(), recipe(secure=True)
    assert secure.privacy == plain.privacy
    processes = plain.create(VECTOR), secure.create(VECTOR)
    assert [ways_out(process) for process in processes] == [{"sum"}, {"secure_sum"}]
    rows = np.random.default_rng(0).normal(0, 0.5, (7, 5)).astype(np.float32)
    rows[0, 0] = np.nan
    states = [process.initialize() for process in processes]
    for cohort in (list(rows), [], list(rows / 20)):
        wanted, got = (x.next(state, cohort) for x, state in zip(processes, states, strict=True))
        np.testing.assert_allclose(got.result, wanted.result, atol=1e-6)
        states = wanted.state, got.state
        np.testing.assert_allclose(*map(fc.structure.flatten, states), rtol=1e-6)


def test_rounding_for_a_private_sum_never_lengthens_a_value(executor):
    process = PRIVATE.gaussian_fixed(0.0, 1, 4.0, secure=True).create(
        fc.to_type((np.float64, [99]))
    )
    row = np.random.default_rng(0).normal(0, 0.1, 99)
    _, result, measured = process.next(process.initialize(), [row])
    assert np.all(np.abs(result) <= np.abs(row))
    assert np.abs(result - row).max() < 4.0 * 2**-32
    assert measured["secure_masking_is_simulated"]


def test_bounds_around_a_secure_mean_count_by_secure_sums(executor):
    mean = fc.learning.secure_aggregator(zeroing=False, clipping=False, weighted=False)
    bound = agg.PrivateQuantileEstimationProcess.no_noise(1.0, 0.8, 0.2, secure_estimation=True)
    process = agg.zeroing_factory(10.0, agg.clipping_factory(bound, mean)).create(VECTOR)
    assert ways_out(process) == {"secure_sum"}
    rows = list(np.float32([0.5, 3.0, 99.0])[:, None] * np.eye(5, dtype=np.float32)[:3])
    _, result, measured = process.next(process.initialize(), rows)
    np.testing.assert_allclose(result, [0.5 / 3, 1 / 3, 0, 0, 0], atol=1e-6)
    assert (measured["zeroed_count"], measured["zeroing"]["clipped_count"]) == (1, 1)
