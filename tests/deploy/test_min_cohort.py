"""A client's value is in no unmasked sum of fewer clients than its `min_cohort`."""

import numpy as np
import pytest
from deploy.contracts import clients
from deploy.support import events, tampering

import fedcontract as fc
from fedcontract.deploy.secure import graph
from fedcontract.deploy.serving import secure_sums
from fedcontract.deploy.serving.secure_sums import Coordinator

STRICT = 1000


@fc.federated_computation(clients(np.int64))
def total(numbers):
    return fc.federated_secure_sum(numbers, STRICT)


@pytest.fixture(params=["complete", "sparse"])
def each_graph(request, monkeypatch):
    """A graph is sparse by itself only from 80 clients, which take too long."""
    if request.param == "sparse":
        monkeypatch.setattr(graph, "shape_for", lambda _: graph.Shape(degree=6, threshold=4))


def cohort(federation, size, *, failing, min_cohort, **options):
    """One strict client, and others that have 1 or else fail in their work."""
    federation.serve(quorum=0.1)
    federation.join({"strict": STRICT}, policy=fc.audit.Policy(min_cohort=min_cohort), **options)
    federation.join({str(n): -1 if n < failing else 1 for n in range(size - 1)})
    return federation.server.clients


@pytest.mark.parametrize("failing", [0, 2])
def test_just_enough_survivors_give_the_sum(federation, each_graph, failing):
    assert total(cohort(federation, 10 + failing, failing=failing, min_cohort=10)) == STRICT + 9


def test_with_too_few_the_others_start_again_before_any_share_is_given(
    federation, each_graph, tmp_path
):
    handles = cohort(federation, 10, failing=2, min_cohort=10, work_dir=tmp_path)
    assert total(handles) == 7
    assert handles.attendance().failures["strict"].__cause__.rule == "min_cohort"
    assert [x["step"] for x in events(tmp_path, "sent")] == ["advertise", "share", "work"]
    assert not events(tmp_path, "refused")  # It was never asked.


def test_neighbours_that_give_all_their_shares_cannot_unmask_it(
    federation, each_graph, monkeypatch
):
    monkeypatch.setattr(Coordinator, "_check_min_cohorts", lambda *_: None)
    monkeypatch.setattr(secure_sums, "rule_of", lambda _: None)
    with pytest.raises(fc.deploy.QuorumError, match="Too few sound shares") as caught:
        total(cohort(federation, 10, failing=2, min_cohort=10))
    assert caught.value.failures["strict"].__cause__.rule == "min_cohort"


def test_a_client_that_only_refuses_at_the_last_step_is_heeded_too(federation, monkeypatch):
    monkeypatch.setattr(Coordinator, "_check_min_cohorts", lambda *_: None)
    monkeypatch.setattr(graph, "guards_seed", lambda *_: False)
    with pytest.raises(fc.deploy.QuorumError, match="refuses to be in a sum of only 3"):
        total(cohort(federation, 4, failing=1, min_cohort=4))


def test_enough_neighbours_stand_in_for_it_at_the_last_step(federation, monkeypatch):
    tampering(monkeypatch, "strict", "unmask", lambda task: task.ClearField("sum"))
    assert total(cohort(federation, 11, failing=0, min_cohort=10)) == STRICT + 10


@pytest.mark.parametrize(("least", "expected"), [(3, STRICT + 3), (4, 3)])
def test_a_server_that_knows_nothing_of_it_is_refused_only_where_that_matters(
    federation, monkeypatch, least, expected
):
    tampering(monkeypatch, "strict", "share", lambda task: task.ClearField("knows_min_cohort"))
    assert total(cohort(federation, 4, failing=0, min_cohort=least)) == expected
    assert ("Upgrade the server" in str(federation.server.status())) == (least == 4)
