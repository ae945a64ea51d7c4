"""JAX and Flax models in the learning algorithms."""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.helpers import saved
from jax_leaves.support import BATCH, SGD, cohort, linear_model, on, output_of, vectorized

import fedcontract as fc
from fedcontract.learning.algorithms import build_weighted_fed_avg
from fedcontract.learning.models import JaxModel
from fedcontract.testing import assert_values_close


def test_each_algorithm_and_aggregator_is_vectorized_and_needs_no_tensorflow():
    *checked, frameworks = output_of(Path(__file__).with_name("every_algorithm.py")).splitlines()
    assert set(fc.learning.algorithms.__all__) - set(checked) == {"build_fed_kmeans"}  # No model.
    assert {"secure", "private", "krum"} < set(checked)
    assert frameworks == "['jax']"


def test_a_round_is_federated_averaging_in_numpy(executor):
    model, data = linear_model(), cohort([4, 9, 0])
    start, trained, errors = np.append(model.params["body"], model.params["head"]), [], []
    for batches in data.values():
        weights = start
        for x, y in batches:
            x = np.column_stack([x, np.ones(len(x))])
            errors.extend(error := x @ weights - y)
            weights = weights - 0.1 * 2 * error @ x / len(x)
        trained.append(weights)

    process = build_weighted_fed_avg(model, SGD)
    state, metrics = process.next(process.initialize(), data)
    params = model.params_of(process.get_model_weights(state))
    expected = np.average(trained, 0, [4, 9, 0])
    assert_values_close(params, {"body": expected[:3], "head": expected[3]})
    mae, loss = np.mean(np.abs(errors)), np.mean(np.square(errors))
    expected = {"mae": mae, "loss": loss, "num_examples": 13, "num_batches": 4}
    assert_values_close(dict(metrics["client_work"]["train"]), expected)


class Network(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        x = nn.BatchNorm(use_running_average=not training, momentum=0.5)(x)
        return nn.Dense(1)(nn.Dropout(0.25, deterministic=not training)(x))[:, 0]


def flax_loss(params, batch, state, key, training):
    predictions, state = Network().apply(
        {"params": params, **state}, batch[0], training, rngs=key, mutable=["batch_stats"]
    )
    return (predictions - batch[1]) ** 2, {}, state


def test_padding_changes_neither_batch_norm_nor_dropout():
    state = Network().init(jax.random.key(0), np.zeros((1, 3), np.float32), False)
    model = JaxModel(flax_loss, state.pop("params"), BATCH, state=state)
    process, data = build_weighted_fed_avg(model, SGD), cohort([7, 4, 3])
    with on(fc.framework.ReferenceExecutor()):
        expected = process.next(process.initialize(), data)
    with vectorized():
        assert_values_close(process.next(process.initialize(), data), expected, atol=1e-5)

    # With a momentum of 0.5, the mean of one batch is taken in by half.
    (first, _), weights = next(iter(data["site 1"])), process.get_model_weights
    alone = model.state_of(weights(process.next(process.initialize(), [data["site 1"]]).state))
    assert_values_close(alone["batch_stats"]["BatchNorm_0"]["mean"], first.mean(0) / 2)
    admitted = fc.audit.admit(fc.audit.Policy(), saved(process.next))
    assert admitted.type_signature == process.next.type_signature


def test_the_key_differs_by_client_batch_and_round():
    def loss_fn(params, batch, key):
        return params, {"draw": jax.random.uniform(key)}

    process = build_weighted_fed_avg(JaxModel(loss_fn, 0.0, BATCH), SGD, report_client_metrics=True)
    first = process.next(process.initialize(), cohort([4, 4]))
    second = process.next(first.state, cohort([4, 4]))
    longer = process.next(process.initialize(), cohort([8, 8]))
    reports = [own for x in (first, second, longer) for own in x.client_reports.values()]
    assert len({round(float(own["metrics"]["draw"]), 5) for own in reports}) == 6


def test_a_tree_becomes_weights_and_a_tree_again():
    model, params = linear_model(), {"body": np.float32([1, 2, 3]), "head": 4.0}
    fc.testing.assert_values_equal(model.params_of(model.to_weights(params)), params)
    with pytest.raises(ValueError, match="a tree like the model's own"):
        model.to_weights({"body": params["body"]})


@pytest.mark.parametrize(
    ("loss_fn", "params", "spec", "message"),
    [
        (lambda p, b: p, (), BATCH, "no array"),
        (lambda p, b: p["n"], {"n": 1}, BATCH, r"\['n'\] is int32, which cannot be trained"),
        (lambda p, b: p, 0.0, np.float32, "a row for each example"),
        (lambda p, b: (p, p), 0.0, BATCH, "with metrics in a dict"),
        (lambda p, b: (p, {"loss": p}), 0.0, BATCH, "counted for you"),
        (lambda p, b: (p, {}, [jnp.ones(2)]), 0.0, BATCH, "returns the state"),
        (lambda p, b, training: (p, {str(training): p}), 0.0, BATCH, "the same metrics in both"),
    ],
)
def test_a_mistake_is_named_when_the_process_is_built(loss_fn, params, spec, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build_weighted_fed_avg(JaxModel(loss_fn, params, spec), SGD)
