"""A file of format 1, written under JAX 0.10, which every later release must run."""

from pathlib import Path

import numpy as np

import fedcontract as fc


def test_a_stored_jax_leaf_still_runs():
    """Each client gives the sum of the tanh of its numbers, and the server adds those."""
    file = Path(__file__).parent / "saved" / "v1" / "total_tanh.pb"
    total_tanh = fc.framework.deserialize_computation(file.read_bytes())
    fc.testing.assert_values_close(
        total_tanh([[1.0, 2.0], [3.0]]), np.tanh([1, 2, 3], dtype="f4").sum()
    )
