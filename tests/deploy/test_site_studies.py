"""A site serves several studies at once, keeps them apart, and follows its file and its data."""

import argparse
import collections
import hashlib
import signal
import subprocess
import threading

import numpy as np
import pytest
from deploy import contracts, frozen_rounds
from deploy.standing_sites import EXACT, GATED, NOISY, UNASKED, Site, age_total
from deploy.support import eventually, tampering

import fedcontract as fc
from fedcontract.cli import budget
from fedcontract.deploy import file_versions
from fedcontract.deploy.participation import ledger, study_queues
from fedcontract.deploy.site import running, sources

REFUSED = fc.framework.ComputationError
ONE_NOISY_SUM = "[policy]\nmax_epsilon = 1\ndelta = 1e-6\n"


def test_a_query_passes_a_study_that_is_at_work(federation, open_site, notebook, gate):
    open_site(GATED + UNASKED)
    gate.is_open.clear()
    slow = federation.threads.submit(contracts.total, notebook().data("gated"))
    eventually(lambda: gate.calls)
    assert (age_total(notebook().clients), slow.done()) == (120, False)
    gate.is_open.set()
    assert slow.result() == 7


def test_interleaved_studies_keep_their_own_rounds_and_secure_sums(
    federation, open_site, notebook, gate
):
    gate.value = vector = contracts.vector_of(0)
    for name in ("north", "south"):
        open_site(GATED + UNASKED, name)
    studies = [notebook().data("gated") for _ in range(4)]
    for total in federation.threads.map(contracts.secure_total, studies * 2):
        np.testing.assert_array_equal(total, 2 * vector)


@pytest.mark.parametrize("in_memory", [False, True])
def test_threads_lose_nothing_of_the_ledger(federation, tmp_path, in_memory):
    record = ledger.Ledger(None if in_memory else tmp_path / "ledger.json")
    record.create(tmp_path / "log.jsonl")

    def spend(_):
        with record.spending() as spent:
            before = spent.rounds
            threading.Event().wait(0.002)
            spent.rounds = before + 1

    list(federation.threads.map(spend, range(8)))
    assert record.read().rounds == 8


def test_only_one_of_several_studies_gets_the_last_of_a_budget(
    federation, open_site, notebook, capsys
):
    site = open_site(UNASKED + ONE_NOISY_SUM)
    calls = [federation.threads.submit(NOISY, x) for x in [notebook().clients for _ in range(4)]]
    assert [call.exception() for call in calls].count(None) == 1
    assert [x["rule"] for x in site.events("refused")] == ["max_epsilon"] * 3
    budget.run(argparse.Namespace(folder=site.file, policy=None, json=False))
    assert "sampling rate of 1: 1\n" in capsys.readouterr().out


def test_a_study_finds_no_frozen_values_but_its_own_and_loses_them_when_crowded_out(
    federation, open_site, notebook, gate, monkeypatch
):
    gate.value, training = np.float32(1), frozen_rounds.process()
    monkeypatch.setattr(study_queues, "MOST_STUDIES", 2)
    tampering(monkeypatch, "north", "work", lambda work: setattr(work, "server", "the same"))
    site, studies = open_site(GATED + UNASKED), [notebook() for _ in range(3)]

    def copies_sent(study):
        before = federation.server.status().bytes_down
        training.next(frozen_rounds.first(), study.data("gated"))
        return (federation.server.status().bytes_down - before) // frozen_rounds.TABLE.nbytes

    assert [copies_sent(studies[n]) for n in (0, 1, 0, 1, 2, 1, 0)] == [1, 1, 0, 0, 1, 0, 1]
    studies[0].close()
    assert eventually(lambda: site.events("closed"))[0]["study"] == site.events("sent")[0]["study"]


def test_a_site_keeps_what_it_ran_and_the_final_model_of_a_study_that_it_worked_for(
    federation, open_site, notebook, tmp_path
):
    site, model = open_site(UNASKED), tmp_path / "model.safetensors"
    model.write_bytes(b"weights")
    age_total(notebook(name="worked").clients)
    notebook(name="idle")
    for study in federation.server._pool.studies.values():
        study.hand_over(model, 5, ["north"])
    (kept,), (begun,) = site.events("kept"), site.events("round")
    assert (kept["study_name"], (site.work / kept["file"]).read_bytes()) == ("worked", b"weights")
    (contract,) = site.work.glob("archive/contracts/*")
    assert hashlib.sha256(contract.read_bytes()).hexdigest() == begun["contract"]


