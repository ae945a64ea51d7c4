"""A folder resumes its own run and no other, and one run at a time."""

import argparse
import dataclasses
import enum
import errno
import functools
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import keras_run
import numpy as np
import pytest
import resumable_run
import tensorflow as tf
from keras_run import X, Y, build, clients, model, run
from learning_support import assert_identical

import fedcontract as fc
from fedcontract.learning import algorithms, optimizers, templates
from fedcontract.simulation import CheckpointError

SAVED = Path(__file__).parent / "saved"


@pytest.fixture(scope="module")
def process():
    return build()


@pytest.fixture(scope="module")
def two_rounds(process, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    run(folder, 2, process)
    return folder


@pytest.fixture
def folder(two_rounds, tmp_path):
    return shutil.copytree(two_rounds, tmp_path / "run")


def prox():
    return algorithms.build_weighted_fed_prox(model, 0.0, keras.optimizers.SGD(0.5))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (prox, "process.algorithm is 'FedAvg' there and 'FedProx' here"),
        (lambda: build(client_rate=0.1), "client_optimizer.learning_rate is 0.5 there and 0.1"),
        (lambda: build(server_rate=0.1), "server_optimizer.learning_rate is 1.0 there and 0.1"),
        (lambda: build(seed=1), "process.seed is 0 there and 1 here"),
        (lambda: build(client_epochs=2), "client_epochs is 1 there and 2 here"),
        (
            lambda: build(model_fn=lambda: model(dropout=0.2)),
            r"layers\[0\].rate is 0.1 there and 0.2",
        ),
        (
            lambda: build(model_aggregator=fc.aggregators.MeanFactory(no_nan_division=True)),
            "no_nan_division is False there and True here",
        ),
    ],
)
def test_another_process_is_refused(folder, make, cause):
    with pytest.raises(CheckpointError, match=cause):
        run(folder, 2, make())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"batch_size": 8}, "batch_size is 4 there and 8 here"),
        ({"epochs": 2}, "epochs is 1 there and 2 here"),
        ({"dropout_rate": 0.5}, "dropout_rate is 0.0 there and 0.5 here"),
        ({"shuffle": False}, "shuffle is True there and False here"),
        ({"data": clients(1 - Y)}, r"client_data.*allow_changes=\['client_data'\]"),
        ({"data": clients(np.roll(Y, 4))}, "client_data.content is not the same"),
    ],
)
def test_other_arguments_are_refused_and_nothing_is_written(process, folder, change, cause):
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(CheckpointError, match=f"(?s){cause}"):
        run(folder, 3, process, **change)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_the_same_script_resumes_in_a_new_process_with_other_first_weights(process, folder):
    unbroken = run(None, 4, process)
    command = [sys.executable, keras_run.__file__, folder, "4"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True)
    assert printed.stdout.split() == ["4"] and "cannot be compared" not in printed.stderr
    assert_identical(run(folder, 4, process).state, unbroken.state)


@pytest.mark.parametrize("name", ["keras", "keras_without_settings"])
def test_the_folder_of_an_earlier_release_resumes_its_own_run(process, tmp_path, name):
    shutil.copytree(SAVED / name, tmp_path, dirs_exist_ok=True)
    with pytest.raises(CheckpointError, match=r"learning_rate is 1.0 there and 0.1 here"):
        run(tmp_path, 3, build(server_rate=0.1))
    with np.load(tmp_path / "round-000002.ckpt") as file:
        kernel = file["state/value.global_model_weights.trainable[0].npy"]
    assert_identical(run(tmp_path, 2, process).weights.trainable[0], kernel)
    assert len(run(tmp_path, 3, process)) == 3
    with pytest.raises(CheckpointError, match="batch_size"):  # From now on it has the settings.
        run(tmp_path, 4, process, batch_size=8)


def test_after_an_upgrade_another_rate_or_model_is_still_refused(tmp_path):
    shutil.copytree(SAVED / "keras", tmp_path, dirs_exist_ok=True)
    with pytest.raises(CheckpointError, match=r"client_optimizer.learning_rate is 0.5 there"):
        run(tmp_path, 3, build(client_rate=0.1))
    with pytest.raises(CheckpointError, match=r"model.layers\[0\].rate is 0.1 there"):
        run(tmp_path, 3, build(model_fn=lambda: model(dropout=0.2)))


