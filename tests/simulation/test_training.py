import collections
import csv
import logging
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from learning_support import (
    BIAS,
    KERNEL,
    assert_close,
    assert_identical,
    examples,
    federation,
    linear_model,
    local_sgd,
    traced_linear_model,
)

import fedcontract as fc
from fedcontract.learning import algorithms
from fedcontract.learning.optimizers import build_sgdm
from fedcontract.simulation import EarlyStopping, datasets

DATA = federation(range(3, 23))


def train(process, data=DATA, **options):
    return fc.simulation.train(process, data, **{"rounds": 3, "progress": False} | options)


@pytest.fixture(scope="module")
def process():
    return algorithms.build_weighted_fed_avg(traced_linear_model(), build_sgdm(0.1))


def cohorts(history):
    return [record.clients for record in history]


def test_a_run_equals_a_loop_over_its_cohorts(process):
    history, state = train(process, clients_per_round=4, seed=1), process.initialize()
    for record in history:
        assert len(set(record.clients)) == record.metrics["clients"] == 4
        state, metrics = process.next(state, {client: DATA[client] for client in record.clients})
        assert record.metrics["train/loss"] == metrics["client_work"]["train"]["loss"]
    assert_identical(history.state, state)
    assert_identical(history.weights, process.get_model_weights(state))
    assert list(history.to_dataframe()["train/loss"].items()) == list(
        history.series("train/loss").items()
    )
    assert [record.number for record in history] == [1, 2, 3]


def test_one_seed_gives_one_run_whatever_the_workers():
    def model_fn():
        layers = [
            keras.layers.Dropout(0.3),
            keras.layers.GaussianNoise(0.1),
            linear_model().keras_model,
        ]
        return fc.learning.from_keras_model(keras.Sequential([keras.Input((3,)), *layers]), "mse")

    data, histories = datasets.partition(examples(400, 0), 40, "uneven", seed=0), []
    for workers, seed in [(1, 5), (4, 5), (4, 6)]:
        process = algorithms.build_weighted_fed_avg(model_fn, build_sgdm(0.1))
        with fc.framework.use_context(
            fc.framework.ExecutionContext(fc.framework.LocalExecutor(workers=workers))
        ):
            histories.append(
                train(process, data, clients_per_round=20, batch_size=4, epochs=2, seed=seed)
            )
    assert_identical(histories[0].weights, histories[1].weights)
    assert cohorts(histories[0]) == cohorts(histories[1]) != cohorts(histories[2])
    assert len(set(cohorts(histories[0]))) == 3


def test_client_data_is_batched_or_taken_as_it_is(process):
    data = datasets.partition(examples(30, 0), 3, "iid")
    wanted = train(process, data, batch_size=4, shuffle=False).weights
    assert_close(train(process, data.preprocess(lambda own: own.batch(4))).weights, wanted)
    assert (train(process, data, batch_size=4).weights.trainable[0] != wanted.trainable[0]).all()
    with pytest.raises(TypeError, match="pass batch_size"):
        train(process, data)


def test_poisson_cohorts_vary_around_their_size_and_clients_drop_out(process):
    history = train(process, rounds=60, clients_per_round=10, sampling="poisson", dropout_rate=0.3)
    sampled = [len(record.clients) + len(record.dropped) for record in history]
    assert 9 < np.mean(sampled) < 11
    assert 3 < np.var(sampled) < 8
    assert 0.24 < sum(history.series("dropped").values()) / sum(sampled) < 0.36
    assert all(set(record.clients).isdisjoint(record.dropped) for record in history)


def test_given_cohorts_are_followed(process):
    given = [("client3", "client1"), (), ("client2",)]
    assert cohorts(train(process, sampling=given)) == given
    assert cohorts(train(process, sampling=lambda number: given[number - 1])) == given
    assert cohorts(train(process, rounds=1)) == [tuple(DATA)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clients_per_round": 21}, "the data has 20 clients"),
        ({"clients_per_round": 0.5}, "whole number"),
        ({"sampling": "random"}, "Unknown sampling"),
        ({"sampling": [["client0"]]}, "No cohort is given for round 2"),
        ({"sampling": [["client0", "client0"]]}, "distinct"),
        ({"sampling": [["client0", "nobody"]] * 3}, "no client 'nobody'"),
        ({"batch_size": 2}, "leave out batch_size"),
        ({"epochs": 2}, "needs a batch_size"),
        ({"dropout_rate": 1}, "dropout_rate"),
        ({"max_epsilon": 1.0}, "adds no noise"),
    ],
)
def test_settings_that_make_no_sense_are_named(process, options, message):
    with pytest.raises(ValueError, match=message):
        train(process, **options)


