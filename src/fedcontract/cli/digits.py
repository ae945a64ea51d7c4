"""The demo's data: handwritten digits, dealt out to clients. `data/CREDIT.md` has their source."""

from __future__ import annotations

import importlib.resources

import numpy as np

from fedcontract.types.parts import Array

Examples = dict[str, Array]

PIXELS, CLASSES = 64, 10
_TEST_IMAGES = 360
_SHARDS_PER_CLIENT = 2


def split(num_clients: int, rng: np.random.Generator) -> tuple[list[Examples], Examples]:
    """Each client's examples, and the test examples that no client holds.

    As in McMahan et al. (2017), the images are sorted by label and cut into shards, and a client
    gets two shards, so it sees only a few of the ten digits.
    """
    resource = importlib.resources.files("fedcontract.cli") / "data" / "digits.csv.gz"
    with importlib.resources.as_file(resource) as path:
        rows = rng.permutation(np.loadtxt(path, np.int32, delimiter=","))
    test, train = rows[:_TEST_IMAGES], rows[_TEST_IMAGES:]
    by_label = train[np.argsort(train[:, -1], kind="stable")]
    shards = np.array_split(by_label, num_clients * _SHARDS_PER_CLIENT)
    hands = rng.permutation(len(shards)).reshape(num_clients, _SHARDS_PER_CLIENT)
    clients = [np.concatenate([shards[index] for index in hand]) for hand in hands]
    return [_examples(client) for client in clients], _examples(test)


def _examples(rows: Array) -> Examples:
    return {"x": rows[:, :-1].astype(np.float32) / 16, "y": rows[:, -1]}