def test_another_clipping_norm_is_named(tmp_path):
    def clipped(norm):
        mean = fc.aggregators.MeanFactory()
        return build(model_aggregator=fc.aggregators.clipping_factory(norm, mean))

    run(tmp_path, 1, clipped(0.5))
    with pytest.raises(CheckpointError, match=r"bound is 0.5 there and 0.25 here"):
        run(tmp_path, 1, clipped(0.25))


def test_a_run_carries_on_with_the_changes_that_it_allows(process, folder):
    before, still = run(folder, 2, process), build(server_rate=0.0)
    with pytest.raises(CheckpointError, match=r"allow_changes=\['epochs', 'process'\]"):
        run(folder, 3, still, epochs=2, allow_changes=["process"])
    after = run(folder, 3, still, epochs=2, allow_changes=["process", "epochs"])
    assert_identical(after.weights, before.weights)  # The new rate holds, and not the saved one.
    assert after.series("train/num_examples") == {1: 48, 2: 48, 3: 96}
    assert len(run(folder, 4, still, epochs=2)) == 4
    with pytest.raises(ValueError, match="Give a list of names"):
        run(folder, 4, process, allow_changes=["rate"])


def test_a_first_state_may_be_the_saved_one_but_not_one_with_another_rate(process, folder):
    state = run(folder, 2, process).state
    assert len(run(folder, 3, process, initial_state=state)) == 3
    assert len(run(folder, 3, process)) == 3
    other = process.initialize()
    other.finalizer["optimizer"]["learning_rate"] = 0.25
    with pytest.raises(CheckpointError, match=r"learning_rate is 1.0 there and 0.25 here"):
        run(folder, 4, process, initial_state=other)


def test_other_evaluation_data_is_refused_and_reports_are_kept(process, folder):
    evaluation = algorithms.build_fed_eval(model, report_client_metrics=True)
    options = {"evaluation": evaluation, "evaluate_every": 2}
    history = run(folder, 5, process, **options)
    assert [bool(record.evaluation_reports) for record in history] == [0, 0, 0, 1, 1]
    losses = [own["metrics"]["loss"] for own in history.evaluation_reports.values()]
    assert len(set(losses)) == 4
    assert np.mean(losses) == pytest.approx(history[-1].metrics["eval/loss"])
    assert run(folder, 5, process, **options).rounds == history.rounds
    with pytest.raises(CheckpointError, match="evaluation_data"):
        run(folder, 5, process, evaluation_data=clients(1 - Y), **options)


def preprocessed(y, size, noise):
    def prepared(dataset):
        noisy = dataset.map(lambda x, y: (x + noise * tf.random.normal([2]), y))
        return noisy.shuffle(12).batch(size, drop_remainder=True)

    return clients(y).preprocess(prepared)


def in_a_dict(y, size, noise):
    dataset = tf.data.Dataset.from_tensor_slices((X, y)).shuffle(48)
    return {"a": dataset.map(lambda x, y: (x + noise * tf.random.normal([2]), y)).batch(size * 5)}


def from_a_function(y, size, noise):
    return fc.simulation.ClientData.from_clients_and_tf_fn(["a"], in_a_dict(y, size, noise).get)


@pytest.mark.parametrize("make", [preprocessed, in_a_dict, from_a_function])
def test_a_random_pipeline_resumes_and_another_pipeline_does_not(process, tmp_path, make):
    def train(rounds, y=Y, size=5):
        tf.random.set_seed(rounds)
        return run(tmp_path, rounds, process, make(y, size, 0.1), batch_size=None)

    try:
        assert [len(train(1)), len(train(2))] == [1, 2]
        with pytest.raises(CheckpointError, match=r"client_data\[0\].shapes is not the same"):
            train(3, size=6)
        with pytest.raises(CheckpointError, match=r"client_data\[0\].part1 is not the same"):
            train(3, y=np.roll(Y, 4))
    finally:
        tf.random.set_seed(None)


def test_a_folder_does_not_move_a_seeded_shuffle_on(process, tmp_path):
    def train(folder):
        data = {"a": tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(48, seed=1).batch(8)}
        return run(folder, 1, process, data, batch_size=None).state

    assert_identical(train(tmp_path), train(None))


