"""A site keeps every state that a study may still need, and few others."""

import copy
import gc
import shutil
from pathlib import Path

import numpy as np
import pytest
from deploy import contracts
from deploy.contracts import clients

import fedcontract as fc
from fedcontract.executors.remote import Remote

PROCESS = contracts.ledger()
MANY = 12  # More than a study keeps.


@pytest.fixture(params=["folder", "memory"])
def work_dir(request, tmp_path):
    return tmp_path / "site" if request.param == "folder" else None


@pytest.fixture
def site(federation, work_dir):
    federation.serve()
    return federation.join({"a": 1}, work_dir=work_dir)


def advanced(site, states, rounds=1):
    for _ in range(rounds):
        states = PROCESS.next(0, site, states).client_states
    return states


def count_in(site, states):
    return PROCESS.next(0, site, states).state - 1


def train(federation, rounds, **options):
    clients = federation.server.clients
    return fc.simulation.train(PROCESS, clients, rounds=rounds, progress=False, **options)


def assert_few_files(work_dir, most):
    assert work_dir is None or len(list(work_dir.glob("states/*"))) <= most


def test_a_second_study_leaves_the_first_ones_state(federation, site, work_dir, tmp_path):
    train(federation, 3, checkpoint_dir=tmp_path / "first")
    train(federation, MANY, checkpoint_dir=tmp_path / "second")
    assert_few_files(work_dir, 3 + 8)
    assert train(federation, 4, checkpoint_dir=tmp_path / "first").state == 1 + 2 + 3 + 4


def test_studies_that_take_turns_keep_their_states(site):
    studies = [{"a": 100 * number} for number in range(MANY)]
    for _ in range(2):
        studies = [advanced(site, states) for states in studies]
    assert [count_in(site, states) for states in studies] == [100 * x + 2 for x in range(MANY)]


def test_a_branch_leaves_the_state_that_it_began_from(site, work_dir):
    trunk = copy.deepcopy(advanced(site, {"a": 0}, 2))
    branch = advanced(site, trunk, MANY)
    assert_few_files(work_dir, 1 + 8)
    assert (count_in(site, trunk), count_in(site, branch)) == (2, 2 + MANY)


def test_a_branch_leaves_the_state_that_only_a_checkpoint_names(federation, site, tmp_path):
    states = train(federation, 2, checkpoint_dir=tmp_path / "trunk").client_states
    for _ in range(MANY):
        states.update(advanced(site, states))
        gc.collect(0)
    shutil.copytree(tmp_path / "trunk", tmp_path / "copy")
    train(federation, MANY, checkpoint_dir=tmp_path / "copy")
    assert train(federation, 3, checkpoint_dir=tmp_path / "trunk").state == 1 + 2 + 3


def test_a_round_that_fails_again_and_again_loses_and_leaves_nothing(federation, site, work_dir):
    @fc.federated_computation(clients(np.int64), clients(np.int64))
    def fails(numbers, client_states):
        total = fc.federated_sum(numbers)
        total = fc.federated_map(lambda x: fc.arrays.require(x < 0, x, "at the server"), total)
        return {"total": total, "client_states": fc.federated_map(lambda x: x + 1, client_states)}

    committed = advanced(site, {"a": 5})
    for _ in range(MANY):
        with pytest.raises(fc.framework.ComputationError, match="at the server"):
            fails(site, committed)
    assert_few_files(work_dir, 2)
    assert count_in(site, committed) == 6


def test_evaluations_lose_and_leave_nothing(site, work_dir):
    @fc.federated_computation(clients(np.int64), clients(np.int64))
    def evaluate(numbers, client_states):
        both = fc.federated_map(lambda a, b: a * b, (numbers, client_states))
        return {"total": fc.federated_sum(both), "client_states": client_states}

    trained = advanced(site, {"a": 5})
    for _ in range(MANY):
        results = [evaluate(site, states) for states in (trained, {"a": 0})]
    assert_few_files(work_dir, 2)
    assert [count_in(site, result["client_states"]) for result in results] == [6, 0]


def test_a_study_can_go_back_a_few_rounds(site):
    states = advanced(site, {"a": 0}, MANY)
    written_down = states["a"].token
    states = advanced(site, states, 7)
    assert count_in(site, {"a": Remote(written_down)}) == MANY


def test_states_from_before_ledgers_outlast_new_studies(federation, tmp_path):
    """The folder has the count 42, under this token."""
    saved = {"a": Remote("0910a636e2933b47087a2e2683059445")}
    folder = Path(__file__).with_name("saved") / "work_folder_without_ledger"
    federation.serve()
    site = federation.join({"a": 1}, work_dir=shutil.copytree(folder, tmp_path / "site"))
    advanced(site, {"a": 0}, MANY)
    assert count_in(site, advanced(site, saved, MANY)) == 42 + MANY
    assert count_in(site, saved) == 42
