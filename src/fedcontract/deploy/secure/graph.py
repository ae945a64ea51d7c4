"""Who masks with whom: a Harary graph on a shuffled cohort, with the bounds of Bell et al."""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Sequence
from fractions import Fraction

import attrs

CORRUPT = Fraction(1, 10)
DROPPING = Fraction(1, 3)
SECRECY_BITS = 40
CORRECTNESS_BITS = 30
SMALLEST_COHORT = 2
LARGEST_COHORT = 2**24


@attrs.frozen
class Shape:
    """How many neighbours a client has, and how many shares give away one of its secrets."""

    degree: int
    threshold: int


def fewest_survivors(size: int) -> int:
    """How many of a cohort must be left for its sum to be unmasked."""
    return max(size - math.floor(DROPPING * size), SMALLEST_COHORT)


@functools.lru_cache(maxsize=256)
def shape_for(size: int) -> Shape:
    """The least degree that meets both bounds, with the greatest threshold that does.

    A cohort too small for any is a complete graph, on which both hold for certain.
    """
    others = size - 1
    corrupt, dropping = math.floor(CORRUPT * size), math.floor(DROPPING * size)
    for degree in range(2, others, 2):
        room = Fraction(1, size << SECRECY_BITS) - (CORRUPT + DROPPING) ** (degree // 2)
        if room <= 0:
            continue
        draws = math.comb(others, degree)
        left_at_most = itertools.accumulate(_ways(others, others - dropping, degree))
        threshold = sum(ways * size << CORRECTNESS_BITS < draws for ways in left_at_most) - 1
        if threshold > 0 and sum(_ways(others, corrupt, degree)[threshold:]) < room * draws:
            return Shape(degree, threshold)
    return Shape(others, fewest_survivors(size))


def guards_seed(size: int, min_cohort: int) -> bool:
    """Whether a client needs more survivors than its neighbours would insist on."""
    return min_cohort > fewest_survivors(size)


def seed_threshold(size: int, min_cohort: int) -> int:
    """How many shares give away a client's seed. Each survivor gives at most one."""
    shape = shape_for(size)
    # One more than there are shares is as far out of reach as any greater number.
    return min(min_cohort, shape.degree + 2) if guards_seed(size, min_cohort) else shape.threshold


def neighbours_in(cohort: Sequence[str]) -> dict[str, list[str]]:
    """Each client's neighbours: those nearest to it on a ring in a random order."""
    ring, degree = random.SystemRandom().sample(cohort, len(cohort)), shape_for(len(cohort)).degree
    steps = [step for step in range(-(degree // 2), degree - degree // 2 + 1) if step]
    return {x: [ring[(at + step) % len(ring)] for step in steps] for at, x in enumerate(ring)}


def _ways(population: int, marked: int, drawn: int) -> list[int]:
    """For each count of marked clients, the number of possible draws that have that many."""
    return [
        math.comb(marked, count) * math.comb(population - marked, drawn - count)
        for count in range(drawn + 1)
    ]
