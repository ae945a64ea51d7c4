"""Learning in which nothing leaves a client but through secure sums."""

import collections
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from deploy.support import Federation
from engine.helpers import saved
from learning_support import (
    SPEC,
    assert_close,
    assert_identical,
    examples,
    federation,
    linear_keras_model,
    run,
    traced_linear_model,
)

import fedcontract as fc
from fedcontract import aggregators, learning
from fedcontract.audit import Policy, PolicyError, admit
from fedcontract.learning import algorithms, metrics, templates

SGD = learning.optimizers.build_sgdm(0.1)
SECURE_ONLY = Policy(require_secure_aggregation=True)


def normalised_model():
    layers = [
        keras.Input((3,)),
        keras.layers.BatchNormalization(momentum=0.5),
        linear_keras_model(),
    ]
    return learning.from_keras_model(keras.Sequential(layers), "mse", SPEC, metrics=["mae"])


@functools.cache
def fed_avg(*, secure):
    aggregator = learning.secure_aggregator() if secure else None
    return algorithms.build_weighted_fed_avg(normalised_model, SGD, model_aggregator=aggregator)


def assert_only_secure_sums_leave(process):
    assert {upload.how for upload in fc.audit.report(process.next).uploads} == {"secure_sum"}


def assert_same_as_plain(state, history, data):
    wanted_state, wanted = run(fed_avg(secure=False), data, len(history))
    assert_close(state.global_model_weights, wanted_state.global_model_weights)
    for got, plain in zip(history, wanted, strict=True):
        got, plain = got["client_work"]["train"], plain["client_work"]["train"]
        assert_close(got, plain)
        assert_identical(got["num_examples"], plain["num_examples"])


def masking_is_simulated(measured):
    """What the client work says, and what the aggregator says."""
    of_updates = measured["aggregator"]["zeroing"]["clipping"]["mean_value"]
    return [x["secure_masking_is_simulated"] for x in (measured["client_work"], of_updates)]


def test_a_policy_that_requires_secure_sums_admits_secure_fed_avg_alone():
    assert_only_secure_sums_leave(fed_avg(secure=True))
    assert len(fc.audit.report(fed_avg(secure=True).next).stages) == 1
    admit(SECURE_ONLY, saved(fed_avg(secure=True).next))
    with pytest.raises(PolicyError, match="require_secure_aggregation"):
        admit(SECURE_ONLY, saved(fed_avg(secure=False).next))


def test_secure_fed_avg_matches_plain_and_says_that_masking_was_simulated(executor):
    state, history = run(fed_avg(secure=True), federation(), 2)
    assert_same_as_plain(state, history, federation())
    assert history[-1]["client_work"]["secure_clipped_elements"] == 0
    assert masking_is_simulated(history[-1]) == [True, True]


def test_deployed_secure_fed_avg_matches_plain_and_says_that_masking_was_real():
    with Federation() as deployment:
        deployment.serve()
        handles = deployment.join(federation(), policy=SECURE_ONLY)
        state, history = run(fed_avg(secure=True), handles, 2)
    assert_same_as_plain(state, history, federation())
    assert masking_is_simulated(history[-1]) == [False, False]


def test_a_client_that_is_not_finite_is_counted_and_an_empty_round_is_skipped():
    process, broken = fed_avg(secure=True), examples(4, 0)
    broken["x"][0, 0] = np.nan
    broken = {"broken": fc.simulation.batches(broken, 3)}
    state, history = run(process, federation() | broken, 1)
    assert_identical(state.global_model_weights, run(process, federation(), 1)[0][0])
    assert history[0]["client_work"]["non_finite_count"] == 1
    assert "non_finite_clients" not in history[0]["client_work"]
    for nobody in (broken, []):
        after, measured = process.next(state, nobody)
        assert_identical(after, state)
        assert measured["client_work"]["skipped"]


def test_a_huge_variance_is_that_of_a_plain_round():
    huge = examples(3, 0)
    huge["x"][:, 0] *= 1e8
    got, wanted = (
        run(fed_avg(secure=secure), [fc.simulation.batches(huge, 3)], 1)[0][0].non_trainable
        for secure in (True, False)
    )
    assert wanted[1][0] > 2**43
    np.testing.assert_allclose(got, wanted, rtol=1e-5)


@pytest.mark.parametrize("release_statistics", [False, True])
def test_private_fed_avg_can_be_secure_too(release_statistics):
    process = algorithms.build_unweighted_fed_avg(
        traced_linear_model(),
        SGD,
        model_aggregator=learning.dp_aggregator(1.0, 100, secure=True),
        release_statistics=release_statistics,
    )
    assert_only_secure_sums_leave(process)
    assert process.privacy == aggregators.GaussianMechanism(1.0, 100)
    work = run(process, federation(), 1)[1][0]["client_work"]
    assert work["train"]["num_examples"] == 14 if release_statistics else work == {"train": {}}


