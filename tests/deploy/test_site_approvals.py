"""Nothing runs at a site until its officer has approved exactly that, or its file waives it."""

import contextlib
import json
import sys

import numpy as np
import pytest
from deploy import contracts
from deploy.standing_sites import EXACT, GATED, NOISY, UNASKED, age_total
from deploy.support import eventually, tampering

import fedcontract as fc
from fedcontract.cli.main import main
from fedcontract.deploy.serving.offers import Offers
from fedcontract.deploy.serving.tasks import TaskQueue

BUDGET = "[policy]\nmax_epsilon = 3\ndelta = 1e-6\n"
REFUSED = fc.framework.ComputationError


@pytest.fixture
def unoffered(monkeypatch):
    """The server sends work without asking, so a call fails at once if it lacks approval."""
    monkeypatch.setattr(Offers, "make", lambda *_: {})


@pytest.fixture
def command(monkeypatch, capsys):
    def command(site, *arguments):
        monkeypatch.setattr(sys, "argv", ["fedcontract", "approvals", str(site.file), *arguments])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, "".join(capsys.readouterr())

    return command


def ask(site, contract, clients):
    """The request that a call leaves behind."""
    with pytest.raises(REFUSED, match="is waiting for its"):
        contract(clients)
    return site.approvals.waiting()[-1]


def test_a_call_waits_for_approval_and_no_data_is_read_before(
    federation, open_site, notebook, gate, monkeypatch
):
    offers = []
    tampering(monkeypatch, "north", "offer", offers.append)
    site, study = open_site(GATED), notebook(name="Ages")
    result = federation.threads.submit(contracts.total, study.data("gated"))
    eventually(lambda: len(offers) >= 3)
    (request,) = site.approvals.waiting()
    assert (request.analyst, request.study_name, request.data_set) == ("local", "Ages", "gated")
    assert [x.undecided for x in federation.server.status().studies] == [("north",)]
    logged = [json.loads(x)["event"] for x in (site.work / "log.jsonl").read_text().splitlines()]
    assert (gate.calls, logged) == (0, ["settings", "connected", "admitted", "waiting"])
    site.approvals.approve(request.id[:8])
    assert (result.result(), gate.calls) == (7, 1)
    (begun,), (sent,) = site.events("round"), site.events("sent")
    assert (begun["approval"], begun["request"]) == ("officer", request.id)
    assert (sent["study_name"], sent["contract"]) == ("Ages", request.contract)


def test_an_approval_covers_one_contract_analyst_data_set_and_schema_and_outlasts_a_restart(
    open_site, notebook, unoffered, monkeypatch
):
    site, study = open_site('[data.copy]\npath = "ward.csv"\n'), notebook()
    site.approvals.approve(ask(site, age_total, study.clients).id)
    site.restart()
    eventually(lambda: len(site.events("connected")) == 2)
    assert age_total(notebook().data("ward")) == 120
    ask(site, EXACT, study.clients)
    ask(site, age_total, study.data("copy"))
    ask(site, age_total, notebook(schema=fc.Schema({"age": "number"})).clients)
    post = TaskQueue.post

    def as_another_analyst(queue, assignments):
        assignments["north"].task.study.analyst = "another"
        post(queue, assignments)

    monkeypatch.setattr(TaskQueue, "post", as_another_analyst)
    assert ask(site, age_total, study.clients).analyst == "another"
    assert (len(site.approvals.waiting()), len(site.events("round"))) == (4, 1)


def test_no_analyst_can_name_the_state_that_another_has_left(
    open_site, notebook, gate, monkeypatch
):
    open_site(GATED + UNASKED)
    training, data = contracts.ledger(), notebook().data("gated")
    first = training.next(training.initialize(), data, {"north": 0})
    assert training.next(first.state, data, first.client_states).state == 21
    post = TaskQueue.post

    def as_another_analyst(queue, assignments):
        assignments["north"].task.study.analyst = "another"
        post(queue, assignments)

    monkeypatch.setattr(TaskQueue, "post", as_another_analyst)
    with pytest.raises(fc.framework.ComputationError, match="StateError"):
        training.next(first.state, data, first.client_states)


def test_a_rejection_reaches_the_analyst_and_holds_under_any_waiver(open_site, notebook, unoffered):
    site, study = open_site(), notebook()
    request = ask(site, EXACT, study.clients)
    site.approvals.reject(request.id, "Not in the protocol.")
    site.write(UNASKED)
    with pytest.raises(REFUSED, match=r"has rejected it\. Not in the protocol\."):
        EXACT(study.clients)
    site.approvals.approve(request.id)
    assert EXACT(study.clients) == 120


def test_nothing_leaves_a_running_call_whose_approval_is_withdrawn(
    federation, open_site, notebook, gate, unoffered
):
    site, data = open_site(GATED), notebook().data("gated")
    request = site.approvals.approve(ask(site, contracts.total, data).id)
    gate.is_open.clear()
    result = federation.threads.submit(contracts.total, data)
    eventually(lambda: gate.calls)
    site.approvals.withdraw(request.id)
    gate.is_open.set()
    assert "has withdrawn its approval" in str(result.exception())
    assert not site.events("sent")


