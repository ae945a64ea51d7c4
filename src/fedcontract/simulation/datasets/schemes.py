"""Ways to deal examples to clients. Each gives the owner of every example."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from fedcontract.types.parts import Array
from fedcontract.types.source import explain

Random = np.random.Generator


def iid(labels: Array, clients: int, random: Random) -> Array:
    """Equal shares, at random."""
    return random.permutation(np.arange(len(labels)) % clients)


def uneven(labels: Array, clients: int, random: Random, *, sigma: float = 1.0) -> Array:
    """At random, in log-normal shares with the deviation `sigma`. No client is left empty."""
    _check(0 <= sigma <= 100, f"sigma is {sigma}, but it must be from 0 to 100.")
    shares = random.lognormal(0, sigma, clients)
    return random.permutation(np.r_[np.arange(clients), _dealt(len(labels) - clients, shares)])


def dirichlet(labels: Array, clients: int, random: Random, *, alpha: float = 0.5) -> Array:
    """Each label's examples in shares drawn from Dirichlet(`alpha`). Less `alpha` is more skew."""
    _check(0 < alpha < np.inf, f"alpha is {alpha}, but it must be above 0, and finite.")
    owners = np.empty(len(labels), np.int64)
    for rows in _rows_by_label(labels):
        owners[random.permutation(rows)] = _dealt(
            len(rows), random.dirichlet(np.full(clients, alpha))
        )
    return owners


def shards(labels: Array, clients: int, random: Random, *, shards_per_client: int = 2) -> Array:
    """The examples sorted by label and cut into equal shards, which are dealt at random."""
    _check(
        1 <= operator.index(shards_per_client) <= len(labels) // clients,
        f"shards_per_client is {shards_per_client}, but {len(labels)} examples among {clients} "
        f"clients allow from 1 to {len(labels) // clients}.",
    )
    rows = np.concatenate([random.permutation(rows) for rows in _rows_by_label(labels)])
    holders = random.permutation(np.arange(clients * shards_per_client) % clients)
    owners = np.empty(len(labels), np.int64)
    owners[rows] = holders[_dealt(len(rows), np.ones(len(holders)))]
    return owners


def fixed_labels(
    labels: Array, clients: int, random: Random, *, labels_per_client: int = 2
) -> Array:
    """Each client has `labels_per_client` labels, and a label's holders share it equally."""
    groups = _rows_by_label(labels)
    _check(
        len(groups) / clients <= operator.index(labels_per_client) <= len(groups),
        f"labels_per_client is {labels_per_client}, but {len(groups)} labels among {clients} "
        f"clients allow from {-(-len(groups) // clients)} to {len(groups)}.",
    )
    seats = np.arange(clients * labels_per_client)
    held, holders = random.permutation(len(groups))[seats % len(groups)], seats // labels_per_client
    owners = np.empty(len(labels), np.int64)
    for label, rows in enumerate(groups):
        own = holders[held == label]
        _check(
            len(rows) >= len(own),
            f"The label {labels[rows[0]]} has {len(rows)} examples, too few for the {len(own)} "
            "clients that would hold it. Lower num_clients or labels_per_client.",
        )
        owners[random.permutation(rows)] = own[_dealt(len(rows), np.ones(len(own)))]
    return owners


def _check(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(explain(problem))


def _rows_by_label(labels: Array) -> list[Array]:
    _, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(counts)[:-1])


def _dealt(count: int, shares: Array) -> Array:
    """The receiver of each of `count` items that are dealt in the given proportions."""
    edges = np.rint(np.cumsum(shares) / shares.sum() * count).astype(np.int64)
    return np.repeat(np.arange(len(shares)), np.diff(edges, prepend=0))


SCHEMES: dict[str, Callable[..., Array]] = {
    "iid": iid,
    "uneven": uneven,
    "dirichlet": dirichlet,
    "shards": shards,
    "labels": fixed_labels,
}
NEED_LABELS = (dirichlet, shards, fixed_labels)
