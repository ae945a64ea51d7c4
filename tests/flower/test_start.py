"""`Strategy.start`: its failures, its errors, its log and what it holds on to."""

import dataclasses
import gc
import logging
import pickle
import weakref

import numpy as np
import pytest
from flower.near import counting_app, run_near, zeros

import fedcontract as fc
from fedcontract.flower.app import ArrayRecord, Error, Message, MetricRecord, RecordDict
from fedcontract.flower.serverapp.strategy import Bulyan, FedAvg, Strategy

ClientError = fc.framework.ClientError


class Idle(Strategy):
    """Asks the given nodes to train, reads no reply, and keeps the model."""

    def __init__(self, *nodes):
        self.nodes = nodes

    def configure_train(self, server_round, arrays, config, grid):
        content = RecordDict({"arrays": arrays, "config": config})
        return (Message(content, node, "train") for node in self.nodes)

    def aggregate_train(self, server_round, replies):
        return None, None

    def configure_evaluate(self, server_round, arrays, config, grid):
        return []

    def aggregate_evaluate(self, server_round, replies):
        return None

    def summary(self):
        pass


class Wrapper(Idle):
    def __init__(self, inner):
        self.configure_train, self.aggregate_train = inner.configure_train, inner.aggregate_train


def failing(when):
    def hook(number, message):
        if when(number, message.metadata.message_type, message.content["config"]):
            raise OSError("the disk is gone")

    return counting_app(hook)


def diverging(*numbers):
    metrics = MetricRecord({"num-examples": 1})
    content = RecordDict({"arrays": ArrayRecord([np.full(2, np.nan)]), "metrics": metrics})
    return counting_app(lambda number, message: content if number in numbers else None)


def started(strategy, app, rounds=2, timeout=60, **options):
    return run_near(lambda grid, _: strategy.start(grid, zeros(), rounds, timeout), app, **options)


def test_strategy_from_scratch_is_told_of_every_kind_of_failure():
    def hook(number, message):
        return {0: Error(77, "on battery")}.get(number) if number != 1 else 1 / 0

    strategy = Idle(100, 101, 102, 103, 999)
    result = started(strategy, counting_app(hook), timeout=0.02, count=4, silent=["n2"])
    assert [(x.client_id, x.round, x.error_type) for x in result.failures] == [
        (node, number, kind)
        for number in (1, 2)
        for node, kind in [
            ("n0", "Error 77"),
            ("n1", "ZeroDivisionError"),
            ("n2", "TimeoutError"),
            ("999", "LookupError"),
        ]
    ]
    assert result.failures[0].message == "on battery" and "1 / 0" in result.failures[1].traceback
    assert result.arrays == zeros()
    assert "node n1 in rounds 1, 2: ZeroDivisionError: division by zero" in str(result)


def test_refusal_reaches_the_result_once_through_any_wrapper():
    class Twice(FedAvg):
        def aggregate_train(self, server_round, replies):
            super().aggregate_train(server_round, replies)
            return super().aggregate_train(server_round, replies)

    result = started(Wrapper(Twice()), diverging(1), rounds=1)
    assert [(x.client_id, x.error_type) for x in result.failures] == [("n1", "UpdateRefused")]
    assert result.arrays["0"].numpy().tolist() == [2, 2]


def test_strategy_may_be_a_frozen_dataclass(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Idle):
        nodes: tuple

    for _ in range(2):
        assert started(Frozen((100,)), counting_app(), checkpoint_dir=tmp_path).arrays == zeros()


def test_round_in_which_all_fail_keeps_the_model():
    app = failing(lambda number, kind, config: config["server-round"] != 2)
    result = started(FedAvg(fraction_evaluate=0), app, rounds=3)
    assert result.arrays["0"].numpy().tolist() == [2, 2]
    assert list(result.train_metrics_clientapp) == [2] and len(result.failures) == 6


