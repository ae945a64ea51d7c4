"""An app that runs its rounds by itself, in main or in a subclass's `start`."""

import attrs
import numpy as np
import pytest
from flower.near import counting_app, run_near, zeros

import fedcontract as fc
from fedcontract.flower.app import (
    ArrayRecord,
    ConfigRecord,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)
from fedcontract.flower.serverapp import strategy as strategies
from fedcontract.flower.serverapp.exception import InconsistentMessageReplies
from fedcontract.flower.serverapp.strategy import FedAvg, Result

ClientError, CheckpointError = fc.framework.ClientError, fc.simulation.CheckpointError


def loop(strategy, grid, arrays, num_rounds=2):
    for number in range(1, num_rounds + 1):
        messages = strategy.configure_train(number, arrays, ConfigRecord(), grid)
        replies = grid.send_and_receive(messages, timeout=0.01)
        arrays = strategy.aggregate_train(number, replies)[0] or arrays
    return Result(arrays)


class Looping:
    start = loop


class Own(Looping, FedAvg):
    pass


def to_all(grid, kind="train"):
    content = RecordDict({"arrays": zeros(), "config": ConfigRecord()})
    return [Message(content, node, kind) for node in grid.get_node_ids()]


def replying(array, weight=1):
    metrics = MetricRecord({"num-examples": weight})
    content = RecordDict({"arrays": ArrayRecord([np.full(2, array)]), "metrics": metrics})
    return {"app": counting_app(lambda *_: content)}


BROKEN = {"app": counting_app(lambda *_: 1 / 0)}
SILENT = {"app": counting_app(), "silent": ["n0", "n1", "n2"]}
LOST = [
    (BROKEN, r"(?s)'n\d' failed in round 2. ZeroDivisionError.*2 more failed"),
    ({"app": counting_app(lambda *_: Error(77, "on battery"))}, "Error 77: on battery"),
    (SILENT, "TimeoutError"),
    (replying(np.nan), "UpdateRefused"),
    (replying(1.0, weight=0), "'num-examples' is 0 in every usable reply"),
]


@pytest.mark.parametrize(("nodes", "cause"), LOST)
def test_own_start_returns_no_untrained_model(nodes, cause):
    def main(grid, context):
        with pytest.raises(fc.framework.ComputationError, match=cause):
            Own().start(grid, zeros())
        return "handled"

    assert run_near(main, **nodes) == "handled"


@pytest.mark.parametrize(("nodes", "cause"), LOST)
def test_main_that_leaves_failures_to_a_strategy_ends_with_them(nodes, cause):
    with pytest.raises(fc.framework.ComputationError, match=cause):
        run_near(lambda grid, _: loop(FedAvg(), grid, zeros()), **nodes)


@pytest.mark.parametrize("nodes", [BROKEN, SILENT])
@pytest.mark.parametrize(
    "make",
    [
        strategies.FedMedian,
        lambda: strategies.QFedAvg(0.1),
        lambda: strategies.DifferentialPrivacyServerSideFixedClipping(FedAvg(), 1.0, 1.0, 3),
    ],
)
def test_no_built_in_strategy_hides_failures(make, nodes):
    with pytest.raises(ClientError, match="No round has changed the model"):
        run_near(lambda grid, _: loop(make(), grid, zeros()), **nodes)


@pytest.mark.parametrize("send", ["send_and_receive", "push_messages"])
def test_main_that_ignores_its_replies_ends_with_their_failures(send, caplog):
    with pytest.raises(ClientError, match="ZeroDivisionError"):
        run_near(lambda grid, _: getattr(grid, send)(to_all(grid)), **BROKEN)
    assert caplog.text.count("failed. ZeroDivisionError") == 3


@pytest.mark.parametrize("good_round", [1, 2])
def test_one_usable_reply_is_enough(good_round):
    def hook(number, message):
        assert (number, message.content["config"]["server-round"]) == (1, good_round)

    result = run_near(lambda grid, _: Own().start(grid, zeros()), counting_app(hook))
    assert result.arrays["0"].numpy().tolist() == [2, 2]


@pytest.mark.parametrize("look", [Message.has_error, Message.has_content, lambda x: x.error])
def test_app_that_looks_at_its_errors_is_left_to_them(look):
    class Handling(Own):
        def aggregate_train(self, server_round, replies):
            look(replies[0])
            return super().aggregate_train(server_round, replies)

    assert run_near(lambda grid, _: Handling().start(grid, zeros()), **BROKEN).arrays == zeros()


def test_app_may_handle_silence_and_exceptions():
    def catching(error, strategy):
        def main(grid, context):
            with pytest.raises(error):
                strategy.start(grid, zeros(), 1)
            return "handled"

        return main

    class Hasty(FedAvg):
        def start(self, *arguments):
            return super().start(*arguments, timeout=0.01)

    assert run_near(lambda grid, _: grid.send_and_receive(to_all(grid), timeout=0), **SILENT) == []
    for nodes in BROKEN, SILENT, replying(np.nan):
        assert run_near(catching(ClientError, Hasty()), **nodes) == "handled"
    main = catching(InconsistentMessageReplies, Own(weighted_by_key="misspelt"))
    assert run_near(main, counting_app()) == "handled"


@pytest.mark.parametrize(
    ("main", "cause", "calls"),
    [
        (lambda grid: Own().start(grid, zeros()), "trains in a loop of its own", 0),
        (lambda grid: grid.push_messages(to_all(grid, "train.step")), "trains in a loop", 0),
        (
            lambda grid: [grid.send_and_receive(to_all(grid, "query")) for _ in range(99)],
            "sends 'query' in a loop of its own",
            9,
        ),
        (lambda grid: grid.send_and_receive(to_all(grid, "query")), "has ended without", 3),
    ],
)
def test_checkpoints_that_cannot_be_made_are_refused(main, cause, calls, tmp_path):
    asked = []
    app = counting_app(lambda number, message: asked.append(number))
    with pytest.raises(CheckpointError, match=f"Nothing can be saved .* this app {cause}"):
        run_near(lambda grid, _: main(grid), app, checkpoint_dir=tmp_path)
    assert len(asked) == calls


def test_start_that_calls_the_inherited_one_has_checkpoints(tmp_path):
    @attrs.define(init=False)
    class Tuning(FedAvg):
        __init__ = FedAvg.__init__

        def start(self, grid, arrays):
            for message in to_all(grid, "query") * 3:
                grid.send_and_receive([message])
            result = super().start(grid, arrays, 2)
            return result, len(grid.send_and_receive(to_all(grid)))

    def run(**options):
        return run_near(lambda grid, _: Tuning().start(grid, zeros()), counting_app(), **options)

    assert run(checkpoint_dir=tmp_path) == run(checkpoint_dir=tmp_path) == run()
    assert (tmp_path / "start-1" / "round-000002.ckpt").exists()
