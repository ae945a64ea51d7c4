"""The audit and the diagram show clipping and noise, and claim no more than the steps prove."""

import html

import keras
import numpy as np
import pytest
from engine.helpers import F32, I32, clients, saved, server

import fedcontract as fc
from fedcontract import aggregators, arrays

VECTOR = fc.TensorType(F32, [3])
UPDATE = {"update": [VECTOR, fc.TensorType(F32, [2, 2])]}
Private = aggregators.DifferentiallyPrivateFactory


def contract_of(factory):
    is_weighted = isinstance(factory, aggregators.WeightedAggregationFactory)
    types = [fc.to_type(UPDATE), *[fc.TensorType(F32)] * is_weighted]
    return factory.create(*types).next


def of_the_update(contract):
    """What is found about the update's first tensor."""
    uploads = fc.audit.report(saved(contract)).uploads
    (value,) = (x for x in uploads if x.type.endswith("[3]"))
    return value


def found(value):
    return [(x.kind, x.norm, x.high, x.bound_is_sent, x.skips_nan, x.then) for x in value.clipping]


def adaptive():
    return aggregators.PrivateQuantileEstimationProcess.no_noise(1.0, 0.8, 0.2)


@pytest.mark.parametrize(
    ("make", "clipping", "multiplier"),
    [
        (aggregators.MeanFactory, [], None),
        (
            lambda: Private.gaussian_fixed(1.5, 100, clip=0.5),
            [("scaled", "L2", 0.5, False, False, "unchanged")],
            1.5,
        ),
        (
            lambda: Private.gaussian_fixed(0.0, 100, clip=0.5),
            [("scaled", "L2", 0.5, False, False, "unchanged")],
            None,
        ),
        (
            lambda: Private.gaussian_adaptive(1.0, 100, secure=True),
            [("scaled", "L2", None, True, False, "encoded")],
            1.0,
        ),
        (
            lambda: aggregators.clipping_factory(2.0, aggregators.SumFactory()),
            [("scaled", "L2", 2.0, True, False, "unchanged")],
            None,
        ),
        (
            lambda: aggregators.zeroing_factory(4.0, aggregators.SumFactory(), norm_order=1),
            [("zeroed", "L1", 4.0, True, False, "unchanged")],
            None,
        ),
        (
            lambda: aggregators.zeroing_factory(
                8.0, aggregators.clipping_factory(adaptive(), aggregators.MeanFactory())
            ),
            [
                ("zeroed", "max", 8.0, True, False, "weighted"),
                ("scaled", "L2", None, True, False, "weighted"),
            ],
            None,
        ),
        (
            lambda: aggregators.SecureSumFactory(3.0),
            [("clamped", None, 3.0, True, False, "encoded")],
            None,
        ),
    ],
)
def test_the_clipping_and_noise_of_each_factory_are_found(make, clipping, multiplier):
    value = of_the_update(contract_of(make()))
    assert "update" in value.name and found(value) == clipping
    assert (value.noise and value.noise.declared_multiplier) == multiplier


def test_a_private_mean_reads_the_same_in_the_audit_and_in_the_diagram():
    contract = contract_of(Private.gaussian_fixed(1.5, 100, clip=0.5))
    report, svg = fc.audit.report(contract), html.unescape(fc.display.to_svg(contract))
    for view in (str(report), html.unescape(report._repr_html_())):
        assert "Clipped: the client scales it down if its L2 norm is above 0.5." in view
        assert "Noise: the server is to add Gaussian noise" in view
        assert "claims a noise multiplier of 1.5" in view and "A site cannot verify" in view
    assert "clipped to L2 norm ≤ 0.5" in svg and "server is to add noise" in svg
    plain = str(fc.audit.report(contract_of(aggregators.SumFactory())))
    assert "Clipping: none found" in plain and "Noise: none found" in plain


