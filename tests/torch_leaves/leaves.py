"""What the tests of PyTorch's leaves share."""

import numpy as np
import torch
from engine.helpers import reloaded

import fedcontract as fc

ROWS = fc.TensorType(np.float32, [None, 4])


def rows(count, *shape):
    return np.random.default_rng(count).normal(size=(count, *(shape or [4]))).astype(np.float32)


def stored(function, *types):
    """A function as a computation that has been through a file."""
    return reloaded(fc.torch.computation(function, *(types or [ROWS])))


def assert_close(got, expected):
    got, expected = map(fc.structure.flatten, (got, expected))
    for one, other in zip(got, expected, strict=True):
        other = other.detach().numpy() if isinstance(other, torch.Tensor) else other
        assert np.shape(one) == np.shape(other)
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-6)


def seeded(make):
    """What `make()` gives, with the same random weights each time."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make()
