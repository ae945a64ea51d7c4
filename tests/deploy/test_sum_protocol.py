"""Sums are widened where they are taken in, so the protocol knows nothing of it."""

import numpy as np
import pytest

import fedcontract as fc


def test_the_task_of_a_sum_is_that_of_protocol_1(federation):
    """A client refuses a task that differs from what its own release compiles."""
    data = fc.FederatedType(fc.SequenceType([np.int64, np.uint8, np.float16]), fc.CLIENTS)
    total = fc.federated_computation(lambda own: fc.federated_sum(fc.sequence_sum(own)), data)
    federation.serve()
    client = federation.by_hand("a").listen()
    result = federation.threads.submit(total, federation.server.clients)
    task, answer = client.task(), [np.int64(-(2**63)), np.uint8(255), np.float16(0.5)]
    assert [slot.type for slot in task.work.exchange.up] == ["int64", "uint8", "float16"]
    assert task.work.exchange.steps.hex() == (
        "9b2165670d371512241249ae4b245fd3b13ed219d7478b861f8acd181cf3623f"
    )
    assert client.submit(task.id, *answer)[0] == "TAKEN"
    assert list(result.result(30)) == answer


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_negative_integer_weight_is_refused(federation, dtype):
    @fc.federated_computation(fc.FederatedType([np.float32, dtype], fc.CLIENTS))
    def mean(pairs):
        return fc.federated_map(lambda above, below: above / below, fc.federated_sum(pairs))

    federation.serve()
    assert mean(federation.join({"a": (6, 3), "b": (100, -2)})) == 2


def test_a_masked_mean_has_room_for_large_weights(federation):
    mean = fc.learning.secure_aggregator().create(*[fc.TensorType(np.float32)] * 2)
    federation.serve()
    handles = federation.join({"a": (0.01, 3e6), "b": (-0.04, 1e9), "c": (40.0, 3e6)})
    found = mean.next(mean.initialize(), handles, handles).result
    assert found == pytest.approx(np.average([0.01, -0.04, 40.0], weights=[3e6, 1e9, 3e6]))