def test_numpy_integers_give_the_same_run_and_checkpoints(process, tmp_path):
    three, one = np.int64(3), np.int64(1)
    history = train(process, clients_per_round=three, seed=one, checkpoint_dir=tmp_path)
    assert cohorts(history) == cohorts(train(process, clients_per_round=3, seed=1))
    sample = fc.simulation.build_uniform_sampling_fn(range(1000), random_seed=1)
    assert sample(three, 5) == sample(3, 5)


def test_bytes_are_those_of_the_tensors_that_cross(process):
    (record,) = train(process, rounds=1, clients_per_round=10, dropout_rate=0.4)
    weights, seed = 4 * 4, 8
    weight, loss, counts, is_finite = 4, 4, 2 * 8, 1
    assert 0 < len(record.clients) < 10
    assert record.metrics["bytes_down"] == 10 * (weights + seed)
    assert record.metrics["bytes_up"] == len(record.clients) * (
        weights + weight + loss + counts + is_finite
    )


def test_a_failure_in_the_evaluation_is_told_from_one_in_training(process, caplog, tmp_path):
    first = next(iter(DATA))
    options = {"evaluation_data": DATA | {first: None}, "checkpoint_dir": tmp_path, "rounds": 1}
    for _ in range(2):
        (record,) = train(
            process, evaluation=algorithms.build_fed_eval(traced_linear_model()), **options
        )
        assert first in record.clients
        assert [(x.client_id, x.in_evaluation) for x in record.failures] == [(first, True)]
    assert f"The evaluation of round 1 goes on without client {first!r}" in caplog.text


def test_evaluation_is_periodic_and_ends_the_run(process):
    held_out, pooled = federation((6,)), examples(6, 0)

    def centrally(weights):
        errors = pooled["x"] @ weights.trainable[0] + weights.trainable[1] - pooled["y"]
        return {"loss": np.mean(errors**2), "errors": errors[:2, 0], "tags": ["a", "b"]}

    evaluation = algorithms.build_fed_eval(traced_linear_model())
    history = train(
        process,
        rounds=5,
        evaluation=evaluation,
        evaluation_data=held_out,
        central_evaluation=centrally,
        evaluate_every=2,
    )
    assert list(history.series("eval/loss")) == [2, 4, 5]
    assert_close(*(list(history.series(name).values()) for name in ("eval/loss", "central/loss")))
    assert len(history[-1].metrics["central/errors"]) == 2
    assert history[-1].metrics["central/tags"] == ["a", "b"]
    with pytest.raises(TypeError, match="'central/odd' is a set"):
        train(process, central_evaluation=lambda _: {"odd": {1}})


def test_early_stopping_and_callbacks_end_a_run_and_say_why(process, tmp_path):
    scores = iter([0.1, 0.5, 0.5, 0.6, 0.55, math.nan, 0.9])
    options = {
        "rounds": 9,
        "checkpoint_dir": tmp_path,
        "central_evaluation": lambda _: {"score": next(scores)},
    }
    stopping = EarlyStopping("central/score", patience=2, mode="max")
    for _ in range(2):
        history = train(process, early_stopping=stopping, **options)
        assert len(history) == 6
        assert "central/score did not improve" in history.stop_reason
    seen = []
    history = train(
        process,
        callbacks=[
            lambda so_far: np.int64(len(so_far)) == 2,
            lambda so_far: seen.append(len(so_far)),
        ],
    )
    assert (len(history), seen, history.stop_reason) == (2, [1, 2], "a callback asked to stop")
    with pytest.raises(KeyError, match="train/loss"):
        train(process, early_stopping=EarlyStopping("los"))