def test_another_noise_key_is_refused(tmp_path):
    process = resumable_run.build()
    resumable_run.run(tmp_path, 1, process)
    with pytest.raises(CheckpointError, match=r"noise_key.value is not the same"):
        resumable_run.run(tmp_path, 1, process, noise_key=2)


def test_a_model_with_scalar_weights_resumes_and_takes_a_new_rate(tmp_path):
    class Line(fc.learning.models.VariableModel):
        input_spec = tf.TensorSpec([None, 2]), tf.TensorSpec([None], tf.int32)

        def __init__(self):
            first = np.float32([1, np.random.default_rng().normal()])
            self.trainable_variables = [tf.Variable(number) for number in first]

        def forward_pass(self, batch_input, training=True):
            output = self.trainable_variables[0] * batch_input[0] + self.trainable_variables[1]
            return fc.learning.models.BatchOutput(tf.reduce_mean(output**2), output, 1)

    run(tmp_path, 1, build(model_fn=Line))
    before = run(tmp_path, 2, build(model_fn=Line))
    after = run(tmp_path, 3, build(server_rate=0.0, model_fn=Line), allow_changes=["process"])
    assert_identical(after.weights, before.weights)


def test_a_central_evaluation_may_keep_what_it_likes_but_not_change(process, tmp_path):
    best = {"calls": 0}

    def counting(weights):
        best["calls"] += 1
        return best

    for rounds in (1, 2):
        assert len(run(tmp_path, rounds, process, central_evaluation=counting)) == rounds
    with pytest.raises(CheckpointError, match=r"central_evaluation.code"):
        run(tmp_path, 2, process, central_evaluation=lambda weights: {"calls": 0})


def own_algorithm(step):
    """A process with none of the library's parts, whose clients run `step` on a weight."""
    initialize = fc.federated_computation(
        lambda: fc.federated_value(np.float32(np.random.default_rng().normal()), fc.SERVER)
    )

    @fc.federated_computation(
        initialize.type_signature.result, fc.FederatedType(np.float32, fc.CLIENTS)
    )
    def run_round(weight, targets):
        stepped = fc.federated_map(step, (fc.federated_broadcast(weight), targets))
        return templates.LearningProcessOutput(fc.federated_mean(stepped), weight)

    getter = fc.federated_computation(lambda weight: weight, np.float32)
    setter = fc.federated_computation(lambda _, weight: weight, np.float32, np.float32)
    return templates.LearningProcess(initialize, run_round, getter, setter)


def with_operators(rate):
    return lambda weight, target: weight + rate * (target - weight)


def with_a_keras_model_inside(rate):
    @fc.tf_computation(np.float32, np.float32)
    def step(weight, target):
        layers = [keras.layers.Dropout(0.5), keras.layers.Dense(1)]
        network = keras.Sequential([keras.Input((2,)), *layers])
        variable = tf.Variable(np.float32(np.random.default_rng().normal()))
        variable.assign(weight)
        slope = variable - target + 0 * network(X, training=True)[0, 0]
        return variable - tf.Variable(rate) * slope

    return step


def with_jax(rate):
    return fc.jax.computation(with_operators(rate), np.float32, np.float32)


def with_python(rate):
    flags = argparse.Namespace(rate=rate, rounds=np.random.default_rng().integers(2**60))

    def moved(weight, target):
        return weight + flags.rate * (target - weight)

    return fc.python_computation(
        lambda weight, target: moved(weight, target), np.float32, np.float32, result=np.float32
    )


@pytest.mark.parametrize("step", [with_operators, with_a_keras_model_inside, with_jax, with_python])
def test_an_algorithm_of_ones_own_is_told_from_another_by_its_code(step, tmp_path):
    def train(rounds, rate):
        return run(tmp_path, rounds, own_algorithm(step(rate)), {"a": 1.0}, batch_size=None)

    assert [len(train(1, 0.5)), len(train(2, 0.5))] == [1, 2]
    with pytest.raises(CheckpointError, match=r"process.code|flags.rate is 0.5 there and 0.25"):
        train(2, 0.25)


class Client:
    def __init__(self, config):
        self.size = config.size

    @property
    def cohort(self):
        return self.size


@dataclasses.dataclass(slots=True)
class Slotted:
    size: int


class Size(enum.IntEnum):
    ONE, TWO = 1, 2


def spread(size):
    return size


def keyed(config):
    return config["size"]


