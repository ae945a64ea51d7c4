"""On random contracts, a proof holds for what really runs.

A contract runs on two neighbouring data sets with the same noise. The proof assumes that each noisy
sum moves by at most its clip, given the same sums before it. So the second run is checked at each
sum, and then handed the first run's result. After that, nothing that the server sees may differ.
"""

import collections
import math
import random

import numpy as np
import pytest
from engine.helpers import F32, clients, server

import fedcontract as fc
from fedcontract import arrays
from fedcontract.ir import records

CONTRACTS = 240
KEY = b"k" * 32
READINGS = fc.SequenceType(F32)
BATCHES = fc.SequenceType((F32, [None]))


class Writer:
    """Writes a client's function at random. Each has at most one step that is meant to leak."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.is_positional = False  # Coins and seeds go with a record's position.
        self.slips = self.random.choice([0, 1, 1])

    def function(self, data, income, batches, state, sent, turns):
        self.data, self.turns, self.batches, self.raw = data, turns, batches, [income, state]
        return self.value([sent], depth=3)

    def value(self, known, depth):
        """A float32 that is computed from the `known` ones."""
        if self.slips and self.random.random() < 0.25:
            self.slips -= 1
            return self.slip(known)
        if not depth:
            return self.random.choice(known)
        way = self.random.choice([self.noisy, self.noisy, self.mixed, self.loop, self.checked])
        return way(known, depth - 1)

    def noisy(self, known, depth, sequence=None, to_scalar=lambda x: x):
        offset, rate = self.value(known, depth), self.random.choice([1.0, 1.0, 0.5])
        shape = self.random.choice(["plain", "mapped", "failing", "infinite", "random", "pair"])
        self.is_positional |= rate < 1 or shape == "random"
        sequence = self.data if sequence is None else sequence
        if shape == "mapped":
            sequence = fc.sequence_map(lambda x: 3 * x + offset, sequence)

        def share(record):
            x = to_scalar(record) * 100 + offset
            if shape == "random":
                return x * arrays.random_uniform(fc.local_seed(), [])
            if shape == "failing":
                return arrays.require(x < 500, x, "Too large.")
            return arrays.exp(x) if shape == "infinite" else (x, -x) if shape == "pair" else x

        clip, multiplier = self.random.choice([0.5, 2.0]), self.random.choice([1.0, 4.0])
        total = fc.sequence_record_sum(
            sequence, share, clip=clip, noise_multiplier=multiplier, sampling_rate=rate
        )
        return total[0] - total[1] if shape == "pair" else total

    def mixed(self, known, depth):
        first = self.value(known, depth)
        second = self.value([*known, first], depth)
        return self.random.choice([first + second, first * second, arrays.maximum(first, second)])

    def loop(self, known, depth):
        turns, start = fc.sequence_range(self.random.randrange(4)), self.value(known, 0)
        if self.random.random() < 0.3:
            return fc.sequence_sum(fc.sequence_map(lambda _: self.value(known, depth), turns))
        return fc.sequence_reduce(turns, start, lambda x, _: x + self.value([*known, x], depth))

    def checked(self, known, depth):
        x = self.value(known, depth)
        return arrays.require(x > -8, x, "Too small.")

    def slip(self, known):
        data, raw, some = self.data, self.random.choice(self.raw), self.random.choice(known)

        def each_turn(turns):
            return fc.sequence_reduce(turns, some, lambda x, _: x + self.noisy(known, 0))

        return self.random.choice(
            [
                lambda: raw,
                lambda: fc.sequence_sum(data),
                lambda: arrays.max(fc.sequence_stack(data)),
                lambda: arrays.require(fc.sequence_length(data) < 6, some, "Too many."),
                lambda: fc.sequence_record_sum(data, lambda x: x, clip=1.0),
                lambda: fc.sequence_record_sum(data, lambda _: raw, clip=1, noise_multiplier=1),
                lambda: fc.sequence_reduce(fc.sequence_range(1), some, lambda *_: raw),
                lambda: self.noisy(known, 0, self.batches, lambda x: arrays.take(x, 0) - 5),
                lambda: each_turn(self.turns),
                lambda: each_turn(data),
            ]
        )()


def contract_of(writer):
    types = clients(READINGS), clients(F32), clients(BATCHES), clients(F32)

    @fc.federated_computation(*types, server(F32), server(READINGS))
    def contract(data, income, batches, client_states, sent, turns):
        seen = []
        for _ in range(writer.random.choice([1, 1, 2])):
            down = fc.federated_broadcast(sent), fc.federated_broadcast(turns)
            own = fc.federated_map(writer.function, (data, income, batches, client_states, *down))
            sent = writer.random.choice([fc.federated_sum, fc.federated_max])(own)
            seen.append(sent)
        return {"seen": seen, "client_states": client_states}

    return contract


def seen_by_the_server(contract, readings):
    """All that a client holds depends on its readings. A failure counts as a result."""
    readings = np.asarray(readings, F32)
    batches = [readings[at : at + 2] for at in range(0, len(readings), 2)]
    own = [list(readings)], [readings.sum()], [batches], [F32(len(readings))]
    context = fc.framework.ExecutionContext(fc.framework.LocalExecutor(), seed=0, noise_key=KEY)
    with fc.framework.use_context(context):
        try:
            return [float(x).hex() for x in contract(*own, 0.5, [1.0, 2.0, 3.0])["seen"]]
        except fc.framework.ComputationError as error:
            return str(error)


Run = collections.namedtuple("Run", "key mechanism count parts")


class Sums:
    """Watches the noisy sums of a run. Given those of an earlier run, it returns their results."""

    def __init__(self, earlier=None):
        self.earlier, self.runs, self.moves = earlier, [], []

    def __call__(self, sequence, function, tensors, mechanism, key, *rest, real=records.record_sum):
        parts = real(sequence, function, tensors, mechanism, key, *rest)
        if not mechanism.is_noisy:
            return parts
        self.runs.append(Run(key, mechanism, sum(1 for _ in sequence), parts))
        if self.earlier is None or len(self.runs) > len(self.earlier):
            return parts
        before = self.earlier[len(self.runs) - 1].parts
        self.moves.append(math.dist(map(float, parts), map(float, before)) / mechanism.clip)
        return before


def watched(monkeypatch, contract, readings, earlier=None):
    monkeypatch.setattr(records, "record_sum", sums := Sums(earlier))
    return seen_by_the_server(contract, readings), sums


def test_no_random_contract_tells_more_than_its_proof_assumes(monkeypatch):
    proved, moves = 0, []
    for seed in range(CONTRACTS):
        contract = contract_of(writer := Writer(seed))
        report = fc.audit.report(contract)
        if report.proof.leak:
            continue
        proved += bool(report.proof.noisy_sums)
        readings = np.random.default_rng(seed).permutation([-9, -1, 0.001, 2, 7, 9])
        seen, first = watched(monkeypatch, contract, readings)
        assert len({run.key for run in first.runs}) == len(first.runs), seed
        kinds = [(x.mechanism.sampling_rate, x.mechanism.noise_multiplier) for x in first.runs]
        ran, counted = collections.Counter(kinds), collections.Counter(report.proof.noisy_sums)
        assert ran <= counted if isinstance(seen, str) else ran == counted, seed
        for neighbour in [readings[:-1]] + [readings[1:]] * (not writer.is_positional):
            also_seen, second = watched(monkeypatch, contract, neighbour, first.runs)
            assert also_seen == seen and len(second.runs) == len(first.runs), seed
            assert max(second.moves, default=0) <= 1 + 1e-4, seed
            moves += second.moves
    assert CONTRACTS / 4 < proved < CONTRACTS * 3 / 4
    assert max(moves) == pytest.approx(1, abs=1e-4)