def test_a_study_chooses_the_data_set_and_reads_it_under_its_schema(open_site, notebook):
    site = open_site()
    (site.folder / "other.csv").write_text("Alter;Geschlecht\n1,5;m\n2,5;w\n3,5;m\n")
    site.write(
        '[data.held-out]\npath = "other.csv"\nreader = { decimal = "," }\n'
        'columns = { Alter = "age", Geschlecht = "sex" }\nspellings.sex = { m = "M", w = "F" }\n'
        + UNASKED
    )
    schema = fc.Schema({"sex": ["F", "M"], "age": "number"}, label="age")
    batches = fc.SequenceType(schema.input_spec)

    def per_batch(batch):
        x, y = batch
        return fc.arrays.sum(x, axis=0), fc.arrays.sum(y), np.float32(1)

    own = fc.federated_computation(
        lambda x: fc.sequence_sum(fc.sequence_map(per_batch, x)), batches
    )
    totals = fc.federated_computation(
        lambda rows: fc.federated_sum(fc.federated_map(own, rows)), contracts.clients(batches)
    )
    study = notebook(schema=schema)
    sexes, ages, count = totals(study.data("held-out").in_batches(2, shuffle=False))
    assert (sexes.tolist(), ages, count) == ([1, 2], 7.5, 2)
    assert site.events("round")[0]["own_columns"] == {"age": "Alter", "sex": "Geschlecht"}
    with pytest.raises(REFUSED, match=r"no data set 'test'. It has \['held-out', 'ward'\]"):
        totals(study.data("test"))


def test_a_new_data_file_is_for_new_studies_and_an_open_one_keeps_its_version(open_site, notebook):
    site, earlier = open_site(UNASKED), notebook()
    assert age_total(earlier.clients) == 120
    site.table.write_text("age\n1\n2\n3\n")
    assert [age_total(notebook().clients), EXACT(earlier.clients)] == [6, 120]


def test_a_copy_that_stalls_between_rows_is_waited_for(open_site, notebook, monkeypatch):
    site, rest = open_site(UNASKED), ["2\n", "3\n"]

    def stalled_for(_, seconds):
        if seconds == 15 and rest:
            site.table.write_text(site.table.read_text() + rest.pop())

    monkeypatch.setattr(sources, "_QUIET_SECONDS", 15)
    monkeypatch.setattr(file_versions, "_wait_until_old", stalled_for)
    site.table.write_text("age\n1\n")
    assert age_total(notebook().clients) == 6


def test_a_study_is_told_if_a_restart_has_changed_its_data(open_site, notebook):
    def restart(table):
        site.table.write_text(table)
        connections = len(site.events("connected"))
        site.restart()
        eventually(lambda: len(site.events("connected")) > connections)

    site, study = open_site(UNASKED), notebook()
    assert age_total(study.clients) == 120
    restart(site.table.read_text())
    assert age_total(study.clients) == 120
    restart("age\n1\n2\n3\n")
    with pytest.raises(REFUSED, match="other data than the study read before"):
        age_total(study.clients)
    assert age_total(study.clients) == 6
    study.close()
    eventually(lambda: not list(site.work.glob("archive/studies/*.*")))


@pytest.mark.parametrize("rules", ["", "max_epsilon = 1e6\ndelta = 1e-6\n"])
def test_a_column_that_is_named_but_not_read_decides_nothing(open_site, notebook, rules):
    site = open_site(f'columns = {{ CD4 = "cd4" }}\n{UNASKED}[policy]\ncolumns = ["age"]\n{rules}')
    site.table.write_text("age,CD4\n30,100\n40,900\n50,\n")

    @fc.federated_computation(
        contracts.clients(fc.SequenceType(collections.OrderedDict(age=np.float64, cd4=np.int8)))
    )
    def probe(rows):
        noise = {"clip": 50.0, "noise_multiplier": 0.05} if rules else {}
        return fc.federated_sum(fc.sequence_record_sum(rows, lambda x: x["age"], **noise))

    assert probe(notebook().clients) == pytest.approx(120, abs=20)


def test_a_new_policy_holds_for_admitted_contracts_and_a_budget_comes_and_goes(open_site, notebook):
    site, data = open_site(UNASKED), notebook().clients
    assert age_total(data) == 120
    site.write(UNASKED + '[policy]\ncolumns = ["sex"]\n')
    with pytest.raises(REFUSED, match="rule columns"):
        age_total(data)
    site.write(UNASKED + ONE_NOISY_SUM)
    NOISY(data)
    for contract in (age_total, NOISY):
        with pytest.raises(REFUSED, match="rule max_epsilon"):
            contract(data)
    site.write(UNASKED)
    assert age_total(data) == 120
    assert ledger.read(site.work / "ledger.json").unproved_rounds == 2