def test_private_fed_avg_shows_its_update_by_name_with_its_clipping_and_noise():
    process = fc.learning.algorithms.build_unweighted_fed_avg(
        lambda: keras.Sequential([keras.Input([4]), keras.layers.Dense(3, "softmax")]),
        fc.learning.optimizers.build_sgdm(0.1),
        model_aggregator=Private.gaussian_fixed(1.0, 100, clip=0.5),
    )
    uploads = fc.audit.report(process.next).uploads
    assert [x.name for x in uploads] == ["model_update[0]", "model_update[1]"]
    assert [(x.clipping[0].high, x.noise.declared_multiplier) for x in uploads] == [(0.5, 1)] * 2
    svg = fc.display.to_svg(process)
    assert all(text in svg for text in ("model_update", "L2 norm ≤ 0.5", "to add noise"))


def test_the_votes_behind_an_adaptive_norm_get_noise_and_the_count_of_clients_does_not():
    uploads = fc.audit.report(contract_of(Private.gaussian_adaptive(1.0, 100, secure=True))).uploads
    noised = {x.name.split()[0]: x.noise is not None for x in uploads if x.type == "int64"}
    assert noised == {"unclipped_vote": True, "constant": False}


def norm(x):
    return arrays.sqrt(arrays.sum(x * x))


def clipped(x, by=None, bound=0.5, otherwise=1.0):
    size = norm(x) if by is None else by
    return x * arrays.where(size > bound, bound / size, otherwise)


def summed(on_client):
    def contract(x, other, sent):
        return fc.federated_sum(
            fc.federated_map(on_client, (x, other, fc.federated_broadcast(sent)))
        )

    return fc.federated_computation(contract, clients(VECTOR), clients(VECTOR), server(F32))


@pytest.mark.parametrize(
    ("on_client", "expected"),
    [
        (lambda x, y, s: clipped(x), ("scaled", "L2", 0.5, False, True, "unchanged")),
        (
            lambda x, y, s: arrays.minimum(1.0, s / norm(x)) * x,
            ("scaled", "L2", None, True, True, "unchanged"),
        ),
        (
            lambda x, y, s: arrays.clip(x, -1.0, 2.0),
            ("clamped", None, 2.0, False, False, "unchanged"),
        ),
        (lambda x, y, s: clipped(x * 1e-9) * 1e9, ("scaled", "L2", 0.5, False, True, "encoded")),
        (lambda x, y, s: clipped(x) * norm(x), ("scaled", "L2", 0.5, False, True, "weighted")),
    ],
)
def test_a_users_own_clipping_is_found_with_what_follows_it(on_client, expected):
    assert found(of_the_update(summed(on_client))) == [expected]


def traced(number):
    return fc.federated_computation(lambda: number)()


def in_float16(x):
    return arrays.cast(norm(arrays.cast(x, np.float16)), F32)


@pytest.mark.parametrize(
    "on_client",
    [
        lambda x, y, s: clipped(x, by=norm(y)),
        lambda x, y, s: clipped(x) + y,
        lambda x, y, s: clipped(x) * y,
        lambda x, y, s: clipped(x) * 0.0 + x,
        lambda x, y, s: clipped(x, otherwise=2.0),
        lambda x, y, s: clipped(x, otherwise=s / s),
        lambda x, y, s: clipped(x, bound=norm(y)),
        lambda x, y, s: clipped(x, bound=np.inf),
        lambda x, y, s: clipped(x, bound=1e-30),
        lambda x, y, s: clipped(x, by=in_float16(x)),
        lambda x, y, s: clipped(x, by=arrays.sqrt(arrays.sum(x * y))),
        lambda x, y, s: clipped(x, by=arrays.sqrt(arrays.sum(x * x) + arrays.sum(y))),
        lambda x, y, s: clipped(x, by=arrays.sqrt(arrays.sum(x * x) + s)),
        lambda x, y, s: x * arrays.where(norm(x) > 1e9, 0.5 / norm(x), 1.0),
        lambda x, y, s: x * arrays.where(norm(x) < 0.5, 0.5 / norm(x), 1.0),
        lambda x, y, s: arrays.where(norm(x) <= 0.5, x, y),
        lambda x, y, s: arrays.where(norm(y) <= 0.5, x, 0.0),
        lambda x, y, s: arrays.where((norm(x) <= 0.5) | (s > 0), x, 0.0),
        lambda x, y, s: arrays.clip(x, y, 1.0),
        # NumPy makes each of these bounds 0.5. A framework may flush the tiny number to zero, or
        # saturate the cast, and then they are 1e30.
        lambda x, y, s: clipped(x, bound=arrays.where(traced(1e-45) > 0, 0.5, 1e30)),
        lambda x, y, s: clipped(
            x, bound=arrays.where(arrays.cast(traced(1e20), I32) < 0, 0.5, 1e30)
        ),
    ],
)
def test_what_only_looks_like_clipping_is_not_reported(on_client):
    assert found(of_the_update(summed(on_client))) == []