@pytest.mark.parametrize(
    ("strategy", "app", "cause"),
    [
        (FedAvg(), failing(lambda *_: True), r"(?s)'n\d' failed.*the disk is gone.*2 more failed"),
        (Idle(101), failing(lambda *_: True), "'n1' failed.*the disk is gone"),
        (FedAvg(fraction_evaluate=0), diverging(0, 1, 2), "UpdateRefused"),
        (Bulyan(num_malicious_nodes=0), failing(lambda number, *_: number == 2), "Bulyan.*'n2'"),
    ],
)
def test_run_whose_every_round_is_lost_raises_and_saves_nothing(strategy, app, cause, tmp_path):
    with pytest.raises(ClientError, match=r"No round has changed the model\. In round 2") as raised:
        started(strategy, app, checkpoint_dir=tmp_path)
    assert raised.match(cause) and not list(tmp_path.rglob("*.ckpt"))


def test_main_with_its_own_loop_may_lose_one_round_but_not_a_whole_call():
    def main(grid, context):
        strategy, config = FedAvg(fraction_evaluate=0), fc.flower.app.ConfigRecord()
        first = strategy.start(grid, zeros(), 1)
        config["fail"] = True
        assert strategy.start(grid, first.arrays, 1, train_config=config).arrays == first.arrays
        with pytest.raises(ClientError):
            strategy.start(grid, first.arrays, 2, train_config=config)

    run_near(main, failing(lambda number, kind, config: "fail" in config))


def test_evaluation_that_never_works_is_an_error_in_the_log(caplog):
    def errors(app):
        caplog.clear()
        result = started(FedAvg(), app)
        assert len(result.train_metrics_clientapp) == 2
        assert all(x.in_evaluation for x in result.failures) and result.failures
        return [x.getMessage() for x in caplog.records if x.levelno >= logging.ERROR]

    (error,) = errors(failing(lambda number, kind, config: kind == "evaluate"))
    assert "every node in every round" in error and "OSError: the disk is gone" in error
    assert caplog.text.count("Traceback") == 1
    assert "raise OSError" in caplog.text and "client_app.py" not in caplog.text
    assert not errors(failing(lambda number, kind, config: kind == "evaluate" and number))
    del (app := counting_app()).functions["evaluate", "default"]
    assert not errors(app) and caplog.text.count("has no evaluate function") == 1


def test_log_and_result_read_well(caplog):
    def main(grid, context):
        return FedAvg().start(grid, zeros(), 1, evaluate_fn=lambda n, _: {"loss": 1 / (n + 2)})

    with caplog.at_level(logging.INFO):
        result = run_near(main, failing(lambda number, kind, _: (number, kind) == (1, "train")))
    assert "Round 1 of 1" in caplog.messages and "  Trained on 2 of 3 nodes in" in caplog.text
    assert str(result).splitlines() == [
        "Model: 1 array of 144 bytes",
        "Training on the nodes:",
        "  round 1: count = 1",
        "Evaluation on the nodes:",
        "  round 1: count = 1.6667",
        "Evaluation at the server:",
        "  round 0: loss = 0.5",
        "  round 1: loss = 0.33333",
        "Failures in training: 1",
        "  node n1 in round 1: OSError: the disk is gone",
    ]


def test_old_models_are_let_go_and_the_last_outlasts_the_run():
    models, alive = [], []

    def watch(number, arrays):
        models.append(weakref.ref(arrays))
        alive.append(sum(x() is not None for x in models))

    def main(grid, context):
        return FedAvg().start(grid, zeros(2**21 + 1), 2, evaluate_fn=watch)

    result = run_near(main, counting_app(), count=2)
    gc.collect()
    assert alive == [1, 1, 1] and (result.arrays["0"].numpy() == 5).all()
    assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        (([np.zeros(2)],), TypeError, "ArrayRecord as initial_arrays but got list"),
        ((zeros(), -1), ValueError, "num_rounds"),
        ((zeros(), "3"), TypeError, "num_rounds"),
    ],
)
def test_bad_arguments_are_named(arguments, error, text):
    with pytest.raises(error, match=text):
        run_near(lambda grid, _: FedAvg().start(grid, *arguments), counting_app())
