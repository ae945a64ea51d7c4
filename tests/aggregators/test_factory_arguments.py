"""What a factory cannot do, or cannot keep private, it refuses by name."""

import math

import numpy as np
import pytest

import fedcontract as fc
from fedcontract import aggregators as agg

FLOAT = fc.TensorType(np.float32)
MIXED = fc.to_type({"kernel": (np.float32, [2]), "steps": np.int64})
quantile = agg.PrivateQuantileEstimationProcess.no_noise


def private():
    return agg.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 10.0, 1.0)


@pytest.mark.parametrize(
    "factory",
    [
        agg.MeanFactory(),
        agg.as_weighted_aggregator(agg.UnweightedMeanFactory()),
        agg.as_weighted_aggregator(agg.clipping_factory(1.0, agg.SumFactory())),
        agg.as_weighted_aggregator(agg.zeroing_factory(1.0, agg.SumFactory())),
        agg.MedianFactory(),
        agg.TrimmedMeanFactory(),
        agg.KrumFactory(1),
    ],
)
def test_integer_tensors_are_refused_by_name(factory):
    with pytest.raises(TypeError, match=r"got int64 at value\.steps"):
        factory.create(MIXED, FLOAT)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: agg.SecureSumFactory(1.0).create(MIXED), TypeError, "both bounds as integers"),
        (lambda: agg.SecureSumFactory(1.0, 2.0), ValueError, "above the lower bound"),
        (lambda: agg.SecureSumFactory(math.inf), ValueError, "must be finite"),
        (lambda: agg.SecureSumFactory(2**60), ValueError, "upper_bound_threshold"),
        (lambda: agg.SumFactory().create((np.float32, [None])), TypeError, "known shape"),
        (lambda: agg.MeanFactory().create(FLOAT, MIXED), TypeError, "as the weight"),
        (lambda: agg.MeanFactory(agg.MeanFactory()), TypeError, "value_sum_factory"),
        (lambda: agg.clipping_factory(-1.0, agg.SumFactory()), ValueError, "clipping_norm"),
        (lambda: agg.clipping_factory(math.nan, agg.SumFactory()), ValueError, "clipping_norm"),
        (lambda: agg.clipping_factory(1.0, agg.SumFactory), TypeError, "inner_agg_factory"),
        (lambda: agg.zeroing_factory(1.0, agg.SumFactory(), 3), ValueError, "norm_order"),
        (lambda: agg.EncodedSumFactory(quantization_bits=17), ValueError, "quantization_bits"),
        (lambda: agg.TrimmedMeanFactory(0.5), ValueError, "trim_fraction"),
        (lambda: agg.KrumFactory(0.2), ValueError, "num_byzantine"),
        (lambda: quantile(1.0, 80, 0.2), ValueError, "target_quantile"),
        (lambda: agg.MeanFactory(private()), TypeError, "no noise"),
        (lambda: agg.UnweightedMeanFactory(private()), TypeError, "no noise"),
        (lambda: agg.zeroing_factory(quantile(1.0, 0.5, 1.0), private()), TypeError, "no noise"),
        (lambda: agg.clipping_factory(1.0, private(), agg.SumFactory()), TypeError, "no noise"),
    ],
)
def test_a_mistake_is_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_fixed_bounds_pass_privacy_on_and_count_nobody():
    inner = private()
    factory = agg.as_weighted_aggregator(agg.zeroing_factory(5.0, agg.clipping_factory(2.0, inner)))
    assert factory.privacy is not None
    assert factory.privacy == inner.privacy
    process = factory.create(FLOAT, FLOAT)
    few, many = (process.next(process.initialize(), [9.0] * n, [1.0] * n) for n in (1, 4))
    assert few.measurements == many.measurements
    assert fc.structure.flatten(few.state) == fc.structure.flatten(many.state)
