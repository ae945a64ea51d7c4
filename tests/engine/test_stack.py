import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc


def test_elements_become_rows_on_each_client(executor):
    element = {"name": np.str_, "point": (np.float32, [2])}
    double = fc.tf_computation(lambda x: x + x)

    @fc.federated_computation(fc.FederatedType(fc.SequenceType(element), fc.CLIENTS))
    def tables(data):
        rows = fc.sequence_stack(data)
        return rows.name, fc.federated_map(double, rows.point)

    assert str(tables.type_signature.result) == "<{str[?]}@CLIENTS,{float32[?,2]}@CLIENTS>"
    names, points = tables([[("a", [1, 2]), ("b", [3, 4])], []])
    assert [own.tolist() for own in names] == [[b"a", b"b"], []]
    assert points[0].tolist() == [[2, 4], [6, 8]]
    assert points[1].shape == (0, 2)


def test_elements_of_unknown_shape_are_refused():
    with pytest.raises(TypeError, match="Expected type with known shapes"):
        fc.federated_computation(fc.sequence_stack, fc.SequenceType(tf.TensorSpec([None])))
