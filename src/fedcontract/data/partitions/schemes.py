"""Ways to deal examples to clients.

A scheme gives every client's share of each class. The shares follow from the seed and the classes,
and never from the examples, so that a training set and a test set are dealt alike.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fedcontract.types.parts import Array
from fedcontract.types.source import explain

Random = np.random.Generator
Classes = Sequence[int | str]
Shares = Iterator[Array]


def iid(count: int, clients: int, random: Random) -> Array:
    """The owner of each example: equal shares, at random."""
    return random.permutation(np.arange(count) % clients)


def uneven(count: int, clients: int, random: Random, *, sigma: float = 1.0) -> Array:
    """The owner of each example: log-normal shares with deviation `sigma`, none of them empty."""
    check(0 <= sigma <= 100, f"sigma is {sigma}, but it must be from 0 to 100.")
    shares = random.lognormal(0, sigma, clients)
    return random.permutation(np.r_[np.arange(clients), dealt(count - clients, shares)])


def dirichlet(classes: Classes, clients: int, random: Random, *, alpha: float = 0.5) -> Shares:
    """Each class in shares drawn from Dirichlet(`alpha`). A smaller `alpha` gives more skew."""
    check(0 < alpha < np.inf, f"alpha is {alpha}, but it must be above 0, and finite.")
    seed = int(random.integers(2**63))
    # By its name, a class has the same shares whichever others there are.
    keys = (int.from_bytes(hashlib.sha256(repr(name).encode()).digest()) for name in classes)
    return (np.random.default_rng([seed, key]).dirichlet(np.full(clients, alpha)) for key in keys)


def shards(classes: Classes, clients: int, random: Random, *, shards_per_client: int = 2) -> Shares:
    """Lay the classes end to end with equal lengths, cut them into shards, and deal the shards.

    If shards had equal numbers of examples, one would hold different classes in two data sets whose
    classes are balanced differently.
    """
    holders = random.permutation(np.arange(clients * shards_per_client) % clients)
    # In these units a class is as long as there are shards, and a shard as there are classes.
    length, cuts = len(holders), np.arange(len(holders) + 1) * len(classes)
    starts = range(0, length * len(classes), length)
    return (np.bincount(holders, np.diff(cuts.clip(at, at + length)), clients) for at in starts)


def fixed_labels(
    classes: Classes, clients: int, random: Random, *, labels_per_client: int = 2
) -> Shares:
    """Each client has `labels_per_client` classes, and a class's holders share it equally."""
    count = len(classes)
    check(
        count / clients <= operator.index(labels_per_client) <= count,
        f"labels_per_client is {labels_per_client}, but {count} labels among {clients} "
        f"clients allow from {-(-count // clients)} to {count}.",
    )
    seats = np.arange(clients * labels_per_client)
    held, holders = random.permutation(count)[seats % count], seats // labels_per_client
    return (np.bincount(holders[held == at], minlength=clients) for at in range(count))


def check(holds: bool, problem: str) -> None:
    """Raise a `ValueError` about an option unless the condition holds."""
    if not holds:
        raise ValueError(explain(problem))


def dealt(count: int, shares: Array) -> Array:
    """The receiver of each of `count` items that are dealt in the given proportions."""
    edges = np.rint(np.cumsum(shares) / shares.sum() * count).astype(np.int64)
    return np.repeat(np.arange(len(shares)), np.diff(edges, prepend=0))


BY_CHANCE: dict[str, Callable[..., Array]] = {"iid": iid, "uneven": uneven}
BY_CLASS: dict[str, Callable[..., Shares]] = {
    "dirichlet": dirichlet,
    "shards": shards,
    "labels": fixed_labels,
}
SCHEMES = BY_CHANCE | BY_CLASS