def holding(value, read):
    return lambda number: read(value)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: holding({"size": n}, lambda config: spread(**config)),
        lambda n: holding({"size": n, "rounds": random.random()}, keyed),
        lambda n: holding(Slotted(n), lambda config: Client(config).cohort),
        lambda n: holding([n], lambda sizes: sizes[0]),
        lambda n: holding(Size(n), int),
        lambda n: holding(f"size-{n}", lambda name: int(name[-1])),
        lambda n: holding([min, max][n - 1], lambda pick: pick(1, 2)),
        lambda n: functools.cache(lambda number: n),
        lambda n: functools.partial(lambda size, number: size, n),
    ],
)
def test_a_function_is_told_from_another_by_what_it_reads(tmp_path, make):
    process, data = own_algorithm(with_operators(0.5)), {"a": 1.0, "b": 2.0}
    for rounds in (1, 2):
        run(tmp_path, rounds, process, data, batch_size=None, clients_per_round=make(1))
    with pytest.raises(CheckpointError, match="clients_per_round"):
        run(tmp_path, 2, process, data, batch_size=None, clients_per_round=make(2))


def test_text_that_a_function_reads_is_not_written_down(tmp_path):
    process, size = own_algorithm(with_operators(0.5)), holding("hunter2", lambda password: 1)
    run(tmp_path, 1, process, {"a": 1.0}, batch_size=None, clients_per_round=size)
    written = (tmp_path / "round-000001.ckpt").read_bytes()
    assert b"clients_per_round.value" in written and b"hunter2" not in written


def test_a_function_may_read_the_number_of_rounds(tmp_path):
    process, data = own_algorithm(with_operators(0.5)), {"a": 1.0, "b": 2.0}
    for rounds in (1, 3):
        size = holding(argparse.Namespace(rounds=rounds), lambda flags: min(flags.rounds, 2))
        history = run(tmp_path, rounds, process, data, batch_size=None, clients_per_round=size)
    assert history.series("clients") == {1: 1, 2: 2, 3: 2}


def test_other_cohorts_and_other_schedules_are_refused(tmp_path):
    process, data = own_algorithm(with_operators(0.5)), {"a": 1.0, "b": 2.0}
    train = functools.partial(run, process=process, data=data, batch_size=None)
    train(tmp_path / "list", 1, sampling=[["a"]])
    train(tmp_path / "list", 2, sampling=[["a"], ["b"]])
    with pytest.raises(CheckpointError, match=r"sampling.cohorts"):
        train(tmp_path / "list", 2, sampling=[["b"], ["b"]])
    train(tmp_path / "sizes", 1, clients_per_round=lambda number: 1)
    train(tmp_path / "sizes", 2, clients_per_round=lambda number: 1)
    with pytest.raises(CheckpointError, match=r"clients_per_round.code"):
        train(tmp_path / "sizes", 2, clients_per_round=lambda number: 2)

    def scheduled(rate):
        schedule = optimizers.build_sgdm(lambda number: 0.5 if number < 5 else rate)
        return algorithms.build_weighted_fed_avg(model, schedule)

    run(tmp_path / "rates", 1, scheduled(0.1))
    with pytest.raises(CheckpointError, match=r"learning_rate\(5\) is '0.1' there and '0.2'"):
        run(tmp_path / "rates", 1, scheduled(0.2))


def test_a_folder_takes_one_run_at_a_time_and_a_kill_frees_it(tmp_path):
    process = resumable_run.build()
    command = [sys.executable, resumable_run.__file__, tmp_path, "1000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as other:
        try:
            other.stdout.readline()
            with pytest.raises(CheckpointError, match="in use by another run"):
                resumable_run.run(tmp_path, 1, process)
        finally:
            other.kill()
    assert len(resumable_run.run(tmp_path, 1, process)) >= 1


def test_so_does_a_folder_of_logs(process, tmp_path):
    def start_another(_):
        run(None, 1, process, log_dir=tmp_path)

    with pytest.raises(CheckpointError, match="in use by another run"):
        run(tmp_path, 1, process, log_dir=tmp_path, callbacks=[start_another])
    assert len(run(tmp_path, 2, process, log_dir=tmp_path)) == 2


def test_a_failed_write_names_its_file(process, folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*round-000003.ckpt") as caught:
        run(folder, 3, process)
    assert caught.value.errno == errno.ENOSPC
