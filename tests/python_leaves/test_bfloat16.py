"""bfloat16 has no buffer of its own, and still goes to a worker process and back."""

import numpy as np
from ml_dtypes import bfloat16

import fedcontract as fc


def test_bfloat16_goes_through_a_python_leaf(executor):
    pair = fc.TensorType(bfloat16, [2])
    last = fc.python_computation(lambda rows: list(rows)[-1], fc.SequenceType(pair), result=pair)
    lasts = fc.federated_computation(
        lambda data: fc.federated_map(last, data),
        fc.FederatedType(fc.SequenceType(pair), fc.CLIENTS),
    )
    rows = np.array([[0, 1], [1.5, 2.0**100]], bfloat16)
    np.testing.assert_array_equal(lasts([list(rows)])[0], rows[1], strict=True)