def test_a_bound_from_the_server_can_undo_an_earlier_clip():
    twice = summed(lambda x, y, s: clipped(clipped(x), bound=s))
    assert np.linalg.norm(twice([[3.0, 4.0, 0.0]], [[0.0] * 3], -100.0)) == pytest.approx(100)
    assert [x.is_changed_later for x in of_the_update(twice).clipping] == [True, False]


def test_a_clipped_value_of_unknown_rank_is_not_taken_to_keep_its_norm_when_repeated():
    def repeated(x):
        return arrays.where(norm(x) >= 0, clipped(x), np.zeros(100, F32))

    contract = fc.federated_computation(
        lambda x: fc.federated_map(repeated, x), clients(fc.TensorType(F32, None))
    )
    assert np.linalg.norm(contract([np.float32(3)])[0]) == pytest.approx(5)
    assert all(x.is_changed_later for x in fc.audit.report(contract).uploads[0].clipping)


@pytest.mark.parametrize(
    "spoilt",
    [
        lambda noise: 0.0 * noise,
        lambda noise: noise - noise,
        lambda noise: noise / noise,
        lambda noise: arrays.cast(arrays.isfinite(noise), F32),
        lambda noise: arrays.where(traced(False), noise, 0.0),
    ],
)
def test_noise_that_the_contract_destroys_is_not_reported(spoilt):
    def contract(x):
        total = fc.federated_sum(x)
        return fc.federated_map(lambda x, z: x + spoilt(z), (total, fc.federated_noise(total)))

    report = fc.audit.report(fc.federated_computation(contract, clients(VECTOR)))
    assert report.uploads[0].noise is None and "is not seen to add it" in str(report)


def test_both_bounds_of_a_secure_sum_are_known():
    (clamp,) = of_the_update(contract_of(aggregators.SecureSumFactory(2.0, -1.0))).clipping
    assert (clamp.low, clamp.high) == (-1, 2)


def test_a_programs_name_is_no_evidence():
    def unclipped(x):
        return fc.federated_sum(x)

    unclipped.__name__ = "gaussian_mechanism(1.0, 100.0, 0.5)"
    report = str(fc.audit.report(fc.federated_computation(unclipped, clients(VECTOR))))
    assert "Clipping: none found" in report and "Noise: none found" in report


def test_a_value_does_not_borrow_the_clipping_of_its_namesake():
    contract = summed(lambda x, y, s: {"update": [clipped(x), y + 1.0]})
    rows = [x for x in str(fc.audit.report(contract)).split("\n") if x.startswith("  plain sum")]
    assert [row.split()[4] for row in rows] == ["update[0]", "update[1]"]


@pytest.mark.parametrize("wrap", [lambda add: add, fc.tf_computation])
def test_a_users_own_noise_is_shown_on_the_value_that_gets_it(wrap):
    def contract(data):
        totals = fc.federated_sum(data)
        pair = totals.counts, fc.federated_noise(totals.counts)
        return fc.federated_map(wrap(lambda total, noise: total + 2.0 * noise), pair), totals.size

    report = fc.audit.report(
        fc.federated_computation(contract, clients({"counts": VECTOR, "size": I32}))
    )
    assert [(x.name, x.noise is not None) for x in report.uploads] == [
        ("counts", True),
        ("size", False),
    ]
    assert "The contract does not declare how much." in str(report)


def test_noise_that_meets_no_aggregate_is_not_credited_to_one():
    def contract(x):
        return (total := fc.federated_sum(x)), fc.federated_noise(total)

    report = fc.audit.report(fc.federated_computation(contract, clients(VECTOR)))
    assert report.uploads[0].noise is None and "Noise: the server draws some, but" in str(report)
