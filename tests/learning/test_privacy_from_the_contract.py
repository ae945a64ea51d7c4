"""What is private about a process follows from its contract, whatever it is said to be."""

import math

import numpy as np
import pytest

import fedcontract as fc
from fedcontract import aggregators
from fedcontract.aggregators import GaussianMechanism
from fedcontract.learning import templates

VECTOR = fc.TensorType(np.float32, [2])
AT_SERVER, AT_CLIENTS = (fc.FederatedType(VECTOR, x) for x in (fc.SERVER, fc.CLIENTS))
MECHANISM = GaussianMechanism(2.0, 4)
DATA = {f"client {index}": [np.float32([index, 1])] for index in range(4)}


def private(multiplier=2.0, **options):
    fixed = aggregators.DifferentiallyPrivateFactory.gaussian_fixed
    return fixed(multiplier, 4, clip=1.0, **options)


def mean(value, factory=None):
    """The result of a factory's first round."""
    process = (factory or private()).create(VECTOR)
    return process.next(process.initialize(), value).result


def count():
    return fc.federated_sum(fc.federated_value(np.float32(1), fc.CLIENTS))


def add(*values):
    return fc.federated_map(lambda x, y: x + y, values)


def process_of(next_fn, **options):
    return templates.LearningProcess(
        fc.federated_computation(lambda: fc.federated_value(np.zeros(2, np.float32), fc.SERVER)),
        next_fn,
        fc.federated_computation(lambda state: state, VECTOR),
        fc.federated_computation(lambda state, weights: weights, VECTOR, VECTOR),
        **options,
    )


def by_hand(step, measure=lambda value: {}, **options):
    """A process whose new state is `step` of the clients' points."""

    @fc.federated_computation(AT_SERVER, fc.FederatedType(fc.SequenceType(VECTOR), fc.CLIENTS))
    def run_round(state, points):
        value = fc.sequence_sum(points)
        metrics = fc.federated_zip({"before": state, **measure(value)})
        return templates.LearningProcessOutput(step(value), metrics)

    return process_of(run_round, **options)


def composed(factory, reports=False, **options):
    """A process whose own client work measures an exact mean."""
    weights = fc.federated_computation(
        lambda: fc.learning.ModelWeights([np.zeros(2, np.float32)], [])
    )
    weights_type = weights.type_signature.result
    start = fc.federated_computation(lambda: fc.federated_value((), fc.SERVER))
    members = weights_type, fc.SequenceType(VECTOR)

    @fc.federated_computation(
        start.type_signature.result, *(fc.FederatedType(x, fc.CLIENTS) for x in members)
    )
    def work(state, weights, points):
        value = fc.sequence_sum(points)
        result = fc.federated_map(lambda x: templates.ClientResult([x], 1.0), value)
        measured = fc.federated_zip({"loss": fc.federated_mean(value)})
        return templates.ClientWorkOutput(
            state, result, measured, client_reports=value if reports else ()
        )

    return templates.compose_learning_process(
        weights,
        templates.build_broadcast_process(weights_type),
        templates.ClientWorkProcess(start, work),
        factory.create(weights_type.trainable),
        templates.build_apply_optimizer_finalizer(
            fc.learning.optimizers.build_sgdm(1.0), weights_type
        ),
        **options,
    )


class Own(aggregators.UnweightedAggregationFactory):
    """A user's factory, whose result is `aggregate` of the clients' vectors."""

    def __init__(self, aggregate, privacy=None):
        self._aggregate, self.privacy = aggregate, privacy

    def create(self, value_type):
        start = fc.federated_computation(lambda: fc.federated_value((), fc.SERVER))
        types = start.type_signature.result, fc.FederatedType(value_type, fc.CLIENTS)

        @fc.federated_computation(*types)
        def aggregate(state, value):
            return fc.templates.MeasuredProcessOutput(state, self._aggregate(value), state)

        return fc.templates.AggregationProcess(start, aggregate)


def noisy_sum(value):
    total = fc.federated_sum(value)
    return add(total, fc.federated_noise(total))


def over_the_count(value):
    return fc.federated_map(lambda x, count: x / count, (value, count()))


def centred(value):
    return fc.federated_map(
        lambda x, centre: x - centre, (value, fc.federated_broadcast(fc.federated_mean(value)))
    )


def train(process, **options):
    return fc.simulation.train(process, DATA, rounds=1, progress=False, **options)


