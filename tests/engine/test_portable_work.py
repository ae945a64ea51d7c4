"""Stages and their results survive the trip to a worker process and back."""

import pickle
import threading
import traceback

import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc


class Pickling(fc.framework.CompilingExecutor):
    def __init__(self):
        self.stages = set()

    def run_stage(self, work):
        chunks = [pickle.loads(pickle.dumps(chunk)) for chunk in work.chunks()]
        self.stages.update(chunk.stage for chunk in chunks)
        return work.merge(pickle.loads(pickle.dumps(chunk.run())) for chunk in chunks)


@pytest.fixture
def pickling():
    executor = Pickling()
    with fc.framework.use_context(fc.framework.ExecutionContext(executor)):
        yield executor


@fc.tf_computation(fc.SequenceType(np.int32))
def checked_total(numbers):
    total = numbers.reduce(0, lambda so_far, number: so_far + number)
    tf.debugging.assert_non_negative(total)
    return total


@fc.federated_computation(fc.FederatedType(fc.SequenceType(np.int32), fc.CLIENTS))
def grand_total(numbers):
    return fc.federated_sum(fc.federated_map(checked_total, numbers))


def test_a_worker_meets_the_same_stage_in_every_call(pickling):
    from_python = tf.data.Dataset.from_generator(lambda: [4, 5], tf.int32, [])
    assert grand_total([[1], tf.data.Dataset.from_tensor_slices([2, 3]), from_python]) == 15
    assert grand_total([[7]]) == 7
    assert len(pickling.stages) == 1


@pytest.mark.usefixtures("pickling")
def test_a_failure_keeps_its_client_line_and_cause():
    with pytest.raises(fc.framework.ClientError, match=r"assert_non_negative\(total") as caught:
        grand_total({"north": [1], "south": [-1]})
    assert list(caught.value.failures) == ["south"]
    assert type(caught.value.__cause__).__name__ == "InvalidArgumentError"


@pytest.mark.usefixtures("pickling")
def test_an_endless_dataset_is_its_clients_failure():
    with pytest.raises(fc.framework.ClientError, match=r"Client '1' failed.*endless"):
        grand_total([[1], tf.data.Dataset.from_tensors(1).repeat()])


def test_a_cause_that_cannot_be_pickled_keeps_its_name_message_and_traceback():
    class LockedError(Exception):
        def __init__(self):
            super().__init__("held")
            self.lock = threading.Lock()

    def fail():
        raise LockedError

    error = fc.framework.ComputationError("In a step")
    with pytest.raises(LockedError) as caught:
        fail()
    error.__cause__ = caught.value
    cause = pickle.loads(pickle.dumps(error)).__cause__
    assert (type(cause).__name__, str(cause)) == ("LockedError", "held")
    assert "in fail" in "".join(traceback.format_exception(cause))


def test_an_executor_names_what_it_cannot_run_before_anything_runs(pickling):
    pickling.unsupported = {"tensorflow", "sum", "max"}
    with pytest.raises(fc.framework.UnsupportedError, match="needs sum and tensorflow, which Pick"):
        grand_total([[1]])
    assert not pickling.stages
