"""A broken client spoils neither an evaluation nor what a robust aggregator is meant to protect."""

import functools

import keras
import numpy as np
import pytest
from learning_support import (
    BATCH,
    assert_close,
    examples,
    federation,
    linear_model,
    traced_linear_model,
)

import fedcontract as fc
from fedcontract import aggregators, learning
from fedcontract.learning import algorithms, optimizers, templates

SGD = optimizers.build_sgdm(0.1)


def spoilt(factor):
    rows = examples(6, 9)
    return fc.simulation.batches(rows | {"x": rows["x"] * np.float32(factor)}, BATCH)


def evaluated(process, data):
    return process.next(process.initialize(), data).metrics["client_work"]


@pytest.fixture(scope="module")
def evaluation():
    return algorithms.build_fed_eval(traced_linear_model())


@pytest.mark.parametrize("factor", [np.nan, np.inf, 1e30])
def test_an_evaluation_leaves_out_and_names_a_client_that_is_not_finite(
    evaluation, factor, executor
):
    clean = evaluated(evaluation, federation())
    got = evaluated(evaluation, federation() | {"broken": spoilt(factor)})
    assert got["non_finite_clients"].tolist() == [b"broken"]
    for name in ("current_round_metrics", "total_rounds_metrics"):
        assert_close(got["eval"][name], clean["eval"][name])


def test_a_secure_evaluation_counts_it(evaluation):
    secure = algorithms.build_fed_eval(
        traced_linear_model(), metrics_aggregator=learning.metrics.secure_sum_then_finalize
    )
    got = evaluated(secure, federation() | {"broken": spoilt(np.nan)})
    assert got["non_finite_count"] == 1 and "non_finite_clients" not in got
    clean = evaluated(evaluation, federation())
    assert_close(*(x["eval"]["current_round_metrics"] for x in (got, clean)))


def test_with_every_client_left_out_the_loss_is_not_zero(evaluation):
    data = {"a": spoilt(np.nan), "b": spoilt(np.inf)}
    process = algorithms.build_weighted_fed_avg(traced_linear_model(), SGD)
    history = fc.simulation.train(process, data, rounds=1, evaluation=evaluation, progress=False)
    metrics = history[0].metrics
    assert np.isnan(metrics["train/loss"]) and np.isnan(metrics["eval/loss"])
    assert metrics["non_finite_clients"] == metrics["eval/non_finite_clients"] == ["a", "b"]


@functools.cache
def normalized_model():
    def model_fn():
        layers = [keras.layers.BatchNormalization(momentum=0.5), linear_model().keras_model]
        return learning.from_keras_model(keras.Sequential([keras.Input((3,)), *layers]), "mse")

    return learning.blocks.local_model(model_fn)


def statistics_after(process, data, rounds=2):
    history = fc.simulation.train(process, data, rounds=rounds, progress=False)
    return history.weights.non_trainable, history[-1].metrics


def pairs(scale=1.0, bad=None):
    """Five clients, whose features have any scale. One may have a million times that."""
    rows = {str(at): examples(6, at) for at in range(5)}
    factors = {client: np.float32(scale * (1e6 if client == bad else 1)) for client in rows}
    return {
        client: fc.simulation.batches((own["x"] * factors[client], own["y"]), BATCH)
        for client, own in rows.items()
    }


def own_statistics(batches):
    mean, variance = np.zeros(3), np.ones(3)
    for x, _ in batches:
        mean, variance = (mean + x.mean(0)) / 2, (variance + x.var(0)) / 2
    return [mean, variance]


def plain_uploads(process):
    return sorted(x.type for x in fc.audit.report(process.next).uploads if x.how != "secure_sum")


@pytest.mark.parametrize(
    "factory", [aggregators.MedianFactory(), aggregators.KrumFactory(1)], ids=["median", "krum"]
)
def test_under_a_median_statistics_are_the_clients_median(factory):
    process = algorithms.build_weighted_fed_avg(normalized_model(), SGD, model_aggregator=factory)
    data = pairs(bad="2")
    own = list(map(own_statistics, data.values()))
    assert_close(statistics_after(process, data, 1)[0], list(np.median(own, 0)))


def test_under_zeroing_and_clipping_statistics_are_the_mean_without_outliers():
    plain = algorithms.build_weighted_fed_avg(normalized_model(), SGD)
    robust = algorithms.build_weighted_fed_avg(
        normalized_model(), SGD, model_aggregator=learning.robust_aggregator()
    )
    for scale in (1.0, 1000.0):  # Honest statistics may be far above the bounds of the updates.
        honest = {client: own for client, own in pairs(scale).items() if client != "2"}
        wanted, _ = statistics_after(plain, honest)
        for data, outliers in ((honest, []), (pairs(scale, bad="2"), ["2"])):
            got, metrics = statistics_after(robust, data)
            assert_close(got, wanted, 1e-4)
            assert metrics["outlier_clients"] == outliers
    assert {upload.how for upload in fc.audit.report(robust.next).uploads} == {"sum", "flag"}


