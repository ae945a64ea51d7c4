"""What every round does: empty and broken clients, reports, other state, and swapped parts."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from learning_support import (
    BATCH,
    SPEC,
    assert_close,
    assert_identical,
    examples,
    federation,
    linear_keras_model,
    linear_model,
    run,
    traced_linear_model,
    weighted_mean,
)

import fedcontract as fc
from fedcontract import aggregators, learning
from fedcontract.learning import algorithms, optimizers, templates

SGD = optimizers.build_sgdm(0.1)


def private(noise=1.0):
    return aggregators.DifferentiallyPrivateFactory.gaussian_fixed(noise, 3.0, 1.0)


@functools.cache
def with_momentum(build):
    return build(traced_linear_model(), SGD, optimizers.build_sgdm(1.0, 0.9))


@pytest.fixture
def process():
    return with_momentum(algorithms.build_weighted_fed_avg)


def test_an_empty_client_changes_nothing(process, executor):
    data = federation()
    assert_close(run(process, data | {"idle": []}, 2)[0], run(process, data, 2)[0], 1e-7)


@pytest.mark.parametrize(
    "build", [algorithms.build_weighted_fed_avg, algorithms.build_unweighted_fed_avg]
)
@pytest.mark.parametrize("sizes", [(), (0, 0)])
def test_a_round_without_examples_leaves_the_state_and_says_why(build, sizes, executor):
    process = with_momentum(build)
    before, (usual,) = run(process, federation(), 1)
    after, metrics = process.next(before, federation(sizes))
    assert_identical(after, before)
    assert b"no client had an example" in metrics["client_work"]["skipped"]
    assert usual["client_work"]["skipped"] == b""
    assert metrics["client_work"]["train"]["loss"] == 0


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
def test_a_non_finite_update_is_excluded_and_attributed(process, poison, executor):
    broken = examples(6, 9)
    broken["x"][0, 0] = poison
    data = federation()
    state, (metrics,) = run(process, {"broken": fc.simulation.batches(broken, BATCH)} | data, 1)
    wanted, (healthy,) = run(process, data, 1)
    assert_close(state, wanted, 1e-7)
    assert_close(metrics["client_work"]["train"], healthy["client_work"]["train"], 1e-7)
    assert metrics["client_work"]["non_finite_clients"].tolist() == [b"broken"]


def test_a_non_finite_server_step_is_not_taken():
    process = algorithms.build_weighted_fed_avg(
        traced_linear_model(), optimizers.build_sgdm(10.0), optimizers.build_sgdm(3e38, 0.9)
    )
    before = process.initialize()
    after, metrics = process.next(before, federation())
    assert metrics["finalizer"]["update_non_finite"] == 1
    assert_identical(after.global_model_weights, before.global_model_weights)
    assert_identical(after.finalizer["optimizer"], before.finalizer["optimizer"])


def test_clients_metrics_and_updates_add_up_to_the_rounds(executor):
    process = algorithms.build_weighted_fed_avg(
        traced_linear_model(), SGD, report_client_metrics=True, report_client_updates=True
    )
    before = process.initialize()
    output = process.next(before, federation())
    assert list(output.client_reports) == ["client0", "client1", "client2"]
    reports = output.client_reports.values()
    weights = [report["update_weight"] for report in reports]
    assert weights == [report["metrics"]["num_examples"] for report in reports] == [7, 2, 5]
    losses = [[report["metrics"]["loss"]] for report in reports]
    assert_close(weighted_mean(losses, weights), output.metrics["client_work"]["train"]["loss"])
    moved = fc.structure.map_structure(np.subtract, before[0].trainable, output.state[0].trainable)
    assert_close(weighted_mean([report["update"] for report in reports], weights), moved)


class Counting(keras.layers.Layer):
    def build(self, shape):
        self.seen = self.add_weight(shape=(), initializer="zeros", dtype="int64", trainable=False)

    def call(self, x, training=False):
        if training:
            self.seen.assign_add(1)
        return x


@functools.cache
def stateful_model():
    def model_fn():
        layers = [keras.layers.BatchNormalization(momentum=0.5), Counting(), linear_keras_model()]
        return learning.from_keras_model(
            keras.Sequential([keras.Input((3,)), *layers]), "mse", SPEC
        )

    return learning.blocks.local_model(model_fn)


@pytest.mark.parametrize(
    "factory",
    [
        aggregators.MeanFactory,
        learning.robust_aggregator,
        learning.compression_aggregator,
        learning.secure_aggregator,
    ],
)
def test_integer_state_keeps_its_dtype_with_any_aggregator(factory):
    process = algorithms.build_weighted_fed_avg(stateful_model(), SGD, model_aggregator=factory())
    before, _ = run(process, federation(), 1)
    # The clients have 3, 1 and 2 batches and the weights 7, 2 and 5: a mean of 2.36.
    assert_identical(process.get_model_weights(before).non_trainable[-1], np.int64(2))
    assert_identical(process.next(before, federation((0,))).state, before)


def test_batch_statistics_are_averaged_whatever_the_server_optimizer_or_stay_local():
    def statistics(process, data):
        return process.get_model_weights(run(process, data, 1)[0]).non_trainable[:2]

    data = federation()
    process = algorithms.build_weighted_fed_avg(stateful_model(), SGD, optimizers.build_adam(0.1))
    alone = [statistics(process, [batches]) for batches in data.values()]
    assert_close(statistics(process, data), weighted_mean(alone, [7, 2, 5]))

    local = algorithms.build_personalized_fed_avg(
        stateful_model(), SGD, local_layers="BatchNormalization"
    )
    output = local.next(local.initialize(), data, learning.ClientStates(local).of(data))
    assert_close([own.non_trainable for own in output.client_states.values()], alone)
    assert_close(local.get_model_weights(output.state).non_trainable[:2], [np.zeros(3), np.ones(3)])


class Wrapper(aggregators.UnweightedAggregationFactory):
    def create(self, value_type):
        return private().create(value_type)


@pytest.mark.parametrize("factory", [private, Wrapper])
def test_under_privacy_only_the_updates_leave_the_clients(factory):
    process = algorithms.build_unweighted_fed_avg(stateful_model(), SGD, model_aggregator=factory())
    plan = fc.framework.compile(process.next).plan
    before = process.initialize()
    trainable = process.get_model_weights(before).trainable
    shapes = [total.type.shape for total in plan.stages[0].totals]
    # After the weights come BatchNorm's two statistics, their size and their reference.
    assert shapes == [*(x.shape for x in trainable), (3,), (3,), (), (64,)]
    assert len(plan.stages) == 1 and not plan.stages[0].outputs
    state, metrics = process.next(before, federation())
    assert fc.structure.flatten(metrics["client_work"]) == []
    assert_identical(state[0].non_trainable[2:], before[0].non_trainable[2:])
    after_nobody = process.next(before, []).state
    assert (after_nobody[0].trainable[-1] != trainable[-1]).all()


def test_statistics_are_released_on_request_or_when_no_privacy_is_claimed():
    for options in (
        {"model_aggregator": private(), "release_statistics": True},
        {"model_aggregator": private(0.0)},
    ):
        process = algorithms.build_unweighted_fed_avg(traced_linear_model(), SGD, **options)
        assert run(process, federation(), 1)[1][0]["client_work"]["train"]["num_examples"] == 14
        assert (process.privacy is None) == ("release_statistics" not in options)
        before = process.initialize()
        after = process.next(before, []).state
        is_moved = (after[0].trainable[-1] != before[0].trainable[-1]).all()
        assert is_moved == (process.privacy is not None)
    with pytest.raises(ValueError, match="the noise does not cover"):
        algorithms.build_scaffold(
            traced_linear_model(), SGD, num_clients=3, model_aggregator=private()
        )


def test_each_part_of_a_round_can_be_swapped(executor):
    vector = fc.TensorType(np.float32, [2])
    at_server = fc.FederatedType(vector, fc.SERVER)
    counter = fc.federated_computation(lambda: fc.federated_value(0, fc.SERVER))
    state_type, output = counter.type_signature.result, fc.templates.MeasuredProcessOutput

    @fc.federated_computation(state_type, at_server)
    def send_rounded(state, weights):
        return output(state, fc.federated_broadcast(fc.federated_map(tf.floor, weights)), state)

    @fc.federated_computation(
        state_type,
        fc.FederatedType(vector, fc.CLIENTS),
        fc.FederatedType(fc.SequenceType(vector), fc.CLIENTS),
    )
    def offsets(state, weights, data):
        def work(start, points):
            count = fc.sequence_length(points) * 1.0
            return templates.ClientResult(
                fc.sequence_sum(points) / fc.arrays.maximum(count, 1) - start, count
            )

        return output(
            fc.federated_map(lambda n: n + 1, state), fc.federated_map(work, (weights, data)), state
        )

    @fc.federated_computation(state_type, at_server, at_server)
    def halfway(state, weights, update):
        return output(state, fc.federated_map(lambda w, u: w + u / 2, (weights, update)), state)

    parts = [
        templates.DistributionProcess(counter, send_rounded),
        templates.ClientWorkProcess(counter, offsets),
        aggregators.MeanFactory().create(vector, fc.TensorType(np.float32)),
        templates.FinalizerProcess(counter, halfway),
    ]
    start = fc.tf_computation(lambda: tf.constant([0.5, 1.5]))
    process = templates.compose_learning_process(start, *parts)
    state, _ = run(process, [[[2, 2], [4, 4]], [[6, 0]]], 1)
    assert_close(process.get_model_weights(state), np.array([2.5, 2.0]))
    assert state.client_work == 1
    assert_identical(process.next(state, [[]]).state, state)
    with pytest.raises(TypeError, match="Expected a DistributionProcess but got FinalizerProcess"):
        templates.compose_learning_process(start, *parts[::-1])
    with pytest.raises(TypeError, match="Expected type"):
        templates.ClientWorkProcess(counter, halfway)


def test_the_older_builders_train_and_evaluate_the_same_model():
    older = learning.build_federated_averaging_process(
        linear_model,
        lambda: keras.optimizers.SGD(0.1),
        lambda: keras.optimizers.SGD(1.0),
        client_epochs_per_round=2,
    )
    assert isinstance(older, fc.templates.IterativeProcess)
    state, history = run(older, list(federation().values()), 3)
    newer = algorithms.build_weighted_fed_avg(traced_linear_model(), SGD, client_epochs=2)
    assert_close(state.model, run(newer, federation(), 3)[0].global_model_weights)
    assert history[-1]["loss"] == history[-1]["train"]["loss"] < history[0]["loss"]

    metrics = learning.build_federated_evaluation(linear_model)(state.model, federation((5,)))
    kernel, bias = state.model.trainable
    own = examples(5, 0)
    assert_close(
        [metrics["loss"], metrics["eval"]["loss"]],
        [np.mean((own["x"] @ kernel + bias - own["y"]) ** 2)] * 2,
    )
