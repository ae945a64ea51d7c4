"""The low bits of a noisy sum must not tell whether the sum before the noise was zero."""

import numpy as np
import pytest

import fedcontract as fc

LONG = fc.TensorType(np.float32, [200_000])
STDDEV = np.float32(3)


def is_a_product(x):
    """Whether the deviation times some float32 gives it, as it would for noise alone."""
    draw = x / STDDEV
    return np.any([np.nextafter(draw, draw + way) * STDDEV == x for way in (-1, 0, 1)], axis=0)


def has_fine_bits(x):
    """Near zero, a difference of larger floats would have lost them."""
    return np.ldexp(x[np.abs(x) < 0.01].astype(np.float64), 31) % 2 != 0


@pytest.mark.parametrize("sign", [is_a_product, has_fine_bits])
def test_the_bits_are_alike_with_and_without_a_client(sign):
    factory = fc.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.003, 1, clip=1000)
    process = factory.create(LONG)
    context = fc.framework.ExecutionContext(fc.framework.ReferenceExecutor(), noise_key=0)
    with fc.framework.use_context(context):
        without, with_one = (
            sign(process.next((), cohort).result).mean()
            for cohort in ([], [np.full(LONG.shape, 0.3, np.float32)])
        )
    assert without == pytest.approx(with_one, abs=0.01)
