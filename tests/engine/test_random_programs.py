"""Random programs mean the same wherever they run, and spoilt ones are refused."""

import random

import numpy as np
import pytest
from engine import programs
from engine.helpers import assert_same, edited, reloaded, run_on, saved

import fedcontract as fc
from fedcontract.framework import FormatError, LocalExecutor, ReferenceExecutor


@pytest.mark.parametrize("seed", range(24))
def test_executors_and_files_agree(seed):
    program = programs.grow(seed)
    loaded = reloaded(program)
    assert saved(loaded) == saved(program)
    for count in (0, 1 + seed % 4, 17):
        arguments = programs.arguments(seed, count)
        expected = run_on(ReferenceExecutor(), program, *arguments)
        assert_same(run_on(LocalExecutor(), program, *arguments), expected, 1e-4)
        assert_same(run_on(LocalExecutor(fuse=False), loaded, *arguments), expected, 1e-4)


@pytest.mark.parametrize("seed", range(100))
def test_a_misplaced_operand_is_refused_when_traced(seed):
    with pytest.raises(TypeError, match=r"^Expected type"):
        programs.grow(seed, wrong_at=seed % 12)


@pytest.mark.parametrize("seed", range(20))
def test_a_file_whose_operand_was_swapped_for_the_whole_argument_is_refused(seed):
    def spoil(module):
        nodes = module.functions[-1].program.nodes
        node = random.Random(seed).choice([x for x in nodes if x.HasField("intrinsic")])
        node.inputs[-1] = 0

    with pytest.raises(FormatError, match="invalid computation: Expected type"):
        fc.framework.deserialize_computation(edited(programs.grow(seed), spoil))


def test_a_rewired_file_is_refused_or_runs_as_its_types_say():
    def rewire(module):
        nodes = module.functions[-1].program.nodes
        node = rng.choice([x for x in nodes if x.inputs])
        node.inputs[rng.randrange(len(node.inputs))] = rng.randrange(len(nodes))

    rng, refused = random.Random(0), 0
    for seed in range(60):
        try:
            program = fc.framework.deserialize_computation(edited(programs.grow(seed, 4), rewire))
        except FormatError:
            refused += 1
            continue
        arguments = programs.arguments(seed, 2)
        expected = run_on(ReferenceExecutor(), program, *arguments)
        assert_same(run_on(LocalExecutor(fuse=False), program, *arguments), expected, 1e-4)
    assert 40 < refused < 60


def test_the_programs_reach_several_stages_and_finite_results():
    grown = [programs.grow(seed) for seed in range(24)]
    assert max(len(fc.framework.compile(program).plan.stages) for program in grown) >= 3
    result = run_on(ReferenceExecutor(), grown[0], *programs.arguments(0, 3))
    assert all(np.isfinite(leaf).all() for leaf in fc.structure.flatten(result))
