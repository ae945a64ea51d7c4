"""Parameters, the names that are and are not offered, and a server on proxies of one's own."""

import io

import numpy as np
import pytest
from flower.support import OK, model
from ml_dtypes import bfloat16

import fedcontract.flower as fl
from fedcontract.flower.common import bytes_to_ndarray, ndarray_to_bytes


def saved(array, **options):
    file = io.BytesIO()
    np.save(file, array, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "array",
    [
        np.array(3),
        np.zeros((0, 3), np.float16),
        np.array([[1.5, 2.0**100], [-2, 0]], bfloat16).T,
        np.zeros(3, "V2"),
        np.arange(12.0).reshape(3, 4).T,
        np.arange(10, dtype=">i4")[::3],
        np.array([True, False]),
        np.array(["a", "naïve"]),
        np.array(b"a model of trees"),
        np.array([1j], np.complex64),
    ],
    ids=lambda array: array.dtype.str,
)
def test_tensors_are_the_npy_files_that_numpy_reads_and_writes(array):
    for got in (bytes_to_ndarray(saved(array)), np.load(io.BytesIO(ndarray_to_bytes(array)))):
        np.testing.assert_array_equal(got, array, strict=True)
        assert got.flags.writeable


def test_pickles_and_damaged_files_are_refused():
    whole = saved(np.arange(4))
    huge = whole.replace(b"(4,), }" + b" " * 12, b"(4000000000000,), }")
    cut = [whole[:size] for size in range(len(whole))]
    for tensor in (saved(np.array([{}]), allow_pickle=True), whole + b"\0", huge, *cut):
        with pytest.raises(ValueError, match=r"\.npy file"):
            bytes_to_ndarray(tensor)
    with pytest.raises(TypeError, match="only a pickle could carry"):
        ndarray_to_bytes(None)


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("fl.server.workflow", AttributeError),
        ("from fedcontract.flower.server import LegacyContext", ImportError),
        ("from fedcontract.flower.client.mod import secaggplus_mod", ImportError),
        ("from fedcontract.flower.server.workflow import DefaultWorkflow", ImportError),
        ("from fedcontract.flower.server.workflow import SecAggPlusWorkflow", ImportError),
        ("from fedcontract.flower.server.strategy import QFedAvg", ImportError),
        ("fl.server.strategy.DifferentialPrivacyServerSideFixedClipping", AttributeError),
    ],
)
def test_name_that_is_not_offered_says_so(statement, error):
    with pytest.raises(error, match="is not offered"):
        exec(statement, {"fl": fl})


class InProcess(fl.server.ClientProxy):
    get_properties = get_parameters = evaluate = reconnect = None

    def fit(self, ins, timeout, group_id):
        return fl.common.FitRes(OK, model([6 / int(self.cid)]), 1, {})


def test_server_runs_on_proxies_of_ones_own():
    manager = fl.server.SimpleClientManager()
    assert [manager.register(InProcess(cid)) for cid in "0122"] == [True, True, True, False]
    assert not manager.wait_for(4, timeout=0.01) and manager.sample(4, 1) == []
    strategy = fl.server.strategy.FedAvg(initial_parameters=model([0.0]), fraction_evaluate=0)
    server = fl.server.Server(client_manager=manager, strategy=strategy)
    history, _ = server.fit(1, None)
    assert fl.common.parameters_to_ndarrays(server.parameters) == [4.5]
    assert [(x.client_id, x.error_type) for x in history.failures] == [("0", "ZeroDivisionError")]
