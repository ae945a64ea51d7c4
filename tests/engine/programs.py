"""Random well-typed programs, grown one step at a time from a pool of typed values."""

import functools
import random

import numpy as np
import tensorflow as tf
from engine.helpers import F32, I32, clients, server

import fedcontract as fc

VECTOR, SEQUENCE = fc.TensorType(F32, [2]), fc.SequenceType(F32)
# The kinds of value in the pool, named for their place (client, server, unplaced) and member.
KINDS = {
    "cf": clients(F32),
    "ci": clients(I32),
    "cv": clients(VECTOR),
    "cs": clients(SEQUENCE),
    "ck": clients(fc.TensorType(I32, [None])),
    "sf": server(F32),
    "si": server(I32),
    "sv": server(VECTOR),
    "uf": fc.TensorType(F32),
    "us": SEQUENCE,
}

squash = fc.tf_computation(lambda x: tf.tanh(x) + 0.5, F32)
blend = fc.tf_computation(lambda a, b: tf.sin(a) + 0.25 * b, F32, F32)
noisy = fc.tf_computation(lambda x: x + tf.random.uniform([]), F32)
branch = fc.tf_computation(lambda n: tf.cond(n % 2 == 0, lambda: n // 2, lambda: n % 7), I32)
stretch = fc.tf_computation(lambda v, x: {"v": v * tf.cos(x), "x": tf.reduce_max(v)}, VECTOR, F32)
total = fc.tf_computation(lambda data: data.reduce(0.0, lambda a, b: a + b), SEQUENCE)
entry = fc.tf_computation(lambda table, key: tf.gather(table, key), VECTOR, I32)


@fc.federated_computation(clients(F32))
def centred(values):
    mean = fc.federated_broadcast(fc.federated_mean(values))
    return fc.federated_map(lambda x, mean: x - mean, (values, mean))


def root_sum_square(values, scale):
    return fc.federated_aggregate(
        values, 0.0, lambda a, x: a + x * x, lambda a, b: a + b, lambda a: blend(a**0.5, scale)
    )


def nested(values, offset):
    inner = fc.federated_computation(lambda x: blend(x, offset), F32)
    return fc.federated_computation(lambda: fc.federated_map(inner, values))()


def selected(keys, table):
    return fc.federated_select(keys, fc.federated_value(1, fc.SERVER), table, entry)


def weighted(values, counts):
    return fc.federated_mean(values, fc.federated_map(lambda n: n + 1, counts))


def folded(sequences, start, scale):
    return fc.sequence_reduce(sequences, start, lambda a, x: blend(a * scale, x))


def on(function):
    return lambda *args: fc.federated_map(function, args if len(args) > 1 else args[0])


# Each step: the kinds that it takes, the kind that it gives, and what it does.
STEPS = [
    ("cf", "cf", on(squash)),
    ("cf", "cf", on(noisy)),
    ("sf", "sf", on(noisy)),
    ("ci", "ci", on(branch)),
    ("cf cf", "cf", on(blend)),
    ("sf sf", "sf", on(blend)),
    ("cf ci", "cf", on(lambda x, n: fc.arrays.where(n > 2, x, -x) / (n + 1))),
    ("cv cf", "cv", lambda v, x: fc.federated_map(stretch, fc.federated_zip([v, x])).v),
    ("sv sf", "sf", lambda v, x: fc.federated_map(stretch, (v, x))["x"]),
    ("cf uf", "cf", lambda x, u: fc.federated_map(lambda x: x * u, x)),
    ("cf uf", "cf", nested),
    ("cf", "cf", centred),
    ("cf", "cf", lambda x: centred(fc.federated_map(squash, centred(x)))),
    ("sf", "cf", fc.federated_broadcast),
    ("sv", "cv", fc.federated_broadcast),
    ("uf", "cf", lambda u: fc.federated_value(u, fc.CLIENTS)),
    ("us", "cs", lambda u: fc.federated_value(u, fc.CLIENTS)),
    ("uf", "sf", lambda u: fc.federated_value(u, fc.SERVER)),
    ("uf", "cf", lambda u: fc.federated_eval(lambda: noisy(u), fc.CLIENTS)),
    ("cf", "sf", fc.federated_sum),
    ("cv", "sv", fc.federated_mean),
    ("cf ci", "sf", weighted),
    ("cv", "sv", fc.federated_min),
    ("cf", "sf", fc.federated_max),
    ("ci", "si", lambda n: fc.federated_secure_sum(n, 100)),
    ("ci", "si", lambda n: fc.federated_secure_sum_bitwidth(n, 7)),
    ("cf uf", "sf", root_sum_square),
    ("cf", "sf", lambda x: fc.federated_reduce(x, 0.0, blend)),
    ("ck sv", "cs", selected),
    ("cs", "cs", lambda s: fc.sequence_map(noisy, s)),
    ("cs uf", "cs", lambda s, u: fc.sequence_map(lambda x: x - u, s)),
    ("cs", "cf", fc.sequence_sum),
    ("cs", "cf", on(total)),
    ("cs", "ci", fc.sequence_length),
    ("cs cf uf", "cf", folded),
    ("us", "us", lambda s: fc.sequence_map(squash, s)),
    ("us uf", "uf", lambda s, u: fc.sequence_reduce(s, u, blend)),
    ("uf uf", "uf", lambda a, b: (a - b) / (1 + abs(b))),
]


def grow(seed, length=12, wrong_at=None):
    """A program. At the step `wrong_at`, a value that is placed elsewhere is swapped in."""

    def program(*arguments):
        rng = random.Random(seed)
        pool = {kind: [value] for kind, value in zip(KINDS, arguments, strict=True)}
        for number in range(length):
            takes, gives, step = rng.choice(STEPS)
            operands = [rng.choice(pool[kind][-2:]) for kind in takes.split()]
            if number == wrong_at:
                operands[0] = pool["ck" if takes[0] != "c" else "us"][0]
                if takes[:2] == "cs":
                    operands[0] = pool["sv"][0]
            pool[gives].append(step(*operands))
        return [value for values in pool.values() for value in values[1:][-2:]]

    return fc.federated_computation(program, *KINDS.values())


def arguments(seed, count):
    """Values for a program's parameters, with `count` clients."""
    rng = np.random.default_rng(seed)
    floats = functools.partial(rng.uniform, -1, 1)
    makers = {
        "f": floats,
        "i": lambda: rng.integers(6),
        "v": lambda: floats(2),
        "s": lambda: list(floats(rng.integers(4))),
        "k": lambda: rng.integers(2, size=rng.integers(4)),
    }
    return [
        [makers[member]() for _ in range(count)] if place == "c" else makers[member]()
        for place, member in KINDS
    ]
