"""Each check passes a right algorithm, and catches a planted mistake."""

import attrs
import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc

NUMBERS = fc.FederatedType(np.float32, fc.CLIENTS)
READINGS = fc.FederatedType(fc.SequenceType(np.float32), fc.CLIENTS)
SITES = {"north": [1.0, 2.0], "south": [9.0], "east": [4.0, 4.0, 7.0]}
CHECKS = [
    fc.testing.assert_executors_agree,
    fc.testing.assert_order_independent,
    fc.testing.assert_grouping_independent,
    fc.testing.assert_empty_client_changes_nothing,
]


def count(readings):
    return fc.arrays.cast(fc.sequence_length(readings), np.float32)


def own_mean(readings):
    return fc.sequence_sum(readings) / fc.arrays.maximum(count(readings), 1.0)


@fc.federated_computation(READINGS)
def mean(readings):
    means = fc.federated_map(own_mean, readings)
    return fc.federated_mean(means, fc.federated_map(count, readings)), means


def aggregate(zero, accumulate, merge, report=lambda x: x):
    return fc.federated_computation(
        lambda x: fc.federated_aggregate(x, zero, accumulate, merge, report), NUMBERS
    )


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("cohort", [SITES, list(SITES.values())], ids=["mapping", "list"])
def test_weighted_mean_passes(check, cohort):
    check(mean, cohort)


@pytest.mark.parametrize("check", CHECKS)
def test_random_numbers_and_noise_are_held_still(check):
    jitter = fc.tf_computation(lambda x: x * tf.random.normal([]), np.float32)

    @fc.federated_computation(NUMBERS)
    def noisy(x):
        jittered = fc.federated_map(jitter, x)
        total = fc.federated_sum(jittered)
        return jittered, total, fc.federated_noise(total)

    check(noisy, [1.0, 2.0, 3.0])


def test_unweighted_mean_of_means_counts_an_empty_client():
    mistaken = fc.federated_computation(
        lambda readings: fc.federated_mean(fc.federated_map(own_mean, readings)), READINGS
    )
    with pytest.raises(AssertionError, match=r"empty client comes first.\n  Expected 5.0 .* 3.33"):
        fc.testing.assert_empty_client_changes_nothing(mistaken, [[1.0], [9.0]])


