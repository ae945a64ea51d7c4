"""One client more or less moves a round's sum by no more than the accountant assumes."""

import math
import random

import numpy as np
import pytest
from private_sums import SIZE, VECTOR, assumed_sensitivity, population, process, sums
from scipy import optimize, stats

import fedcontract as fc

ROUNDS = 6


@fc.python_computation(VECTOR, result=VECTOR)
def fail_or_scramble(value):
    """A negative value fails. Any other gets a random sign, which shows a change of seeds."""
    if value.min() < 0:
        raise ValueError("This client is broken.")
    return value * np.random.choice(np.float32([-1, 1]))


@pytest.fixture(autouse=True)
def in_this_process():
    """Handing thousands of tiny steps to other processes would take most of the time."""
    with fc.framework.use_context(fc.framework.ExecutionContext(fc.framework.ReferenceExecutor())):
        yield


def way_of_sampling(kind, size, ids, rng):
    cohorts = [rng.sample(ids, size) for _ in range(ROUNDS)]
    return lambda data: {
        "all": {},
        "fixed": {"clients_per_round": size},
        "growing": {"clients_per_round": lambda number: size + number % 3},
        "rate": {"sampling_rate": size / len(ids)},
        "listed": {"sampling": [[x for x in cohort if x in data] for cohort in cohorts]},
    }[kind]


@pytest.mark.parametrize("kind", ["all", "fixed", "growing", "rate", "listed"])
def test_neighbouring_populations_have_neighbouring_sums(kind):
    rng, largest = random.Random(kind), 0
    for seed in range(12):
        data = population(rng.randint(10, SIZE))
        size = len(data) if kind == "all" else rng.choice([4, 7])
        broken = rng.sample(list(data), rng.choice([0, 2, len(data) // 2, len(data) - 2]))
        data |= {client: -data[client] for client in broken}
        # The client that leaves is near the front, where it would shift all the others.
        leaver = rng.choice([*list(data)[:3], *broken[:3]])
        fewer = {client: own for client, own in data.items() if client != leaver}
        sampling = way_of_sampling(kind, size, list(data), rng)
        options = {"seed": seed, "dropout_rate": rng.choice([0, 0.3]), "raise_if_all_fail": False}
        private = process(size, client_step=fail_or_scramble)
        (one, history), (other, neighbour) = (
            sums(private, x, rounds=ROUNDS, **sampling(x), **options) for x in (data, fewer)
        )
        assert history.privacy_spent == neighbour.privacy_spent
        # Axes are orthogonal, so this counts the clients whose share differs.
        moved = np.abs(one - other).sum(axis=1).max()
        assert moved < assumed_sensitivity(history) + 1e-3, (seed, options)
        largest = max(largest, moved)
    assert largest == pytest.approx(2 if kind in ("fixed", "growing") else 1, abs=1e-3)


def test_lots_by_id_are_even_and_independent():
    def members(**options):
        noisy = sums(process(6, 1e-4), population(20), rounds=400, **options)[0]
        return noisy[:, :20].round()

    fixed, poisson = members(clients_per_round=6), members(sampling_rate=0.6, dropout_rate=0.5)
    assert set(fixed.sum(axis=1)) == {6}
    assert poisson.sum(axis=1).var() == pytest.approx(20 * 0.3 * 0.7, rel=0.2)
    for drawn in fixed, poisson:
        assert np.abs(drawn.mean(axis=0) - 0.3).max() < 0.08
    assert np.abs(np.corrcoef(poisson.T) - np.eye(20)).max() < 0.2


def exact_epsilon(expected, count, multiplier):
    """Of one round at a delta of 1e-5, between `count` equal clients and those with an opposite."""
    points, step = np.linspace(-15, count + 15, 20_001, retstep=True)

    def density(rate, shifts):
        sizes = np.arange(count + 1)
        weights = stats.binom.pmf(sizes, count, rate)
        return sum(
            chance * weights @ stats.norm.pdf(points, sizes[:, None] + shift, multiplier)
            for shift, chance in shifts
        )

    rate = expected / (count + 1)
    pair = density(expected / count, [(0, 1)]), density(rate, [(0, 1 - rate), (-1, rate)])

    def excess(epsilon):
        deltas = (np.maximum(p - math.exp(epsilon) * q, 0).sum() for p, q in (pair, pair[::-1]))
        return max(deltas) * step - 1e-5

    return optimize.brentq(excess, 0, 100)


@pytest.mark.parametrize(("expected", "count"), [(19, 20), (18, 20), (10, 20), (2, 3), (3, 30)])
def test_a_rate_from_the_population_s_size_has_a_true_epsilon(expected, count):
    options = {"rounds": 1, "sampling": "poisson", "clients_per_round": expected}
    reported = sums(process(expected), population(count), **options)[1][0].metrics["epsilon"]
    neighbours = [count, count - 1] if count - 1 > expected else [count]
    exact = max(exact_epsilon(expected, shared, 1.0) for shared in neighbours)
    assert exact <= reported < 8 * exact


def test_the_rate_alone_would_understate_that_epsilon():
    accountant = fc.learning.PrivacyAccountant()
    accountant.record(process(19).privacy, sampling_rate=19 / 20)
    assert accountant.epsilon(1e-5) < exact_epsilon(19, 20, 1.0)
