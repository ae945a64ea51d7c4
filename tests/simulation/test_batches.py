import numpy as np
import pytest

import fedcontract as fc
from fedcontract.simulation import batches


def test_each_epoch_has_every_row_once_in_a_seeded_order_of_its_own():
    def epochs(seed):
        made = batches({"x": np.arange(20), "y": -np.arange(20)}, 8, epochs=2, shuffle_seed=seed)
        assert [len(batch["x"]) for batch in made] == [8, 8, 4] * 2
        assert all((batch["x"] == -batch["y"]).all() for batch in made)
        return np.concatenate([batch["x"] for batch in made]).reshape(2, 20).tolist()

    first, second = epochs(1)
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert epochs(1) == [first, second] != epochs(2)


def test_batches_bind_by_key_and_convert_where_nothing_is_lost(executor):
    element = {"name": (np.str_, [None]), "score": (np.float32, [None])}
    identity = fc.federated_computation(lambda data: data, fc.SequenceType(element))
    first, last = identity(batches({"score": [0.5, 1.5, 2.5], "name": ["a", "é", "c"]}, 2))
    assert first["name"].tolist() == [b"a", "é".encode()]
    np.testing.assert_array_equal(last["score"], np.float32([2.5]), strict=True)
    assert identity(batches({"score": np.zeros(0), "name": np.zeros(0, str)}, 2)) == []


@pytest.mark.parametrize(
    ("arrays", "size", "message"),
    [
        ((np.zeros(3), np.zeros(4)), 2, r"shapes \[\(3,\), \(4,\)\]"),
        (np.float32(1), 2, "one row for each example"),
        ({}, 2, "one row for each example"),
        (np.zeros(3), 0, "batch_size is 0"),
    ],
)
def test_arrays_that_are_no_table_are_refused(arrays, size, message):
    with pytest.raises(ValueError, match=message):
        batches(arrays, size)