def test_an_empty_client_that_fails_is_reported():
    mistaken = fc.federated_computation(
        lambda data: fc.federated_sum(fc.federated_map(lambda s: 6 // fc.sequence_length(s), data)),
        READINGS,
    )
    with pytest.raises(AssertionError, match=r"comes first.\n  Client 'empty' failed"):
        fc.testing.assert_empty_client_changes_nothing(mistaken, SITES)


def test_an_empty_client_has_no_rows():
    rows = fc.FederatedType((np.float32, [None, 2]), fc.CLIENTS)
    mistaken = fc.federated_computation(
        lambda x: fc.federated_sum(
            fc.federated_map(fc.tf_computation(lambda x: tf.reduce_mean(x)), x)
        ),
        rows,
    )
    with pytest.raises(AssertionError, match="but got nan"):
        fc.testing.assert_empty_client_changes_nothing(mistaken, [np.ones((3, 2))])


def test_merge_that_averages_means_depends_on_the_grouping():
    mistaken = aggregate(
        (0.0, 0.0),
        lambda run, x: (run[0] + (x - run[0]) / (run[1] + 1), run[1] + 1),
        lambda left, right: ((left[0] + right[0]) / 2, left[1] + right[1]),
        lambda run: run[0],
    )
    values = [1.0, 2.0, 3.0, 6.0]
    fc.testing.assert_values_close(mistaken(values), 3.0)  # Even groups hide the mistake.
    with pytest.raises(AssertionError, match=r"groups of 1, 3.\n  Expected 3.0 but got 2.33"):
        fc.testing.assert_grouping_independent(mistaken, values)


def test_zero_that_is_not_neutral_depends_on_the_grouping():
    mistaken = aggregate(1.0, lambda a, b: a + b, lambda a, b: a + b)
    with pytest.raises(AssertionError, match=r"Expected 4.0 but got 5.0"):
        fc.testing.assert_grouping_independent(mistaken, [1.0, 2.0])


def test_moving_average_depends_on_the_order():
    mistaken = aggregate(0.0, lambda a, b: (a + b) / 2, lambda a, b: a + b)
    with pytest.raises(AssertionError, match=r"order 'b', 'a'.\n  Expected 5.0 but got 4.0"):
        fc.testing.assert_order_independent(mistaken, {"a": 4.0, "b": 8.0})


def test_merge_that_is_not_commutative_depends_on_the_order():
    mistaken = aggregate(0.0, lambda a, b: a + b, lambda a, b: a + 2 * b)
    with pytest.raises(AssertionError, match="in the order"):
        fc.testing.assert_order_independent(mistaken, [4.0, 8.0])


def test_select_leaves_out_what_is_meant_to_change():
    both = fc.federated_computation(
        lambda x: {"total": fc.federated_sum(x), "all": fc.federated_collect(x)}, NUMBERS
    )
    with pytest.raises(AssertionError, match=r"At all\[0\]"):
        fc.testing.assert_order_independent(both, [1.0, 2.0])
    fc.testing.assert_order_independent(both, [1.0, 2.0], select=lambda result: result["total"])


def test_an_executor_that_disagrees_is_named():
    class Doubling(fc.framework.LocalExecutor):
        def run_stage(self, work):
            result = super().run_stage(work)
            return attrs.evolve(result, outputs=[doubled(column) for column in result.outputs])

    def doubled(column):
        return fc.framework.PerClient([2 * part for part in column.fetch()])

    executors = [fc.framework.LocalExecutor(), Doubling()]
    with pytest.raises(AssertionError, match=r"Doubling disagrees.*\n  At \[1\].north: expected"):
        fc.testing.assert_executors_agree(mean, SITES, executors=executors)


def test_what_an_executor_declares_unsupported_is_refused():
    class NoSums(fc.framework.ReferenceExecutor):
        unsupported = ("sum",)

    with pytest.raises(fc.framework.UnsupportedError, match="needs sum, which NoSums cannot"):
        fc.testing.assert_executors_agree(mean, SITES, executors=[NoSums()])


def test_executors_disagree_on_a_wrong_merge():
    mistaken = aggregate(0.0, lambda a, b: a + b, lambda a, b: a - b)
    with pytest.raises(AssertionError, match=r"LocalExecutor\(fuse=True\) disagrees"):
        fc.testing.assert_executors_agree(mistaken, [1.0, 2.0, 4.0, 8.0])


def test_checks_that_could_not_fail_are_refused():
    with pytest.raises(ValueError, match="could not fail with a cohort of 1"):
        fc.testing.assert_order_independent(mean, [[1.0]])
    with pytest.raises(ValueError, match="could not fail with a cohort of 0"):
        fc.testing.assert_empty_client_changes_nothing(mean, [])
    with pytest.raises(ValueError, match="nothing to compare"):
        fc.testing.assert_executors_agree(mean, SITES, executors=[])
    with pytest.raises(ValueError, match="select returned None"):
        fc.testing.assert_order_independent(mean, SITES, select=lambda result: None)


@pytest.mark.parametrize("check", CHECKS)
def test_a_plain_function_is_refused(check):
    with pytest.raises(TypeError, match="computation"):
        check(own_mean, SITES)


@pytest.mark.parametrize("check", CHECKS)
def test_a_round_of_federated_averaging_passes(check, fed_avg):
    x = np.random.default_rng(0).normal(size=(9, 2)).astype(np.float32)
    data = [fc.simulation.batches((x[:n], x[:n, :1]), 2) for n in (1, 4, 9)]
    check(fed_avg.next, fed_avg.initialize(), data, select=lambda out: out.state)


@pytest.fixture(scope="module")
def fed_avg():
    def model_fn():
        return fc.learning.models.from_keras_model(
            keras.Sequential([keras.Input([2]), keras.layers.Dropout(0.5), keras.layers.Dense(1)]),
            loss=keras.losses.MeanSquaredError(),
            input_spec=(tf.TensorSpec([None, 2]), tf.TensorSpec([None, 1])),
        )

    sgd = fc.learning.optimizers.build_sgdm(0.1)
    return fc.learning.algorithms.build_weighted_fed_avg(model_fn, sgd)
