"""Under a private aggregator, statistics such as BatchNorm's learn through the one mechanism."""

import functools
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import private_batch_norm_run
import pytest
import tensorflow as tf
from jax_leaves.conftest import _compile_quickly  # noqa: F401
from learning_support import assert_identical

import fedcontract as fc
from fedcontract import aggregators
from fedcontract.learning import algorithms, optimizers, templates

SGD = optimizers.build_sgdm(0.1)
BATCH = fc.TensorType(np.float32, [None, 2])
DATA = [[np.float32([[3, -1], [5, -3]])]] * 4
FIXED = aggregators.DifferentiallyPrivateFactory.gaussian_fixed


def accuracy(history):
    model, (x, y) = private_batch_norm_run.model_fn(), private_batch_norm_run.examples(500, 1)
    history.weights.assign_weights_to(model)
    return np.mean(np.argmax(model(x), axis=1) == y)


def test_batch_norm_learns_raw_inputs_under_a_clipping_norm_far_above_the_updates():
    history = private_batch_norm_run.run(None, 20, FIXED(1.0, 40, clip=1.0))
    mean, variance = history.weights.non_trainable
    assert accuracy(history) > 0.9
    np.testing.assert_allclose(mean / [1, 100], [100, 0], atol=0.3)
    np.testing.assert_allclose(variance, [1, 100**2], rtol=0.4)


def test_a_released_checkpoint_resumes_with_its_epsilon_and_then_learns(tmp_path):
    shutil.copytree(Path(__file__).parent / "saved" / "private_batch_norm", tmp_path / "run")
    history = private_batch_norm_run.run(tmp_path / "run", 30)
    # What the release reported for the same rounds, in which the statistics never moved.
    epsilons = [history.series("epsilon")[number] for number in (2, 30)]
    assert epsilons == pytest.approx([7.077391578, 39.831754019])
    assert accuracy(history) > 0.9


def jax_model():
    def loss_fn(params, batch, state):
        renewed = state | {
            "mean": 0.5 * state["mean"] + 0.5 * batch.mean(0),
            "var": 0.5 * state["var"] + 0.5 * batch.var(0) * np.float32([1, 0]),
            "steps": state["steps"] + 1,
        }
        return jnp.mean((params["shared"] + params["own"] - batch) ** 2), {}, renewed

    zeros = np.zeros(2, np.float32)
    state = {"frozen": zeros + 7, "mean": zeros, "steps": np.int32(5), "var": zeros + 1}
    return fc.learning.models.JaxModel(loss_fn, {"shared": zeros, "own": zeros}, BATCH, state=state)


def composed(model, model_aggregator, create=lambda factory, value: factory.create(value), **rest):
    initial = fc.federated_computation(lambda: model.to_weights(model.params))
    weights_type = initial.type_signature.result
    return templates.compose_learning_process(
        initial,
        templates.build_broadcast_process(weights_type),
        templates.build_model_delta_client_work(model, SGD, fc.learning.ClientWeighting.UNIFORM),
        create(model_aggregator, weights_type.trainable),
        templates.build_apply_optimizer_finalizer(optimizers.build_adam(0.1), weights_type),
        **rest,
    )


def first_round(process):
    own = [[process.initialize_client()] * len(DATA)] if process.initialize_client else []
    return process.next(process.initialize(), DATA, *own)


@pytest.mark.parametrize(
    ("build", "factory"),
    [
        (composed, FIXED(1e-5, 4, clip=0.01)),
        (
            functools.partial(composed, release_statistics=True),
            fc.learning.dp_aggregator(1e-5, 4, secure=True),
        ),
        (
            functools.partial(algorithms.build_fed_sgd, release_statistics=True),
            aggregators.as_weighted_aggregator(FIXED(1e-5, 8, clip=1.0)),
        ),
        (
            functools.partial(
                algorithms.build_personalized_fed_avg,
                client_optimizer_fn=SGD,
                local_layers="own",
                client_weighting=fc.learning.ClientWeighting.UNIFORM,
            ),
            aggregators.zeroing_factory(2.0, FIXED(1e-7, 4, clip=100.0)),
        ),
    ],
)
def test_with_little_noise_the_statistics_are_the_clients_whatever_the_clip(build, factory):
    process = build(jax_model(), model_aggregator=factory)
    assert (process.privacy, process.withheld) == (factory.privacy, ())
    frozen, mean, steps, variance = first_round(process).state[0].non_trainable
    np.testing.assert_allclose([mean, variance], [[2, -1], [1, 0.5]], atol=0.01)
    assert_identical([frozen, steps], [np.float32([7, 7]), np.int32(5)])


def test_noise_leaves_variances_positive_and_other_state_alone():
    process = algorithms.build_unweighted_fed_avg(
        jax_model(), SGD, model_aggregator=FIXED(50.0, 4, clip=1e-3), report_client_updates=True
    )
    state = process.initialize()
    for number in range(60):
        state, _, _, reports = process.next(state, DATA[: 4 * (number % 3 > 0)])
        frozen, mean, steps, variance = state[0].non_trainable
        assert np.isfinite([mean, variance]).all() and (variance > 0).all()
    assert mean.all() and (frozen == 7).all() and steps == 5
    assert process.withheld == () and len(reports[0]["update"]) == 2


def test_statistics_take_little_of_the_clipping_norm():
    process = algorithms.build_unweighted_fed_avg(
        jax_model(), SGD, model_aggregator=FIXED(1e-6, 4, clip=0.1)
    )
    huge = [[np.float32([[1e6, -1e6], [3e6, 1e6]])]] * 4
    moved = process.next(process.initialize(), huge).state[0].trainable
    assert 0.085 < np.linalg.norm(moved) < 0.1


class ByHand(fc.learning.models.VariableModel):
    input_spec = tf.TensorSpec([None, 2])

    def __init__(self):
        self._weight = tf.Variable(tf.zeros(2))
        self._frozen, self._average = (tf.Variable(tf.zeros(2), trainable=False) for _ in range(2))

    trainable_variables = property(lambda self: [self._weight])
    non_trainable_variables = property(lambda self: [self._frozen, self._average])

    @tf.function
    def forward_pass(self, batch, training=True):
        if training:
            self._average.assign(tf.reduce_mean(batch, 0))
        loss = tf.reduce_mean((self._weight + self._frozen - batch) ** 2)
        return fc.learning.models.BatchOutput(loss, batch, tf.shape(batch)[0])


def test_only_what_a_model_by_hand_writes_to_gets_noise():
    process = algorithms.build_unweighted_fed_avg(ByHand, SGD, model_aggregator=FIXED(1e-5, 4, 1.0))
    frozen, average = first_round(process).state[0].non_trainable
    assert not frozen.any()
    np.testing.assert_allclose(average, [4, -2], atol=0.01)


def test_an_aggregator_that_cannot_be_given_room_for_statistics_is_refused():
    def rebuilt(factory, value_type):
        process = factory.create(value_type)
        return fc.templates.AggregationProcess(process.initialize, process.next)

    with pytest.raises(ValueError, match="BatchNorm"):
        composed(jax_model(), FIXED(1.0, 4, 1.0), rebuilt)


def test_scaffold_has_no_epsilon_since_its_control_variates_are_exact():
    process = algorithms.build_scaffold(
        jax_model(),
        SGD,
        num_clients=4,
        model_aggregator=FIXED(1.0, 4, 1.0),
        release_statistics=True,
    )
    assert process.privacy is None and "state/client_work/shared" in process.why_not_private
