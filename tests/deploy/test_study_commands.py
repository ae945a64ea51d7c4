"""Submitted studies from a shell, and on a server that is killed."""

import collections
import json
import runpy

import numpy as np
from deploy.consortium import Consortium
from deploy.support import TESTS
from safetensors.numpy import load_file

import fedcontract as fc
from fedcontract.cli import main
from fedcontract.learning.templates import LearningProcess, LearningProcessOutputWithClients


def test_the_commands_take_a_study_from_submission_to_deletion(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Consortium(tmp_path) as here:

        def command(name, *more, status=0):
            line = ["", name, here.server.address, "--credentials", str(here.analyst("ann")), *more]
            assert main._run(main._parse(line)) == status
            printed = capsys.readouterr()
            return printed.err if status else printed.out

        here.enrol({"north": 1, "south": 10})
        here.authority.issue_client("west")
        assert command("list") == "There is no study.\n"
        study = command(
            "submit", "deploy.contracts:ledger", "--rounds", "2", "--name", "sum"
        ).strip()
        assert command("stop", "sum") == (
            "The study is stopped, with 0 of 2 rounds done: It was stopped by the analyst 'ann'.\n"
        )
        here.authority.revoke("west")
        command("resume", study)
        assert command("follow", "sum", "--after", "1").splitlines()[-2:] == [
            "Round 2: clients 2, failed 0",
            "The study is finished, with 2 of 2 rounds done.",
        ]
        assert f"{study}  sum   ann      finished  2 of 2" in command("list")
        assert json.loads(command("list", "--json"))[0]["metrics"]["added"] == 22
        assert command("fetch", "sum") == "The model of round 2 is in model.safetensors\n"
        command("fetch", "sum", "--round", "1", "--output", "first")
        assert [load_file(f"{x}.safetensors")["weights"] for x in ("first", "model")] == [11, 33]
        assert "ends in .safetensors" in command("fetch", "sum", "--output", "a.h5", status=1)
        command("delete", "sum")
        assert "There is no study 'sum'" in command("follow", "sum", status=1)
        here.enrol({"east": 100}, policy=fc.audit.Policy(max_rounds=0))
        refused = "deploy.contracts:ledger", "--rounds", "1", "--quorum", "1", "--follow"
        assert "has failed after round 0" in command("submit", *refused, status=1)
        endless = "deploy.contracts:ledger", "--rounds", str(10**9)
        assert "max_stored_bytes" in command("submit", *endless, status=1)


def tally():
    """Adds up each site's doses times the number of rounds that the site has been in."""
    rows = fc.FederatedType(fc.SequenceType({"dose": np.int64}), fc.CLIENTS)
    own, shared = (fc.FederatedType(np.int64, place) for place in (fc.CLIENTS, fc.SERVER))

    def on_site(rows, count):
        return count * fc.sequence_reduce(rows, np.int64(0), lambda total, row: total + row.dose)

    @fc.federated_computation(shared, rows, own)
    def next_round(state, data, counts):
        counts = fc.federated_map(lambda count: count + 1, counts)
        added = fc.federated_sum(fc.federated_map(on_site, (data, counts)))
        metrics = fc.federated_zip(collections.OrderedDict(added=added))
        state = fc.federated_map(lambda a, b: a + b, (state, added))
        return LearningProcessOutputWithClients(state, metrics, counts, ())

    return LearningProcess(
        fc.federated_computation(lambda: fc.federated_value(np.int64(0), fc.SERVER)),
        next_round,
        fc.federated_computation(lambda state: state, np.int64),
        fc.federated_computation(lambda state, weights: weights, np.int64, np.int64),
        initialize_client_fn=fc.federated_computation(lambda: np.int64(0)),
    )


def test_two_studies_come_through_a_kill_of_their_server_unchanged(tmp_path):
    trial = runpy.run_path(str(TESTS.parent / "benchmarks/server_kills.py"))
    # On a busy machine, a short study may have ended before the kill falls.
    for rounds in (15, 100, 1000):
        whole = {"process": tally(), "rounds": rounds}
        trainings = [whole, whole | {"clients_per_round": 3}]
        verdicts, during = trial["run"](tmp_path / str(rounds), trainings, 1, seed=1)
        assert all(verdicts)
        if during:
            break
    assert during == 1