@pytest.mark.parametrize(
    "factory",
    [
        private(),
        private(secure=True),
        aggregators.DifferentiallyPrivateFactory.gaussian_adaptive(2.0, 4, clipped_count_stddev=3),
        aggregators.zeroing_factory(9.0, aggregators.clipping_factory(2.0, private())),
        Own(mean),
        aggregators.zeroing_factory(9.0, Own(mean)),
        Own(noisy_sum, MECHANISM),
        aggregators.clipping_factory(1.0, Own(noisy_sum, MECHANISM)),
    ],
)
def test_a_mechanism_is_found_through_wrappers_and_in_a_saved_contract(factory):
    process = by_hand(lambda value: mean(value, factory))
    saved = fc.framework.serialize_computation(process.next).SerializeToString()
    for each in (process, process_of(fc.framework.deserialize_computation(saved))):
        assert (each.privacy, each.why_not_private, each.withheld) == (MECHANISM, "", ())


def test_mechanisms_in_one_round_are_composed():
    def repeated(value):
        process = private().create(VECTOR)
        state = process.initialize()
        for _ in range(4):
            state, result, _ = process.next(state, value)
            value = add(value, fc.federated_broadcast(result))
        return result

    assert by_hand(repeated, privacy=MECHANISM).privacy == GaussianMechanism(1.0, 4)
    own = Own(noisy_sum, GaussianMechanism(4.0, 4))
    two = by_hand(lambda x: mean(x, private(3.0)), lambda x: {"other": mean(x, own)})
    assert two.privacy.noise_multiplier == pytest.approx(2.4)
    assert two.withheld == ()


def test_a_claim_of_another_multiplier_is_not_believed():
    claim, relabelled = GaussianMechanism(50.0, 4), private()
    relabelled.privacy = claim
    for process in (
        by_hand(mean, privacy=claim),
        by_hand(lambda value: mean(value, Own(mean, claim))),
        composed(private(), privacy=claim),
        composed(relabelled),
    ):
        assert process.privacy == MECHANISM


def test_noise_by_hand_counts_only_with_a_declaration():
    assert by_hand(noisy_sum, privacy=MECHANISM).privacy == MECHANISM
    assert composed(Own(noisy_sum), privacy=MECHANISM).privacy == MECHANISM
    undeclared = by_hand(noisy_sum)
    assert undeclared.privacy is None and "no mechanism says how much" in undeclared.why_not_private
    # The declaration is the aggregator's, and says nothing of this noise.
    beside = by_hand(mean, lambda value: {"total": noisy_sum(value)}, privacy=MECHANISM)
    assert (beside.privacy, beside.withheld) == (MECHANISM, ("metrics/total",))


def test_a_declaration_must_be_a_mechanism():
    with pytest.raises(TypeError, match="Expected a GaussianMechanism as privacy"):
        Own(noisy_sum, privacy=1.0).create(VECTOR)


def test_a_process_with_no_noise_has_no_privacy_whatever_it_claims():
    plain, claiming = by_hand(fc.federated_sum), by_hand(fc.federated_sum, privacy=MECHANISM)
    assert (plain.privacy, plain.why_not_private, plain.withheld) == (None, "", ())
    assert claiming.privacy is None and "has no federated_noise" in claiming.why_not_private


def adaptive_zeroing(value):
    """Two rounds in one, so that the second one's bound comes from exact counts."""
    bound = aggregators.PrivateQuantileEstimationProcess.no_noise(1.0, 0.5, 0.2)
    process = aggregators.zeroing_factory(bound, Own(mean)).create(VECTOR)
    return process.next(process.next(process.initialize(), value).state, value).result


def with_its_noise_taken_off(value):
    total = fc.federated_sum(value)
    noise = fc.federated_noise(total)
    return add(add(total, noise), noise)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda x: over_the_count(mean(x)), "federated_sum"),
        (lambda x: add(mean(x), fc.federated_max(x)), "federated_max"),
        (lambda x: mean(centred(x)), "federated_mean"),
        (adaptive_zeroing, "federated_sum"),
        (lambda x: mean(x, Own(lambda x: over_the_count(noisy_sum(x)), MECHANISM)), "_sum"),
        (lambda x: mean(x, Own(lambda x: noisy_sum(centred(x)), MECHANISM)), "federated_mean"),
        (lambda x: mean(x, Own(with_its_noise_taken_off, MECHANISM)), "federated_noise"),
        (
            lambda x: fc.federated_map(
                lambda start, rows: fc.sequence_reduce(rows, start, lambda total, _: total + 1),
                (mean(x), fc.federated_collect(x)),
            ),
            "federated_collect",
        ),
        (
            lambda x: fc.federated_map(
                fc.python_computation(lambda x, n: x / n, VECTOR, np.float32, result=VECTOR),
                (mean(x), count()),
            ),
            "federated_sum",
        ),
    ],
)
def test_an_exact_value_in_the_state_leaves_no_epsilon(step, cause):
    process = by_hand(step, privacy=MECHANISM)
    assert process.privacy is None
    assert "since state depends on" in process.why_not_private and cause in process.why_not_private