@pytest.mark.parametrize(
    ("rule", "refusal"),
    [
        ("min_records = 5", "stricter"),
        ("max_upload_bytes = 1", "max_upload"),
        ("max_rounds = 9", ""),
    ],
)
def test_a_call_under_way_goes_on_only_if_the_new_policy_allows_it(
    federation, open_site, notebook, gate, rule, refusal
):
    site = open_site(GATED + UNASKED)
    gate.is_open.clear()
    call = federation.threads.submit(contracts.total, notebook().data("gated"))
    eventually(lambda: gate.calls)
    site.write(f"{GATED}{UNASKED}[policy]\n{rule}\n")
    gate.is_open.set()
    assert refusal in str(call.exception()) if refusal else call.result() == 7
    assert len(site.events("sent")) == (not refusal)


def test_a_broken_file_stops_all_work_until_it_is_put_right(open_site, notebook, caplog):
    site, data = open_site(UNASKED + "[policy]\nmax_rounds = 100\n"), notebook().clients
    whole = site.file.read_text()
    cut, moved = whole[: whole.index("[policy]") + 8], whole.replace('"work"', '"other"')
    broken = [("", "empty"), (whole + "=", "line 14"), (cut, "cut"), (moved, "restart")]
    for text, cause in [*broken, (cut.replace("false", "true") + "\n", "# end")]:
        site.file.write_text(text)
        with pytest.raises(REFUSED, match="cannot use its own settings"):
            age_total(data)
        assert any(cause in x.message for x in caplog.records if x.levelname == "ERROR")
    site.file.unlink()
    with pytest.raises(REFUSED, match="cannot use its own settings"):
        age_total(data)
    site.file.write_text(whole)
    assert age_total(data) == 120


def test_a_file_in_the_middle_of_being_saved_lifts_no_rule(open_site, notebook, monkeypatch):
    rules = UNASKED + '[policy]\ncolumns = ["sex"]\n'
    site, data = open_site(rules), notebook().clients
    # The editor writes the rest while the site waits for the file to be quiet.
    monkeypatch.setattr(running, "time", type("Clock", (), {"sleep": lambda _: site.write(rules)}))
    site.write(UNASKED)
    with pytest.raises(REFUSED, match="rule columns"):
        age_total(data)
    assert len(site.events("settings")) == 1


def test_a_site_outlasts_a_dismissal_and_dials_the_address_that_its_file_has_then(
    federation, tmp_path, monkeypatch
):
    monkeypatch.setattr(running, "_AFTER_DISMISSAL_SECONDS", 0)
    first = federation.serve(contracts=[age_total])
    site = Site(federation, tmp_path, "north").start()
    first.wait_for(1)
    assert site.approvals.requests() == []
    first.close()
    eventually(lambda: site.events("dismissed"))
    second = federation.serve()
    site.top = site.top.replace(first.address, second.address)
    site.write(UNASKED)
    second.wait_for(1)
    assert age_total(second.clients) == 120


@pytest.mark.parametrize(("command", "status"), [("site", 0), ("client", 130)])
def test_a_stop_does_not_wait_for_a_long_task(federation, tmp_path, notebook, command, status):
    server = federation.serve(work_dir=tmp_path / "server", policy=fc.audit.Policy.open())
    site = Site(federation, tmp_path, "north", '[data.slow]\nloader = "slow:load"\n' + UNASKED)
    (site.folder / "slow.py").write_text(
        "import pathlib, time\nfrom fedcontract.cli import stopping\nstopping._GRACE_SECONDS = 0\n"
        "def load():\n    pathlib.Path('begun').touch()\n    time.sleep(3600)\n"
    )
    flags = [server.address, "--insecure", "--id", "north", "--loader", "slow:load"]
    arguments = [site.file] if command == "site" else flags
    process = federation.spawn(
        "-m", "fedcontract", command, *arguments, cwd=site.folder, stderr=subprocess.DEVNULL
    )
    server.wait_for(1)
    data = notebook().data("slow") if command == "site" else notebook().clients
    federation.threads.submit(contracts.total, data)
    eventually((site.folder / "begun").exists)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == status


def test_a_site_shows_its_renewed_certificate_and_stops_on_sigterm(federation, tmp_path, authority):
    server = federation.serve(
        credentials=authority.issue_server(["127.0.0.1"]), work_dir=tmp_path / "server"
    )
    authority.issue_client("north", days=2)
    site = Site(federation, tmp_path, "north", trust='credentials = "../certs/clients/north"')
    process = federation.spawn("-m", "fedcontract", "site", site.file, stderr=subprocess.DEVNULL)
    server.wait_for(1)
    assert any("north" in warning for warning in server.status().warnings)
    authority.renew("north", days=365)
    eventually(lambda: "north" in server.clients and not server.status().warnings)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0
