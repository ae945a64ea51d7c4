"""The pieces from which users put together algorithms of their own."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from learning_support import (
    BIAS,
    KERNEL,
    SPEC,
    assert_close,
    assert_identical,
    examples,
    federation,
    linear_keras_model,
    linear_model,
    local_sgd,
    run,
)

import fedcontract as fc
from fedcontract.learning import algorithms, models, templates
from fedcontract.learning.optimizers import build_sgdm

SGD = build_sgdm(0.1)


def functional(model=linear_keras_model):
    metrics = collections.OrderedDict(mae=keras.metrics.MeanAbsoluteError)
    return models.functional_model_from_keras(model, keras.losses.MeanSquaredError(), SPEC, metrics)


def with_layer(layer):
    return keras.Sequential([keras.Input((3,)), layer, keras.layers.Dense(1)])


def composed(factory):
    initial = fc.federated_computation(lambda: models.ModelWeights([KERNEL, BIAS], []))
    weights = initial.type_signature.result
    return templates.compose_learning_process(
        initial,
        templates.build_broadcast_process(weights),
        templates.build_model_delta_client_work(linear_model, SGD),
        factory.create(weights.trainable, fc.TensorType(np.float32)),
        templates.build_apply_optimizer_finalizer(build_sgdm(1.0), weights),
    )


def test_a_functional_model_from_keras_trains_and_measures_as_the_keras_model_does():
    def wrapped():
        metric = keras.metrics.MeanAbsoluteError("mae")
        return models.from_keras_model(linear_keras_model(), "mse", SPEC, metrics=[metric])

    got, wanted = (
        algorithms.build_weighted_fed_avg(model, SGD) for model in (functional(), wrapped)
    )
    got, wanted = (x.next(x.initialize(), federation()) for x in (got, wanted))
    assert_close(got.state, wanted.state)
    assert list(got.metrics["client_work"]["train"]) == list(wanted.metrics["client_work"]["train"])
    assert_close(got.metrics["client_work"]["train"], wanted.metrics["client_work"]["train"])


def test_a_functional_model_from_keras_trains_in_a_loop_written_by_hand():
    model, batches = functional(), federation()["client0"]
    start, _ = model.initial_weights

    @tf.function
    def train(model, dataset, optimizer):
        weights = tf.nest.map_structure(tf.constant, start)
        state = optimizer.initialize(tf.nest.map_structure(tf.TensorSpec.from_tensor, weights))
        totals = model.initialize_metrics_state()
        for batch in dataset:
            with tf.GradientTape() as tape:
                tape.watch(weights)
                output = model.predict_on_batch(model_weights=(weights, ()), x=batch["x"])
                loss = model.loss(output=output, label=batch["y"])
            state, weights = optimizer.next(state, weights, tape.gradient(loss, weights))
            totals = model.update_metrics_state(
                totals, batch["y"], models.BatchOutput(loss, output)
            )
        return weights, totals

    data_type = fc.SequenceType(fc.tensorflow.to_type(model.input_spec))
    on_client = fc.tf_computation(lambda dataset: train(model, dataset, SGD), data_type)
    weights, totals = on_client(batches)
    assert_close(weights, local_sgd([KERNEL, BIAS], batches, 0.1))
    assert totals["mae"][1] == 7


def test_a_functional_model_draws_new_dropout_masks_for_each_client():
    model = functional(with_layer(keras.layers.Dropout(0.5)))
    x = examples(50, 0)["x"]
    predict = fc.tf_computation(lambda: model.predict_on_batch(model.initial_weights, x))
    on_clients = fc.federated_computation(
        lambda _: fc.federated_eval(predict, fc.CLIENTS), fc.FederatedType(np.int32, fc.CLIENTS)
    )
    assert not np.array_equal(*on_clients([0, 0]))
    assert_identical(
        *(model.predict_on_batch(model.initial_weights, x, False).numpy() for _ in "ab")
    )


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (keras.layers.BatchNormalization, "moving_mean"),
        (lambda: keras.layers.Dense(2, kernel_regularizer="l2"), "regulariser"),
        (lambda: keras.layers.Dense(2, activity_regularizer="l2"), "regulariser"),
        (lambda: keras.layers.Dense(2, kernel_constraint="non_neg"), "constraint"),
    ],
)
def test_what_a_functional_model_would_drop_is_refused(layer, reason):
    with pytest.raises(TypeError, match=f"(?s){reason}.*from_keras_model"):
        functional(with_layer(layer()))


def test_a_keras_models_totals_are_summed_and_then_finalized():
    model = linear_model()

    @fc.tf_computation(SPEC)
    def report(batch):
        local = linear_model()
        local.forward_pass(batch)
        return local.report_local_unfinalized_metrics()

    aggregate = fc.learning.metrics.sum_then_finalize(
        model.metric_finalizers(), report.type_signature.result
    )
    metrics = aggregate([report(examples(size, 0)) for size in (2, 5)])
    x, y = (np.concatenate([examples(size, 0)[key] for size in (2, 5)]) for key in "xy")
    assert metrics["num_examples"] == 7
    assert_close(metrics["loss"], np.mean((x @ KERNEL + BIAS - y) ** 2))


def test_model_delta_client_work_composes_into_fed_avg():
    ready_made = algorithms.build_weighted_fed_avg(
        linear_model, SGD, metrics_aggregator=fc.learning.metrics.sum_then_finalize
    )
    by_parts = composed(fc.aggregators.MeanFactory())
    assert_identical(run(by_parts, federation(), 2), run(ready_made, federation(), 2))


def test_model_delta_client_work_releases_no_metrics_beside_a_private_aggregator():
    private = fc.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 3, 1.0)
    process = composed(fc.aggregators.as_weighted_aggregator(private))
    assert process.next(process.initialize(), federation()).metrics["client_work"] == {"train": {}}


def test_a_factory_that_claims_privacy_with_noise_of_its_own_gets_the_rules_of_privacy():
    class OwnNoise(fc.aggregators.UnweightedAggregationFactory):
        privacy = fc.aggregators.GaussianMechanism(1.0, 3)

        def create(self, value_type):
            inner = fc.aggregators.SumFactory().create(value_type)
            noised = fc.tf_computation(lambda xs: [x + tf.random.normal(x.shape) for x in xs])

            @fc.federated_computation(*inner.next.type_signature.parameter)
            def aggregate(state, value):
                state, total, measurements = inner.next(state, value)
                total = fc.federated_map(noised, total)
                return fc.templates.MeasuredProcessOutput(state, total, measurements)

            return fc.templates.AggregationProcess(inner.initialize, aggregate)

    process = algorithms.build_unweighted_fed_avg(linear_model, SGD, model_aggregator=OwnNoise())
    state, metrics = process.next(process.initialize(), [])
    assert metrics["client_work"] == {"train": {}}
    assert not np.array_equal(process.get_model_weights(state).trainable[0], KERNEL)
    # That noise follows the run's seed, so it earns no epsilon.
    assert process.privacy is None and "no federated_noise" in process.why_not_private


def test_k_means_leaves_out_and_names_a_client_whose_points_are_not_finite():
    process = algorithms.build_fed_kmeans(2, (2,), random_seed=0)
    good = {"good": [[1.0, 1.0], [-2.0, 0.0]]}
    state, metrics = process.next(process.initialize(), good | {"bad": [[np.nan, 1.0]]})
    assert_identical(state, process.next(process.initialize(), good).state)
    assert metrics["client_work"]["num_examples"] == 2
    assert list(metrics["client_work"]["non_finite_clients"]) == [b"bad"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"loop_implementation": 1}, "takes no keyword 'loop_implementation'"),
        ({"metrics_aggregator": print}, "can only be learning.metrics.sum_then_finalize"),
        ({"client_weighting": "uniform"}, "Expected a ClientWeighting as client_weighting"),
    ],
)
def test_a_keyword_that_an_algorithm_cannot_honour_is_named(keywords, message):
    with pytest.raises(TypeError, match=message):
        algorithms.build_weighted_fed_avg(linear_model, SGD, **keywords)