def test_an_adaptive_bound_around_a_wrapper_is_named_in_the_state():
    bound = aggregators.PrivateQuantileEstimationProcess.no_noise(1.0, 0.5, 0.2)
    wrapper = Own(lambda value: fc.federated_zip([mean(value[0])]))
    process = composed(aggregators.zeroing_factory(bound, wrapper))
    assert process.privacy is None and "state/aggregator/bound" in process.why_not_private
    with pytest.raises(ValueError, match="state/aggregator/bound"):
        train(process, max_epsilon=100)


@pytest.mark.parametrize(("remember", "privacy"), [(lambda x: x, MECHANISM), (centred, None)])
def test_clients_may_remember_their_own_values_but_no_exact_aggregate(remember, privacy):
    @fc.federated_computation(AT_SERVER, AT_CLIENTS, AT_CLIENTS)
    def run_round(state, value, own):
        return templates.LearningProcessOutputWithClients(mean(own), state, remember(value), ())

    first = fc.federated_computation(lambda: np.zeros(2, np.float32))
    process = process_of(run_round, initialize_client_fn=first)
    assert process.privacy == privacy
    assert ("client_states" in process.why_not_private) == (privacy is None)


@pytest.mark.parametrize("options", [{}, {"privacy": MECHANISM}])
def test_exact_metrics_and_reports_stay_out_of_a_private_history(options):
    process = composed(private(), reports=True, **options)
    assert process.withheld == ("metrics/client_work/loss", "client_reports")
    history = train(process)
    assert math.isfinite(history[0].metrics["epsilon"])
    assert "loss" not in history[0].metrics and not history.client_reports


def test_exact_metrics_and_reports_are_recorded_on_request():
    history = train(composed(private(), reports=True, release_statistics=True))
    assert math.isfinite(history[0].metrics["epsilon"])
    assert history[0].metrics["loss"] == [1.5, 1.0] and len(history.client_reports) == 4


def test_one_step_may_handle_exact_and_covered_values_side_by_side():
    def both(value):
        return fc.federated_map(lambda x, count: (2 * x, x / count), (mean(value), count()))

    process = by_hand(lambda value: both(value)[0], lambda value: {"mean": over_the_count(count())})
    assert (process.privacy, process.withheld) == (MECHANISM, ("metrics/mean",))


def _with_noise_in_a_leaf(value, other):
    """One opaque step, which is given a sum, its noise and another aggregate."""
    step = fc.python_computation(VECTOR, VECTOR, np.float32, result=VECTOR)(
        lambda total, noise, other: (total + noise) / other
    )
    total = fc.federated_sum(value)
    return fc.federated_map(step, (total, fc.federated_noise(total), other))


def _with_one_draw(value):
    return add(fc.federated_sum(value), fc.federated_noise(fc.federated_value(0.0, fc.SERVER)))


def _with_noise_on_a_mean(value):
    return add(total := fc.federated_mean(value), fc.federated_noise(total))


@pytest.mark.parametrize(
    "step", [lambda x: _with_noise_in_a_leaf(x, count()), _with_one_draw, _with_noise_on_a_mean]
)
def test_noise_of_one_s_own_covers_only_as_many_sums_as_it_has_numbers(step):
    process = by_hand(step, privacy=MECHANISM)
    assert process.privacy is None
    assert "No epsilon holds" in process.why_not_private


def test_a_leaf_may_add_the_noise_and_divide_by_a_constant():
    def step(value):
        return _with_noise_in_a_leaf(value, fc.federated_value(4.0, fc.SERVER))

    assert by_hand(step, privacy=MECHANISM).privacy == MECHANISM


def test_a_private_total_beside_a_private_mean_leaves_the_cohort_s_size_to_the_mean():
    total = aggregators.DifferentiallyPrivateFactory.gaussian_fixed(2.0, 1, clip=1.0)
    process = by_hand(mean, lambda value: {"total": mean(value, total)})
    assert process.privacy.clients_per_round == 4
