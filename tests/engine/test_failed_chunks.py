"""A client that fails in a compiled stage is the only one to run step by step."""

import numpy as np
import pytest

import fedcontract as fc

BATCH = fc.TensorType(np.float32, [None])


class OneChunk(fc.framework.CompilingExecutor):
    def __init__(self, vectorize):
        self.vectorizing = fc.framework.LocalExecutor(vectorize=True) if vectorize else None

    def run_stage(self, work):
        self.result = self.vectorizing.run_stage(work) if self.vectorizing else work.run()
        return self.result


@pytest.mark.parametrize(
    ("decorator", "count", "vectorize", "way"),
    [
        (fc.tf_computation, 7, False, "run graph"),
        (fc.tf_computation, 12, False, "run XLA program"),
        (fc.jax.computation, 7, False, "pack data"),
        (fc.jax.computation, 7, True, "pack data"),
    ],
)
def test_the_others_give_the_bits_of_a_chunk_without_it(decorator, count, vectorize, way):
    total = decorator(lambda batch: fc.arrays.sum(batch * batch * batch), BATCH)

    def add(so_far, batch):
        return fc.arrays.require(total(batch) > 0, so_far + total(batch), "Not positive.")

    @fc.federated_computation(fc.FederatedType(fc.SequenceType(BATCH), fc.CLIENTS))
    def sums(data):
        own = fc.sequence_reduce(data, 0.0, add)
        return fc.federated_sum(own), own

    rows, bad = np.random.default_rng(0).random((count, 5), np.float32), [1, 5]
    rows[bad, -1] = -9
    # Only the failing clients are shuffled, so the others run in a layout that is not their own.
    data = [
        fc.simulation.batches(own, 2, shuffle_seed=0 if at in bad else None)
        for at, own in enumerate(rows)
    ]
    executor = OneChunk(vectorize)
    with fc.framework.use_context(fc.framework.ExecutionContext(executor)):
        with fc.framework.Profile() as profile, pytest.raises(fc.framework.ClientError) as caught:
            sums(data)
        (found,), (column,) = executor.result.totals, executor.result.outputs
        expected, each = sums([own for at, own in enumerate(data) if at not in bad])

    assert list(caught.value.failures) == ["1", "5"] and "Not positive" in str(caught.value)
    assert found == expected and [x for x in column.fetch() if x is not None] == each
    stage = "sums", "client stage 1"
    assert profile.counts[*stage, "run clients one by one"] == 2 and profile.counts[*stage, way]
