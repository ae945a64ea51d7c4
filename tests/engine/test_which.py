"""Naming the clients that raised a flag."""

import logging

import numpy as np
import pytest
import tensorflow as tf
from engine.helpers import F32, clients, reloaded, run_on, server

import fedcontract as fc


@fc.federated_computation(clients(F32))
def missing(values):
    return fc.federated_which(fc.federated_map(lambda x: tf.math.is_nan(x), values))


def test_flagged_clients_are_named_in_the_order_of_the_cohort(executor):
    assert str(missing.type_signature.result) == "str[?]@SERVER"
    assert list(missing({"z": np.nan, "m": 1.0, "é": np.nan})) == [b"z", "é".encode()]
    assert list(reloaded(missing)([0.0, np.nan])) == [b"1"]
    assert missing([1.0]).shape == missing([]).shape == (0,)


def test_a_flag_that_all_clients_share_names_them_all(executor):
    @fc.federated_computation(server(np.bool_), clients(F32))
    def everyone(flag, _):
        ids = fc.federated_which(fc.federated_broadcast(flag))
        return ids, fc.federated_map(lambda ids: tf.strings.reduce_join(ids), ids)

    assert everyone(True, {"a": 0, "b": 0})[1] == b"ab"
    assert everyone(False, {"a": 0, "b": 0})[1] == b""


def test_the_stage_stays_fused(caplog):
    with caplog.at_level(logging.DEBUG, "fedcontract"):
        found = run_on(fc.framework.LocalExecutor(), reloaded(missing), [0.0] * 70 + [np.nan])
    assert list(found) == [b"70"]
    (message,) = [message for message in caplog.messages if message.startswith("fuse:")]
    assert "built a graph" in message


@pytest.mark.parametrize(
    "flag", [clients(F32), clients(fc.TensorType(np.bool_, [2])), server(np.bool_)]
)
def test_a_flag_is_one_bool_on_each_client(flag):
    with pytest.raises(TypeError, match=r"Expected type \{bool\}@CLIENTS"):
        fc.federated_computation(fc.federated_which, flag)