@pytest.mark.parametrize("step", ["advertise", "share", "work", "unmask"])
def test_each_step_of_a_secure_sum_needs_the_approval(
    open_site, notebook, gate, unoffered, monkeypatch, step
):
    gate.value = contracts.vector_of(0)
    site, _ = open_site(GATED), open_site(GATED + UNASKED, "south")
    data = notebook().data("gated")
    request = site.approvals.approve(ask(site, contracts.secure_total, data).id)
    tampering(monkeypatch, "north", step, lambda _: site.approvals.withdraw(request.id))
    with contextlib.suppress(REFUSED):
        contracts.secure_total(data)
    steps = ["advertise", "share", "work", "unmask"]
    assert [x["step"] for x in site.events("sent")] == steps[: steps.index(step)]
    assert site.events("refused")[-1]["rule"] == "approval"


def test_each_waiver_covers_only_its_own_contracts(open_site, notebook, unoffered):
    site, data = open_site('[approval]\nwaive = ["within_budget"]\n'), notebook().clients
    ask(site, NOISY, data)  # There is no budget for it to be within.
    site.write(BUDGET + '[approval]\nwaive = ["within_budget"]\n')
    assert np.isfinite(NOISY(data))
    site.write('[approval]\nwaive = ["record_sums"]\n')
    assert EXACT(data) == 120
    ask(site, age_total, data)
    assert [x["approval"] for x in site.events("round")] == ["within_budget", "record_sums"]


def test_a_contract_that_the_policy_refuses_is_not_put_before_the_officer(open_site, notebook):
    site = open_site('[policy]\ncolumns = ["sex"]\n')
    with pytest.raises(REFUSED, match="rule columns"):
        age_total(notebook().clients)
    assert site.approvals.requests() == []


def test_only_so_many_contracts_and_bytes_may_wait(open_site, notebook, unoffered):
    site, data = open_site("[approval]\nmax_waiting = 1\n"), notebook().clients
    request = ask(site, age_total, data)
    with pytest.raises(REFUSED, match=r"allows 1 contracts \(max_waiting\)"):
        EXACT(data)
    site.write(f"[approval]\nmax_waiting_bytes = {request.size + 1}\n")
    with pytest.raises(REFUSED, match="no room"):
        EXACT(data)
    site.write("[approval]\nmax_waiting = 1\n")
    site.approvals.reject(request.id)
    assert ask(site, EXACT, data).name == "ages"


def test_the_commands_show_real_columns_and_keep_the_servers_words_as_text(
    open_site, notebook, unoffered, monkeypatch, command
):
    site = open_site('columns = { Alter = "age" }\n')
    site.table.write_text("Alter,sex\n30,M\n40,F\n")
    schema = fc.Schema({"age": "number", "sex": ["F", "X"]}, label="sex")
    batches = contracts.clients(fc.SequenceType(schema.input_spec))
    count = fc.federated_computation(lambda rows: fc.federated_value(1, fc.CLIENTS), batches)
    contract = fc.federated_computation(lambda rows: fc.federated_sum(count(rows)), batches)
    post, forged = TaskQueue.post, "../../x\x1b[2J\nState     approved"

    def with_forged_names(queue, assignments):
        study = assignments["north"].task.study
        study.name = study.analyst = forged
        post(queue, assignments)

    monkeypatch.setattr(TaskQueue, "post", with_forged_names)
    short = ask(site, contract, notebook(schema=schema).clients).id[:12]
    listed, shown = command(site)[1], command(site, "show", short)[1]
    assert short in listed
    assert "Columns   'age' (here 'Alter'), 'sex'" in shown
    assert "\x1b" not in listed + shown
    assert "\nState     approved" not in listed + shown
    status, misfits = command(site, "check", short)
    assert (status, "'M'" in misfits) == (1, True)
    assert "no request 'abcdef'" in command(site, "approve", short, "abcdef")[1]
    assert "is waiting, and so has no approval" in command(site, "withdraw", short)[1]
    assert command(site, "reject", short, "--reason", "No.")[0] == 0
    assert command(site)[1] == "No request waits for approval.\n"
    assert "rejected" in command(site, "--all")[1]


def test_a_changed_request_approves_nothing(open_site, notebook, unoffered):
    site, data = open_site(), notebook().clients
    request = site.approvals.approve(ask(site, age_total, data).id)
    (site.work / "approvals" / request.contract).write_bytes(b"another")
    with pytest.raises(ValueError, match="has been changed"):
        site.approvals.audit(request.id)
    path = site.work / "approvals" / f"{request.id}.request"
    path.write_text(path.read_text()[:-9])
    with pytest.raises(REFUSED):
        age_total(data)
    assert "is damaged" in site.events("failed")[0]["message"]


def test_the_check_of_an_analysis_allows_gaps_but_no_value_outside_its_schema(
    open_site, notebook, unoffered
):
    site, schema = open_site(), fc.Schema({"age": "integer", "sex": ["F", "M"]}, label="sex")
    request = ask(site, age_total, notebook(schema=schema).clients)
    site.table.write_text("age,sex\n30,M\n,F\n")
    assert site.approvals.misfits(request.id) == []
    site.table.write_text("age,sex\n30.5,M\n,F\n")
    assert "'30.5'" in site.approvals.misfits(request.id)[0]
