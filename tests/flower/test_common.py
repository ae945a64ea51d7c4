"""Parameters, the names that are and are not offered, and a server on proxies of one's own."""

import importlib
import io
import logging
import operator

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
        (
            "from fedcontract.flower.serverapp.strategy.fedxgb_cyclic import FedXgbCyclic",
            ImportError,
        ),
        ("fl.server.strategy.DifferentialPrivacyServerSideFixedClipping", AttributeError),
    ],
)
def test_name_that_is_not_offered_says_so(statement, error):
    with pytest.raises(error, match="is not offered"):
        exec(statement, {"fl": fl})


@pytest.mark.parametrize(
    ("path", "name", "expected"),
    [
        ("app.user_config", "UserConfig", fl.app.UserConfig),
        ("app.message.arrayrecord", "ArrayRecord", fl.app.ArrayRecord),
        ("server.grid.grid", "Grid", fl.serverapp.Grid),
        ("server.strategy.fedadam", "FedAdam", fl.server.strategy.FedAdam),
        (
            "serverapp.strategy.fedavg",
            "sample_nodes",
            fl.serverapp.strategy.strategy_utils.sample_nodes,
        ),
        ("client.typing", "Mod", fl.clientapp.typing.Mod),
        ("common.context", "Context", fl.app.Context),
        ("common.record.metricrecord", "MetricRecord", fl.app.MetricRecord),
        ("common.typing", "UserConfig", fl.app.UserConfig),
        ("supercore.logger", "log", fl.common.log),
    ],
)
def test_name_is_also_at_the_other_paths_that_flower_has(path, name, expected):
    assert getattr(importlib.import_module(f"fedcontract.flower.{path}"), name) is expected
    assert operator.attrgetter(f"{path}.{name}")(fl) is expected


def test_log_that_also_goes_to_a_file_is_still_printed(tmp_path, capsys, monkeypatch):
    logs = fl.common.logger
    for name, value in {"handlers": [], "propagate": False, "level": logging.NOTSET}.items():
        monkeypatch.setattr(logs.FLOWER_LOGGER, name, value)
    monkeypatch.setattr(logs.console_handler, "level", logging.NOTSET)
    logs.configure("100%", str(tmp_path / "log"))
    with logs.showing_progress():
        logs.log(logging.DEBUG, "detail")
        logs.log(logging.INFO, "round %d", 1)
        logs.update_console_handler(level="WARNING")
        logs.log(logging.INFO, "round %d", 2)
    logs.FLOWER_LOGGER.handlers.pop().close()
    logs.FLOWER_LOGGER.setLevel(logging.NOTSET)
    assert capsys.readouterr().err == "round 1\n"
    lines = [line.split(" | ")[::2] for line in (tmp_path / "log").read_text().splitlines()]
    assert lines == [["100%", "detail"], ["100%", "round 1"], ["100%", "round 2"]]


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
