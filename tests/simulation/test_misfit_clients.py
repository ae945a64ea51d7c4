"""A client whose data has another type fails like any other, and the run goes on."""

import numpy as np
import pytest
import tensorflow as tf
from learning_support import (
    assert_identical,
    examples,
    federation,
    traced_linear_model,
)

import fedcontract as fc
from fedcontract.learning import algorithms, optimizers

ROWS = examples(4, 0)
WIDE = ROWS | {"x": np.zeros((4, 4), np.float32)}
HUGE = ROWS | {"x": np.full((4, 3), 1e300)}


class Unreadable:
    def __iter__(self):
        raise OSError("The disk is gone.")


MISFITS = {
    "wide": fc.simulation.batches(WIDE, 2),
    "wide dataset": tf.data.Dataset.from_tensor_slices(WIDE).batch(2),
    "none": None,
    "none inside": [ROWS | {"y": [[None]] * 4}],
    "huge": fc.simulation.batches(HUGE, 2),
    "huge dataset": tf.data.Dataset.from_tensor_slices(HUGE).batch(2),
    "unreadable": Unreadable(),
}


@pytest.fixture(scope="module")
def process():
    return algorithms.build_weighted_fed_avg(traced_linear_model(), optimizers.build_sgdm(0.1))


def test_the_others_train_and_are_evaluated_as_if_alone(process, executor, tmp_path):
    options = {
        "rounds": 2,
        "evaluation": algorithms.build_fed_eval(traced_linear_model()),
        "progress": False,
    }
    alone = fc.simulation.train(process, federation(), **options)
    history = fc.simulation.train(
        process, federation() | MISFITS, checkpoint_dir=tmp_path, **options
    )
    assert {failure.client_id for failure in history[0].failures} == set(MISFITS)
    assert history[0].metrics["failed"] == len(MISFITS)
    assert "float32[?,4]" in history.failures[0].message
    assert_identical(history.state, alone.state)
    assert history.series("eval/loss") == alone.series("eval/loss")


def test_when_all_misfit_or_in_a_direct_call_it_is_still_a_type_error(process):
    with pytest.raises(TypeError, match="client 'wide'"):
        process.next(process.initialize(), federation() | MISFITS)
    with pytest.raises(TypeError, match="client 'wide'") as caught:
        fc.simulation.train(process, {"wide": MISFITS["wide"]}, rounds=1, progress=False)
    assert isinstance(caught.value, fc.framework.ClientError)