def test_failing_clients_are_recorded_and_left_out(process, caplog):
    def broken():
        raise OSError("the disk is gone")
        yield

    def checked(batch):
        tf.debugging.assert_less(tf.size(batch["y"]), 0, message="bad row")
        return batch

    class Lazy(dict):
        def __getitem__(self, client):
            return list(broken()) if client == "unreadable" else super().__getitem__(client)

    rows = tf.data.Dataset.from_tensor_slices(examples(3, 0)).batch(3).map(checked)
    healthy = federation()
    history = train(process, Lazy(healthy, unreadable=None, invalid=rows), rounds=2)
    assert_close(history.weights, train(process, healthy, rounds=2).weights)
    assert [(x.client_id, x.round) for x in history.failures] == [
        ("unreadable", 1),
        ("invalid", 1),
        ("unreadable", 2),
        ("invalid", 2),
    ]
    unreadable, invalid = history[0].failures
    assert (unreadable.error_type, unreadable.message) == ("OSError", "the disk is gone")
    assert "in broken" in unreadable.traceback
    assert invalid.error_type == "InvalidArgumentError"
    assert "bad row" in invalid.message
    assert history[0].metrics["failed"] == 2
    assert "goes on without client 'invalid'" in caplog.text

    with pytest.raises(fc.framework.ClientError, match="bad row"):
        train(process, {"invalid": rows})
    tolerated = train(process, {"invalid": rows}, raise_if_all_fail=False)
    assert_identical(tolerated.state, process.initialize())
    assert len(tolerated.failures) == 3


def test_logs_hold_each_round_once_and_text_stays_text(process, tmp_path):
    options = {
        "checkpoint_dir": tmp_path,
        "log_dir": tmp_path / "logs",
        "evaluate_every": 2,
        "central_evaluation": lambda _: {"note": "=1+1", "pair": [1, 2], "low": -1.5},
    }
    train(process, rounds=2, **options)
    history = train(process, rounds=5, **options)
    with (tmp_path / "logs" / "metrics.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert {int(row["round"]): float(row["train/loss"]) for row in rows} == history.series(
        "train/loss"
    )
    assert [row["central/note"] for row in rows] == ["", "'=1+1", "", "'=1+1", "'=1+1"]
    assert (rows[1]["central/pair"], rows[1]["central/low"]) == ("[1, 2]", "-1.5")
    (events,) = (tmp_path / "logs").glob("*tfevents*")
    read = [tf.compat.v1.Event.FromString(x.numpy()) for x in tf.data.TFRecordDataset(str(events))]
    losses = [
        (x.step, value.simple_value)
        for x in read
        for value in x.summary.value
        if value.tag == "train/loss"
    ]
    assert losses == list(history.series("train/loss").items())


def test_the_progress_bar_counts_rounds(process, capsys):
    train(process, progress=True)
    shown = capsys.readouterr().err
    assert "3/3" in shown
    assert "train/loss" in shown


def test_varying_cohorts_build_no_new_graph(process, caplog):
    train(process, rounds=1)
    with caplog.at_level(logging.DEBUG, "fedcontract"):
        history = train(process, rounds=12, clients_per_round=lambda number: 5 + number)
    assert list(history.series("clients").values()) == list(range(6, 18))
    assert caplog.messages == []


def test_tff_s_loop_and_sampler(process):
    sample = fc.simulation.build_uniform_sampling_fn(list(DATA), random_seed=3)
    assert sample(1, 5) == sample(1, 5) != sample(2, 5)
    assert len(set(sample(1, 20))) == 20
    released = {}

    class Manager:
        async def release(self, value, key):
            released[key] = value

    state = fc.simulation.run_training_process(
        process,
        lambda number: [DATA[client] for client in sample(number, 1)],
        total_rounds=2,
        evaluation_fn=lambda state, data: {"bias": state[0].trainable[1]},
        evaluation_selection_fn=lambda number: (),
        rounds_per_evaluation=2,
        metrics_managers=[Manager()],
    )
    wanted = local_sgd([KERNEL, BIAS], [*DATA[sample(1, 1)[0]], *DATA[sample(2, 1)[0]]], 0.1)
    assert_close(process.get_model_weights(state).trainable, wanted)
    assert [("client_work" in x, "evaluation/bias" in x) for x in released.values()] == [
        (False, True),
        (True, False),
        (True, True),
    ]
    assert_close(released[2]["evaluation/bias"], wanted[1])


def test_a_round_does_not_list_the_whole_population(process):
    class Counted(collections.UserDict):
        listings = 0

        def __iter__(self):
            self.listings += 1
            return super().__iter__()

    short, long = Counted(DATA), Counted(DATA)
    train(process, short, rounds=1, clients_per_round=2)
    train(process, long, rounds=3, clients_per_round=2)
    assert long.listings == short.listings