def test_scaffold_adds_its_control_variates_by_secure_sums():
    plain, secure = (
        algorithms.build_scaffold(
            traced_linear_model(), SGD, num_clients=3, model_aggregator=aggregator
        )
        for aggregator in (None, learning.secure_aggregator(zeroing=False, clipping=False))
    )
    assert_only_secure_sums_leave(secure)
    wanted, got = (
        x.next(x.initialize(), federation(), learning.ClientStates(x).of(federation())).state
        for x in (plain, secure)
    )
    assert_close(got.client_work, wanted.client_work)


def test_k_means_counts_by_secure_sums():
    process = algorithms.build_fed_kmeans(2, (2,), 0, None, aggregators.SecureSumFactory(100.0))
    assert_only_secure_sums_leave(process)
    work = run(process, [[[1.0, 1.0], [-2.0, 0.0]], [[np.nan, 1.0]]], 1)[1][0]["client_work"]
    assert (work["num_examples"], work["non_finite_count"]) == (2, 1)


def test_a_round_of_your_own_parts_finds_by_a_secure_sum_that_it_is_empty():
    number, output = fc.TensorType(np.float32), fc.templates.MeasuredProcessOutput
    at_server, at_clients = (fc.FederatedType(number, x) for x in (fc.SERVER, fc.CLIENTS))
    start = fc.federated_computation(lambda: fc.federated_value(0.0, fc.SERVER))

    @fc.federated_computation(at_server, at_clients, at_clients)
    def work(state, weights, data):
        return output(state, fc.federated_zip(templates.ClientResult(data, data)), state)

    @fc.federated_computation(at_server, at_server, at_server)
    def count_rounds(state, weights, update):
        return output(state, fc.federated_map(lambda x: x + 1, weights), update)

    process = templates.compose_learning_process(
        fc.federated_computation(lambda: 0.0),
        templates.build_broadcast_process(number),
        templates.ClientWorkProcess(start, work),
        learning.secure_aggregator(zeroing=False, clipping=False).create(number, number),
        templates.FinalizerProcess(start, count_rounds),
    )
    assert_only_secure_sums_leave(process)
    assert [run(process, data, 1)[0][0] for data in ([0.0, 0.0], [0.0, 1e-9])] == [0, 1]


def test_evaluation_can_be_secure():
    secure = algorithms.build_fed_eval(
        traced_linear_model(), metrics_aggregator=metrics.secure_sum_then_finalize
    )
    assert_only_secure_sums_leave(secure)
    got, wanted = (
        run(process, federation(), 2)[1][-1]["client_work"]["eval"]
        for process in (secure, algorithms.build_fed_eval(traced_linear_model()))
    )
    assert (got.pop("secure_clipped_elements"), got.pop("secure_masking_is_simulated")) == (0, True)
    assert_close(got, wanted)


def test_secure_totals_keep_integers_exact_and_floats_of_any_scale(executor):
    member = collections.OrderedDict(count=np.int64, floats=(np.float64, [4]), small=np.int8)
    aggregate = metrics.secure_sum_then_finalize({}, member)
    floats = np.array([[1e-9, -3e11, 1e20, np.inf], [-0.7, 0.25, 1.0, 1.0]])
    rows = [(2**43 - 1, floats[0], -100), (2**43 - 2, floats[1], 3)]
    total = aggregate(rows)
    assert_identical([total["count"], total["small"]], [np.int64(2**44 - 3), np.int8(-97)])
    wanted = [*floats.sum(0)[:3], np.nan]
    np.testing.assert_allclose(total["floats"], wanted, rtol=0, atol=2 * 2**-41)
    assert total["secure_sum_measurements"]["secure_clipped_elements"] == 0
    with pytest.raises(fc.framework.ComputationError, match="does not fit in int8"):
        aggregate([rows[0]] * 2)


@pytest.mark.parametrize(
    ("build", "option"),
    [
        (algorithms.build_fed_sgd, "report_client_metrics"),
        (algorithms.build_fed_sgd, "report_client_updates"),
        (algorithms.build_fed_eval, "report_client_metrics"),
    ],
)
def test_reports_on_single_clients_are_refused(build, option):
    with pytest.raises(ValueError, match=f"{option} would show the server"):
        build(
            traced_linear_model(),
            metrics_aggregator=metrics.secure_sum_then_finalize,
            **{option: True},
        )


def test_a_model_that_aggregates_its_own_metrics_must_do_so_by_secure_sums():
    def build(aggregate):
        class Model(learning.models.VariableModel):
            input_spec, federated_output_computation = SPEC, aggregate({})

            def __init__(self):
                self.trainable_variables = [tf.Variable(1.0)]

            def forward_pass(self, batch, training=True):
                loss = tf.reduce_mean(batch["y"] * self.trainable_variables[0])
                return learning.BatchOutput(loss, batch["y"], tf.shape(batch["y"])[0])

            def report_local_outputs(self):
                return collections.OrderedDict(clients=tf.constant(1))

        aggregator = learning.secure_aggregator(zeroing=False, clipping=False)
        return algorithms.build_fed_sgd(Model, model_aggregator=aggregator)

    with pytest.raises(ValueError, match="federated_output_computation uses federated_sum"):
        build(metrics.sum_then_finalize)
    process = build(metrics.secure_sum_then_finalize)
    assert_only_secure_sums_leave(process)
    assert run(process, federation(), 1)[1][0]["client_work"]["train"]["clients"] == 3
