"""Each algorithm against a short NumPy version of its paper, over five rounds."""

import keras
import numpy as np
import pytest
from learning_support import (
    BIAS,
    KERNEL,
    SPEC,
    assert_close,
    assert_identical,
    examples,
    federation,
    gradient,
    local_sgd,
    run,
    size_of,
    traced_linear_model,
    weighted_mean,
)

import fedcontract as fc
from fedcontract.learning import ClientStates, ClientWeighting, algorithms
from fedcontract.learning.optimizers import build_sgdm

DATA = federation()
SIZES = [size_of(batches) for batches in DATA.values()]
COHORTS = [["client0", "client1"], ["client2"], ["client2", "client0"], list(DATA), ["client1"]]


def trained_weights(process):
    return process.get_model_weights(run(process, DATA, 5)[0]).trainable


def run_with_states(process):
    state, states = process.initialize(), ClientStates(process)
    for cohort in COHORTS:
        output = process.next(state, {client: DATA[client] for client in cohort}, states.of(cohort))
        state = output.state
        states.update(output.client_states)
    return state, states


def test_uniform_weighting_with_several_epochs():
    weights = [KERNEL, BIAS]
    for _ in range(5):
        weights = weighted_mean([local_sgd(weights, 3 * list(x), 0.1) for x in DATA.values()], None)
    unweighted = algorithms.build_unweighted_fed_avg(
        traced_linear_model(), build_sgdm(0.1), client_epochs=3
    )
    assert_close(trained_weights(unweighted), weights)


def test_fed_prox_pulls_clients_towards_the_server():
    weights = [KERNEL, BIAS]
    for _ in range(5):

        def pull(local, start=weights):
            return [2.0 * (w - w0) for w, w0 in zip(local, start, strict=True)]

        weights = weighted_mean([local_sgd(weights, x, 0.1, pull) for x in DATA.values()], SIZES)
    process = algorithms.build_weighted_fed_prox(traced_linear_model(), 2.0, build_sgdm(0.1))
    assert_close(trained_weights(process), weights)


def test_fed_sgd_is_gradient_descent_on_the_pooled_data():
    parts = [examples(size, seed) for seed, size in enumerate(SIZES)]
    pooled = {key: np.concatenate([part[key] for part in parts]) for key in "xy"}
    weights = local_sgd([KERNEL, BIAS], [pooled] * 5, 0.3)
    assert_close(
        trained_weights(algorithms.build_fed_sgd(traced_linear_model(), build_sgdm(0.3))), weights
    )


def test_scaffold_keeps_a_control_variate_for_each_client_across_cohorts(executor):
    def flat(weights):
        return np.concatenate([weight.ravel() for weight in weights])

    x, c, own = flat([KERNEL, BIAS]), np.zeros(4), dict.fromkeys(DATA, np.zeros(4))
    for cohort in COHORTS:
        moves, changes = [], []
        for client in cohort:
            y = x
            for batch in DATA[client]:
                y = y - 0.1 * (flat(gradient([y[:3, None], y[3:]], batch)) - own[client] + c)
            renewed = own[client] - c + (x - y) / (len(DATA[client]) * 0.1)
            moves.append(y - x)
            changes.append(renewed - own[client])
            own[client] = renewed
        x, c = x + np.mean(moves, 0), c + len(cohort) / 3 * np.mean(changes, 0)

    process = algorithms.build_scaffold(traced_linear_model(), build_sgdm(0.1), num_clients=3)
    state, states = run_with_states(process)
    assert_close(flat(process.get_model_weights(state).trainable), x)
    assert_close([flat(states[client]) for client in DATA], list(own.values()))


def test_scaffold_refuses_momentum_and_leaves_an_empty_client_alone():
    with pytest.raises(TypeError, match="plain SGD"):
        algorithms.build_scaffold(traced_linear_model(), build_sgdm(0.1, 0.9), num_clients=3)
    process = algorithms.build_scaffold(traced_linear_model(), build_sgdm(0.1), num_clients=3)
    state, states = run_with_states(process)
    data = federation((4, 0))
    output = process.next(state, data, states.of(data))
    assert_identical(output.client_states["client1"], states["client1"])
    assert output.metrics["client_work"]["non_finite_clients"].size == 0