def test_beside_secure_metrics_outliers_are_left_out_by_secure_sums(caplog):
    factory, secure = learning.robust_aggregator(), learning.metrics.secure_sum_then_finalize
    robust = algorithms.build_weighted_fed_avg(
        normalized_model(), SGD, model_aggregator=factory, metrics_aggregator=secure
    )
    got, metrics = statistics_after(robust, pairs(bad="2"), 1)
    honest = [own_statistics(own) for client, own in pairs().items() if client != "2"]
    assert_close(got, list(np.mean(honest, 0)))
    assert metrics["outlier_count"] == 1 and "outlier_clients" not in metrics
    assert "statistics of 1 outlying client" in caplog.text
    # Nothing leaves in the clear but what the aggregator itself sends.
    alone = factory.create(normalized_model().weights_type[0], np.float32)
    assert plain_uploads(robust) == plain_uploads(alone)


def test_a_client_with_many_more_batches_is_no_outlier():
    def model_fn():
        layers = [keras.Input((3,)), keras.layers.BatchNormalization(momentum=0.999)]
        return learning.from_keras_model(keras.Sequential([*layers, keras.layers.Dense(1)]), "mse")

    rows = {"large": examples(3000, 0)} | {str(at): examples(3, at) for at in range(5)}
    data = {name: fc.simulation.batches((x["x"] + 3, x["y"]), BATCH) for name, x in rows.items()}
    process = algorithms.build_weighted_fed_avg(
        model_fn, optimizers.build_sgdm(0.0), model_aggregator=learning.robust_aggregator()
    )
    (mean, _), metrics = statistics_after(process, data, 1)
    assert metrics["outlier_clients"] == []
    np.testing.assert_allclose(mean, 3 * (1 - 0.999**1000), rtol=0.05)


def test_a_median_of_statistics_is_refused_beside_secure_sums():
    with pytest.raises(ValueError, match="non-trainable weights need a median"):
        algorithms.build_weighted_fed_avg(
            normalized_model(),
            SGD,
            model_aggregator=aggregators.MedianFactory(),
            metrics_aggregator=learning.metrics.secure_sum_then_finalize,
        )


def test_control_variates_do_not_get_round_the_aggregator():
    with pytest.raises(ValueError, match="control variates"):
        algorithms.build_scaffold(
            traced_linear_model(), SGD, num_clients=4, model_aggregator=aggregators.MedianFactory()
        )
    process = algorithms.build_scaffold(
        traced_linear_model(), SGD, num_clients=4, model_aggregator=learning.robust_aggregator()
    )
    data = federation() | {"bad": spoilt(1e3)}
    history = fc.simulation.train(process, data, rounds=2, progress=False)
    control, states = history.state.client_work["shared"], history.client_states
    assert not np.any(states["bad"][0]) and np.abs(control[0]).max() < 10
    assert_close(control, [sum(parts) / 4 for parts in zip(*states.values(), strict=True)])


def composed(aggregator, combine):
    """A round whose own client work moves one non-trainable weight by its clients' numbers."""
    initial = fc.federated_computation(lambda: learning.ModelWeights([0.0], [0.0]))
    weights_type = initial.type_signature.result
    no_state = fc.federated_computation(lambda: fc.federated_value((), fc.SERVER))

    @fc.federated_computation(
        no_state.type_signature.result,
        *(fc.FederatedType(member, fc.CLIENTS) for member in (weights_type, np.float32)),
    )
    def work(state, weights, number):
        result = fc.federated_map(lambda x: templates.ClientResult([x], 1.0), number)
        changes = combine(result.update, result.update_weight)
        return templates.ClientWorkOutput(state, result, state, non_trainable=changes)

    return templates.compose_learning_process(
        initial,
        templates.build_broadcast_process(weights_type),
        templates.ClientWorkProcess(no_state, work),
        aggregator.create(weights_type.trainable, fc.TensorType(np.float32)),
        templates.build_apply_optimizer_finalizer(SGD, weights_type),
    )


def test_a_client_work_of_ones_own_must_defend_its_non_trainable_weights():
    def median(values, weights):
        types = (x.type_signature.member for x in (values, weights))
        process = aggregators.MedianFactory().create(*types)
        return process.next(process.initialize(), values, weights).result

    def moved(process, numbers):
        state = process.next(process.initialize(), numbers).state
        return process.get_model_weights(state).non_trainable

    for robust in (aggregators.MedianFactory(), learning.robust_aggregator()):
        with pytest.raises(ValueError, match="non-trainable weights"):
            composed(robust, fc.federated_mean)
    assert moved(composed(aggregators.MedianFactory(), median), [1.0, 2.0, 1e9]) == [2.0]
    assert moved(composed(aggregators.MeanFactory(), fc.federated_mean), [1.0, np.nan]) == [0.0]
