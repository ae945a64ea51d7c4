"""A mean is right, or is refused by name, however large or small its weights and values are."""

import functools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fedcontract as fc
from fedcontract import aggregators as agg
from fedcontract.framework import ClientError, ComputationError

pytestmark = pytest.mark.usefixtures("executor")

FLOAT = fc.TensorType(np.float32)


def result(process, *per_client):
    return process.next(process.initialize(), *per_client).result


@functools.cache
def secure_mean(weight_dtype=np.float32):
    return fc.learning.secure_aggregator().create(FLOAT, fc.TensorType(weight_dtype))


@pytest.mark.parametrize(
    ("dtype", "weight"),
    [
        (np.uint8, 200),
        (np.int32, 10**9),
        (np.int64, 2**62),
        (np.uint64, 2**63),
        (np.float16, 6e4),
        (bfloat16, 1e30),
    ],
)
@pytest.mark.parametrize("value", [np.float16, np.float32])
def test_weights_need_not_add_up_within_their_dtype(value, dtype, weight):
    types = fc.TensorType(value), fc.TensorType(dtype)
    values, weights = [1.0, 2.0, 3.0], [dtype(weight)] * 3
    assert result(agg.MeanFactory().create(*types), values, weights) == pytest.approx(2)
    mean = fc.federated_computation(
        lambda x, w: fc.federated_mean(x, w), *(fc.FederatedType(x, fc.CLIENTS) for x in types)
    )
    assert mean(values, weights) == pytest.approx(2)


def test_integer_weights_stay_integers_for_a_factory_of_your_choice():
    factory = agg.MeanFactory(weight_sum_factory=agg.SecureSumFactory(2**31, 0))
    process = factory.create(FLOAT, fc.TensorType(np.int32))
    assert result(process, [1.0, 2.0, 3.0], [10**9] * 3) == pytest.approx(2)


@pytest.mark.parametrize(
    "factory", [agg.SumFactory(), agg.EncodedSumFactory(), agg.SecureSumFactory(2**31)]
)
def test_a_factory_gives_the_exact_integer_total_or_an_error(factory):
    process = factory.create(fc.TensorType(np.int32))
    assert result(process, [2**31 - 1, 1, -5]) == 2**31 - 5
    for sign in (1, -1):
        with pytest.raises(ComputationError, match=r"overflows.*int32"):
            result(process, [sign * 1_500_000_000] * 2)


@pytest.mark.parametrize(
    ("values", "weights"),
    [
        ([0.01, 0.01], [3e6, 3e6]),
        ([40.0, -10.0], [1e5, 1e5]),
        ([50.0, 1.0], [1e10, 1.0]),
        ([0.01, 0.03], [1e-8, 3e-8]),
        ([1e-9, 3e-9], [1.0, 1.0]),
        ([1.0, 2.0, 3.0], [0.5, 1e-20, 0.0]),
    ],
)
def test_secure_aggregator_gives_the_plain_mean_at_any_scale(values, weights):
    found = result(secure_mean(), values, weights)
    np.testing.assert_allclose(found, np.average(values, weights=weights), rtol=1e-4)


def test_secure_aggregator_takes_large_integer_weights_and_unbounded_values():
    assert result(secure_mean(np.int32), [1.0, 2.0, 3.0], [10**9] * 3) == pytest.approx(2)
    factory = fc.learning.secure_aggregator(zeroing=False, clipping=False, weighted=False)
    assert result(factory.create(FLOAT), [1e9, 3e9]) == pytest.approx(2e9)


@pytest.mark.parametrize(("weight", "cause"), [(1e13, "would overflow"), (-1.0, "is negative")])
def test_a_client_fails_if_a_secure_mean_cannot_hold_its_term(weight, cause):
    with pytest.raises(ClientError, match=cause) as caught:
        result(secure_mean(), [1.0, 1.0], [1.0, weight])
    assert list(caught.value.failures) == ["1"]


@pytest.mark.parametrize("weight", [1e-13, 1e-30])
def test_secure_aggregator_refuses_weights_that_rounding_would_skew(weight):
    with pytest.raises(ComputationError, match="weights are too small"):
        result(secure_mean(), [1.0, 2.0], [weight] * 2)


def test_secure_metrics_are_never_clipped():
    member = {"signed": np.int64, "unsigned": np.uint64, "loss": np.float64}
    add = fc.learning.metrics.secure_sum_then_finalize({}, member)
    total = add([(2**63 - 1, 2**64 - 2, 1e24), (1, 1, 2e24), (-5, 0, 0.0)])
    assert (int(total["signed"]), int(total["unsigned"])) == (2**63 - 5, 2**64 - 1)
    assert total["loss"] == pytest.approx(3e24, rel=1e-15)
    with pytest.raises(ComputationError, match=r"overflows.*int64"):
        add([(2**62, 0, 0.0)] * 2)
    with pytest.raises(ClientError, match="would overflow"):
        add([(0, 0, 1e30)])


def test_a_value_whose_squares_overflow_is_clipped_and_not_zeroed():
    vector = fc.TensorType(np.float32, [2])
    clipped = agg.clipping_factory(1.0, agg.SumFactory()).create(vector)
    np.testing.assert_allclose(result(clipped, [[3e19, 4e19]]), [0.6, 0.8], rtol=1e-6)
    kept = agg.zeroing_factory(1e30, agg.SumFactory(), norm_order=2).create(vector)
    np.testing.assert_allclose(result(kept, [[3e19, 4e19]]), [3e19, 4e19], rtol=1e-6)
