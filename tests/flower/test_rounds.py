"""A program runs alike on virtual clients and on edge clients."""

import threading

import numpy as np
import pytest
from clocks import Clock
from flower.support import OK, Gathering, add_own_number, client_fn_of, edge, model, run, virtual
from ml_dtypes import bfloat16

import fedcontract as fc
import fedcontract.flower as fl
from fedcontract.deploy.serving import gathering
from fedcontract.flower.server.strategy import FedAvg
from fedcontract.flower.simulation import node

pytestmark = pytest.mark.usefixtures("warm_workers")
folding_or_not = pytest.mark.parametrize("kind", [FedAvg, Gathering])


def collect(pairs):
    return {name: [metrics[name] for _, metrics in pairs] for name in pairs[0][1]}


@folding_or_not
def test_rounds_train_evaluate_and_keep_each_clients_state(engine, kind):
    history, models = run(
        engine,
        add_own_number,
        count=11,
        rounds=2,
        kind=kind,
        initial_parameters=None,
        fit_metrics_aggregation_fn=collect,
        evaluate_metrics_aggregation_fn=collect,
    )
    step = np.average(range(11), weights=range(1, 12))
    np.testing.assert_allclose(models, [[[n * step] * 2] for n in range(3)], rtol=1e-6)
    assert models[-1][0].dtype == np.float32
    assert history.losses_distributed == [(1, pytest.approx(5)), (2, pytest.approx(5))]
    assert history.metrics_distributed["state"] == [
        (n, [[x] * n for x in range(11)]) for n in (1, 2)
    ]
    name = "firsts" if kind is Gathering else "number"
    assert history.metrics_distributed_fit[name][0] == (1, list(range(11)))


def sharing_errors(engine):
    return {"client_options": lambda _: {"share_errors": True}} if engine is edge else {}


@folding_or_not
def test_each_failure_has_its_client_round_and_cause(engine, kind):
    def fit(number, arrays, config, state):
        if number == 1:
            raise ZeroDivisionError("the disk is full")
        return {
            0: ([arrays[0] + 1], 1, {}),
            2: ([np.full(2, np.nan)], 1, {}),
            3: ([np.ones(1)], 1, {}),
            4: (arrays, -5, {}),
            5: (arrays, 1, {"labels": [1, {2}]}),
            6: (arrays[0], 1, {}),
            7: (arrays, 1),
            8: ([np.full(2, 99.0)], 0, {}),
        }[number]

    history, models = run(engine, fit, count=9, kind=kind, engine_options=sharing_errors(engine))
    np.testing.assert_array_equal(models[-1], [[1, 1]])
    failures = {failure.client_id: failure for failure in history.failures}
    expected = {
        "1": ("ZeroDivisionError", "the disk is full"),
        "2": ("UpdateRefused", "Array 0 holds a NaN or an infinity."),
        "3": ("UpdateRefused", "Array 0 has the shape (1,)"),
        "4": ("UpdateRefused", "num_examples must be a number, 0 or more, but is -5."),
        "5": ("TypeError", "Expected a bool, int, float, str, bytes or array, or a list of them"),
        "6": ("TypeError", "Expected a list of arrays as the model but got ndarray."),
        "7": ("TypeError", "Expected fit to return (arrays, num_examples, metrics)"),
    }
    assert failures.keys() == expected.keys()
    for client, (error_type, start) in expected.items():
        assert (failures[client].round, failures[client].error_type) == (1, error_type)
        assert failures[client].message.startswith(start)
    assert "at metrics['labels'][1] but got set" in failures["5"].message
    assert 'raise ZeroDivisionError("the disk is full")' in failures["1"].traceback


def test_run_raises_if_all_fail_unless_told_otherwise(engine):
    def fit(*_):
        raise KeyError("no such column")

    with pytest.raises(fc.framework.ClientError, match="KeyError: 'no such column'") as raised:
        run(engine, fit, count=2, engine_options=sharing_errors(engine))
    assert list(raised.value.failures) == ["0", "1"]
    history, models = run(engine, fit, count=2, rounds=2, config={"stop_if_all_fail": False})
    assert [failure.round for failure in history.failures] == [1, 1, 2, 2]
    np.testing.assert_array_equal(models[-1], [[0, 0]])


def test_round_of_empty_clients_keeps_the_model_and_says_why(engine, caplog):
    _, models = run(engine, lambda number, arrays, *_: ([arrays[0] + 1], 0, {}), count=2)
    np.testing.assert_array_equal(models[-1], [[0, 0]])
    assert "Round 1 keeps the old model: no client has any examples." in caplog.text