def two_layer_model():
    layers = [
        keras.layers.Dense(2, use_bias=False, name="body"),
        keras.layers.Dense(1, use_bias=False, name="head"),
    ]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.set_weights([np.linspace(-1, 1, 6).reshape(3, 2), np.array([[0.5], [-0.25]])])
    return fc.learning.from_keras_model(model, "mse", SPEC)


def test_local_layers_persist_by_client_and_are_never_uploaded():
    body, first_head = two_layer_model().keras_model.get_weights()
    heads = dict.fromkeys(DATA, first_head)
    for cohort in COHORTS:
        bodies = []
        for client in cohort:
            a, b = body, heads[client]
            for batch in DATA[client]:
                error = 2 * (batch["x"] @ a @ b - batch["y"]) / len(batch["y"])
                a, b = a - 0.1 * batch["x"].T @ error @ b.T, b - 0.1 * (batch["x"] @ a).T @ error
            bodies.append([a])
            heads[client] = b
        (body,) = weighted_mean(bodies, [size_of(DATA[client]) for client in cohort])

    process = algorithms.build_personalized_fed_avg(
        two_layer_model, build_sgdm(0.1), local_layers="head"
    )
    state, states = run_with_states(process)
    assert_close(process.get_model_weights(state).trainable, [body, first_head])
    assert_close([states[client].trainable for client in DATA], list(heads.values()))
    (stage,) = fc.framework.compile(process.next).plan.stages
    assert {total.type.shape for total in stage.totals} == {(), (3, 2)}

    evaluation = algorithms.build_fed_eval(
        two_layer_model, local_layers="head", report_client_metrics=True
    )
    start = evaluation.set_model_weights(evaluation.initialize(), process.get_model_weights(state))
    reports = evaluation.next(start, DATA, states.of(DATA)).client_reports
    own = examples(2, 1)
    wanted = np.mean((own["x"] @ body @ heads["client1"] - own["y"]) ** 2)
    assert_close(reports["client1"]["metrics"]["loss"], wanted)


def test_an_unknown_local_layer_is_named():
    with pytest.raises(ValueError, match=r"called \['tail'\](.|\n)*'body', 'head'"):
        algorithms.build_personalized_fed_avg(
            two_layer_model, build_sgdm(0.1), local_layers=["tail"]
        )


def test_k_means_moves_each_centroid_to_the_running_mean_of_its_points(executor):
    points = [
        np.random.default_rng(n).normal(n % 3, 1, (n, 2)).astype(np.float32) for n in (9, 0, 7, 5)
    ]
    process = algorithms.build_fed_kmeans(3, (2,), random_seed=(1, 2))
    centroids, seen = process.get_model_weights(process.initialize()), np.ones((3, 1))
    pooled = np.concatenate(points)
    for _ in range(5):
        nearest = np.eye(3)[np.linalg.norm(pooled[:, None] - centroids, axis=2).argmin(1)]
        counts = nearest.sum(0)[:, None]
        centroids, seen = (seen * centroids + nearest.T @ pooled) / (seen + counts), seen + counts
    state, history = run(process, points, 5)
    assert_close(process.get_model_weights(state), centroids)
    assert history[0]["client_work"]["num_examples"] == 21


def test_an_unweighted_aggregator_is_refused_where_clients_are_weighted():
    options = {"model_aggregator": fc.aggregators.UnweightedMeanFactory()}
    with pytest.raises(TypeError, match=r"ClientWeighting\.UNIFORM"):
        algorithms.build_weighted_fed_avg(traced_linear_model(), build_sgdm(0.1), **options)
    uniform = algorithms.build_weighted_fed_avg(
        traced_linear_model(), build_sgdm(0.1), client_weighting=ClientWeighting.UNIFORM, **options
    )
    assert_close(
        trained_weights(uniform),
        trained_weights(
            algorithms.build_unweighted_fed_avg(traced_linear_model(), build_sgdm(0.1))
        ),
    )
