"""A generator that a function closes over gives each client its own numbers, in any worker."""

import functools
import random

import numpy as np
import pytest
from engine.helpers import I32, call_on, mapped

import fedcontract as fc


def spawned(generator):
    return lambda: generator.spawn(1)[0].random()


def assert_distinct_and_repeatable(function, warm):
    program = mapped(fc.python_computation(function, I32, result=np.float64))
    first, again, other = (
        call_on(warm[workers], program, range(12), seed=seed)
        for workers, seed in [(1, 1), (4, 1), (4, 2)]
    )
    assert first == again
    assert len({*first, *other}) == 24


@pytest.mark.parametrize(
    "draw",
    [
        np.random.default_rng(0).random,
        spawned(np.random.default_rng(0)),
        np.random.Generator(np.random.Philox(0)).random,
        np.random.RandomState(0).rand,
        np.random.RandomState(np.random.PCG64(0)).rand,
        random.Random(0).random,
        np.random.normal,
        random.random,
    ],
    ids=["numpy", "spawn", "philox", "legacy", "mixed", "python", "numpy's own", "python's own"],
)
def test_a_captured_generator(draw, warm):
    assert_distinct_and_repeatable(lambda _: draw(), warm)


def test_a_generator_of_an_imported_module(warm, tmp_path, monkeypatch):
    (tmp_path / "noisy_clients.py").write_text(
        "import random\ngenerator = random.Random(0)\ndef draw(_): return generator.random()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert_distinct_and_repeatable(__import__("noisy_clients").draw, warm)


def test_a_cached_function_loads_the_same_in_every_worker(warm):
    generator = np.random.default_rng(0)
    load = functools.cache(lambda: generator.random())
    leaf = fc.python_computation(
        lambda _: (load(), generator.random()), I32, result=[np.float64] * 2
    )
    loaded, drawn = zip(*call_on(warm[4], mapped(leaf), range(12)), strict=True)
    assert set(loaded) == {np.random.default_rng(0).random()}
    assert len(set(drawn)) == 12