def test_integers_lists_and_arrays_arrive_as_they_were(engine):
    values = {"text": "naïve\0\ud800", "raw": b"\0\xff\0", "flag": True, "big": 2**70, "whole": 2.0}
    values |= {"nested": [[1, 2.5], [b"x"], []], "inf": -np.inf, "array": np.eye(2, dtype=np.int16)}

    def fit(number, arrays, config, state):
        return [*arrays[:2], np.int64(100 + 100 * number)], np.int32(7), config

    history, models = run(
        engine,
        fit,
        count=2,
        initial_parameters=model(np.float16([1]), np.full(1, 3, bfloat16), np.int64(0)),
        on_fit_config_fn=lambda _: values | {"scalar": np.float32(0.5)},
        fit_metrics_aggregation_fn=lambda pairs: pairs[0][1],
    )
    got = {name: series[0][1] for name, series in history.metrics_distributed_fit.items()}
    assert repr(got) == repr(values | {"scalar": 0.5})
    assert repr(models[-1]) == repr([np.float16([1]), np.full(1, 3, bfloat16), np.array(150)])


def assert_late_client_is_a_failure(engine, take):
    def fit(number, arrays, config, state):
        if number:
            take(301)
        return [arrays[0] + 1 + number], 1, {}

    history, models = run(engine, fit, count=2, config={"round_timeout": 300}, fraction_evaluate=0)
    assert [failure.client_id for failure in history.failures] == ["1"]
    np.testing.assert_array_equal(models[-1], [[1, 1]])
    return history.failures[0].error_type


def test_late_virtual_client_is_a_failure():
    def take(seconds):
        Clock(pytest.MonkeyPatch(), node).advance(seconds)  # The worker's clock stays ahead.

    assert assert_late_client_is_a_failure(virtual, take) == "TimeoutError"


def test_late_edge_client_is_a_failure(monkeypatch):
    clock, outcomes = Clock(monkeypatch, gathering), threading.Semaphore(0)
    receive = gathering.Gatherer.receive
    monkeypatch.setattr(gathering.Gatherer, "receive", lambda *x: outcomes.release() or receive(*x))

    def take(seconds):
        """The time passes after the other client's reply, and this one ends after its failure."""
        assert outcomes.acquire(timeout=60)
        clock.advance(seconds)
        assert outcomes.acquire(timeout=60)

    assert assert_late_client_is_a_failure(edge, take) == "DeadlinePassed"


class Odd(fl.server.Criterion):
    def select(self, client):
        ins = fl.common.GetPropertiesIns({})
        return client.get_properties(ins, None, 0).properties["number"] % 2


class OwnModels(fl.server.strategy.Strategy):
    """Sends each odd client a model of its own, and one of them a second."""

    def initialize_parameters(self, client_manager):
        return model([0.0])

    def configure_fit(self, server_round, parameters, client_manager):
        chosen = sorted(client_manager.sample(2, 4, Odd()), key=lambda proxy: proxy.cid)
        chosen += chosen[: server_round - 1]
        return [(x, fl.common.FitIns(model([10.0 * int(x.cid)]), {})) for x in chosen]

    def aggregate_fit(self, server_round, results, failures):
        models = [fl.common.parameters_to_ndarrays(x.parameters) for _, x in results]
        return None, {"got": [arrays[0].item() for arrays in models]}

    def configure_evaluate(self, server_round, parameters, client_manager):
        return []

    def aggregate_evaluate(self, server_round, results, failures):
        return None, {}

    def evaluate(self, server_round, parameters):
        return None


def test_new_strategy_chooses_clients_by_their_properties(engine):
    history = engine(client_fn_of(add_own_number), 4, fl.server.ServerConfig(2), OwnModels())
    assert history.metrics_distributed_fit == {"got": [(1, [11, 33]), (2, [11, 11, 33])]}


def test_client_may_have_its_own_format_and_lack_methods(engine):
    class Shouting(fl.client.Client):
        def fit(self, ins):
            tensors = [tensor.upper() + b"\0" for tensor in ins.parameters.tensors]
            return fl.common.FitRes(OK, fl.common.Parameters(tensors, "loud"), 1, {})

    class First(FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            return results[0][1].parameters, {}

        def aggregate_evaluate(self, server_round, results, failures):
            return 0.0, {"codes": [result.status.code.name for _, result in failures]}

    strategy = First(initial_parameters=fl.common.Parameters([b"a", b""], "text"))
    server = fl.server.Server(client_manager=fl.server.SimpleClientManager(), strategy=strategy)
    history = engine(lambda context: Shouting(), 2, None, None, server=server)
    assert server.parameters == fl.common.Parameters([b"A\0", b"\0"], "loud")
    assert history.metrics_distributed == {"codes": [(1, ["EVALUATE_NOT_IMPLEMENTED"] * 2)]}
