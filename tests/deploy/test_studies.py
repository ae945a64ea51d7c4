"""Trainings that are submitted to a standing server, and left."""

import collections
import errno
import gc
import json
import shutil
import threading
import weakref
import zipfile
from pathlib import Path

import grpc
import numpy as np
import pytest
from deploy.consortium import Consortium
from deploy.contracts import clients, ledger, server
from deploy.standing_sites import AGES, UNASKED, Site
from deploy.support import Federation, eventually
from safetensors.numpy import load_file

import fedcontract as fc
from fedcontract.deploy import studies_pb2 as pb
from fedcontract.deploy.connection import Connection
from fedcontract.deploy.participation.archive import Archive
from fedcontract.deploy.studies import recipe, registry, running
from fedcontract.deploy.studies.service import SERVICE
from fedcontract.learning.templates import LearningProcess, LearningProcessOutput

NUMBERS = {"north": 1, "south": 10, "west": 100}
LEDGER = ledger()
SAVED = Path(__file__).with_name("saved") / "studies_v1"


def total_after(rounds, numbers=111):
    return numbers * rounds * (rounds + 1) // 2


def fetched(study, folder, round=None):
    (weights,) = load_file(study.fetch(folder / "model", round)).values()
    return weights


def process_of(first, next_round, data=np.int64):
    initialize = fc.federated_computation(lambda: fc.federated_value(first, fc.SERVER))
    state = initialize.type_signature.result.member
    return LearningProcess(
        initialize,
        fc.federated_computation(next_round, server(state), clients(data)),
        fc.federated_computation(lambda state: state, state),
        fc.federated_computation(lambda state, weights: weights, state, state),
    )


def measured(state, **metrics):
    return LearningProcessOutput(state, fc.federated_zip(collections.OrderedDict(metrics)))


class Gate:
    """A site's data, which it can read only so many times until it is let through."""

    def __init__(self, number, rounds):
        self._number, self._left, self.open = number, rounds, threading.Event()

    def __call__(self):
        self._left -= 1
        if self._left < 0:
            self.open.wait(60)
        return self._number


class Hospitals(Consortium):
    def of(self, analyst="ann", address=None):
        return fc.deploy.Studies(address or self.server.address, credentials=self.analyst(analyst))

    def of_operator(self):
        credentials = self.authority.issue_operator("ann")
        return fc.deploy.Studies(self.server.address, credentials=credentials)

    def held_after(self, rounds):
        """Sites of which one holds every study up, after so many rounds."""
        gate = Gate(NUMBERS["west"], rounds)
        self.callback(gate.open.set)
        self.enrol(NUMBERS | {"west": gate})
        return gate.open

    def models_at(self, site):
        files = (self.folder / site / "archive" / "models").glob("*.safetensors")
        return sorted(int(x) for path in files for x in load_file(path).values())

    def files(self, study):
        return self.folder / "server" / "studies" / study.id


@pytest.fixture
def hospitals(tmp_path):
    made = []

    def make(**options):
        made.append(Hospitals(tmp_path, **options))
        return made[-1]

    yield make
    for each in made:
        each.close()


def reaches(study, round):
    eventually(lambda: study.status().round == round)


def test_a_study_is_followed_and_each_round_s_model_fetched(hospitals, tmp_path):
    here = hospitals()
    go_on = here.held_after(2)
    study = here.of().submit(LEDGER, rounds=5, name="../../a\\b <i>")
    rounds = study.follow()
    assert [next(rounds).number, next(rounds).number] == [1, 2]
    status = study.status()
    assert (status.state, status.round, status.target) == ("running", 2, 5)
    assert status.metrics["added"] == 222 and status.name == "../../a\\b <i>"
    assert fetched(study, tmp_path) == total_after(2) and len(study.history()) == 2
    with pytest.raises(ValueError, match="has done 2 rounds, so 3 has no model yet"):
        study.fetch(tmp_path / "model", 3)
    with pytest.raises(TimeoutError):
        study.wait(0.05)
    go_on.set()
    assert [record.number for record in rounds] == [3, 4, 5]
    assert study.wait().series("added") == {n: 111 * n for n in range(1, 6)}
    assert [x.number for x in study.follow(after=3)] == [4, 5]
    assert [fetched(study, tmp_path, n) for n in range(6)] == [*map(total_after, range(6))]
    assert np.load(study.fetch(tmp_path / "m.npz"))["arr_0"] == total_after(5)
    assert here.studies()["../../a\\b <i>"].state == "finished"
    eventually(lambda: all(here.models_at(site) == [total_after(5)] for site in NUMBERS))
    assert {x.name for x in (tmp_path / "server/studies").iterdir()} == {study.id, "studies.lock"}


def test_a_restart_resumes_a_study_and_its_status_is_right_at_once(hospitals, tmp_path):
    here = hospitals()
    go_on = here.held_after(3)
    study = here.of().submit(LEDGER, rounds=6)
    followed = here.threads.submit(lambda: list(study.follow()))
    reaches(study, 3)
    with pytest.raises(OSError, match="Another server is using the folder"):
        fc.deploy.Server("127.0.0.1:0", insecure=True, work_dir=tmp_path / "server")
    here.restart()
    status = here.studies()["training"]
    assert (status.round, status.target, status.metrics["added"]) == (3, 6, 333)
    go_on.set()
    assert [(x.number, len(x.clients)) for x in followed.result(60)] == [
        (n, 3) for n in range(1, 7)
    ]
    assert fetched(study, tmp_path) == total_after(6)


def test_after_a_restart_no_round_lacks_a_site_that_is_slow_to_dial(hospitals):
    here, leave, gate = hospitals(grace=0), threading.Event(), Gate(100, 1)
    here.enrol({"north": 1, "south": 10})
    own = {"credentials": here.authority.issue_client("west"), "work_dir": here.folder / "west"}
    west = here.start("west", gate, stop=leave, **own)
    here.callback(leave.set)
    here.callback(gate.open.set)
    here.server.wait_for(3)
    study = here.of().submit(LEDGER, rounds=2, min_clients=2)
    reaches(study, 1)
    here.server.close()
    leave.set()
    gate.open.set()
    west.result(60)
    here.restart()
    eventually(lambda: study.status().reason == "'west' (never connected).")
    here.enrol({"west": 100})
    assert study.wait().series("added") == {1: 111, 2: 222}


def test_officers_get_both_contracts_at_the_start_and_the_evaluation_is_held_out(tmp_path):
    def summing(name):
        def next_round(state, rows):
            total = fc.federated_sum(fc.sequence_record_sum(rows, lambda row: row["age"]))
            return measured(state, **{name: total})

        return process_of(np.int64(0), next_round, AGES.member)

    with Federation() as federation:
        address = federation.serve(work_dir=tmp_path / "server").address
        held_out = '[data.later]\npath = "later.csv"\n'
        sites = [Site(federation, tmp_path, name, held_out) for name in ("north", "south")]
        for site in sites:
            (site.folder / "later.csv").write_text("age\n1\n2\n3\n")
            site.start()
        study = fc.deploy.Studies(address, insecure=True).submit(
            summing("ages"),
            rounds=3,
            sites=["north", "south"],
            evaluation=summing("held"),
            evaluation_data_set="later",
            evaluate_every=2,
        )
        for undecided, site in zip([("north", "south"), ("south",)], sites, strict=True):
            eventually(lambda names=undecided: study.status().undecided == names)
            assert (study.status().round, len(site.approvals.waiting())) == (0, 2)
            for request in site.approvals.waiting():
                site.approvals.approve(request.id)
        history = study.wait()
    assert history.series("ages") == {1: 240, 2: 240, 3: 240}
    assert history.series("eval/held") == {2: 12, 3: 12}


def test_a_submission_that_is_cut_off_or_repeated_gives_one_study(hospitals, tmp_path):
    here = hospitals()
    here.enrol(NUMBERS)
    relay = here.relay()
    ballast = np.random.default_rng(0).random(300_000)
    large = process_of(ballast, lambda state, x: measured(state, total=fc.federated_sum(x)))
    relay.cut_after = 1_000_000
    study = here.of(address=relay.address).submit(large, rounds=1)
    assert relay.cuts == 1 and len(study.wait()) == 1

    again = {"key": bytes(16)}
    training, files = packed()
    ids = [upload(here, "ann", training, files, **again).id for _ in range(2)]
    assert [x.id for x in here.of().list()] == [study.id, ids[0]] and ids[0] == ids[1]
    assert upload(here, "bob", training, files, **again).id != ids[0]
    with pytest.raises(ValueError, match="2 studies are called 'training'"):
        here.of().get("training")


def packed():
    defaults = fc.deploy.Studies.submit.__kwdefaults__ | {"evaluation_data_set": "", "sites": []}
    return recipe.packed(LEDGER, rounds=1, **defaults)


def upload(here, analyst, training, files, key=bytes(16)):
    limits, credentials = fc.deploy.Limits(), fc.deploy.Credentials.load(here.analyst(analyst))
    connection = Connection(here.server.address, credentials, None, limits, 0, service=SERVICE)
    here.callback(connection.close)
    head = pb.Upload(head=pb.Submission(key=key, training=training))
    return connection.call("Submit", iter([head, pb.Upload(data=b"".join(files))]))


def test_the_server_checks_a_submission_for_itself(hospitals, tmp_path):
    here = hospitals()
    here.enrol({"north": 1, "south": 10})
    good, files = packed()
    for change, message in [
        ({"keep_every": 0}, "keep_every is a whole number"),
        ({"name": "a\nb"}, "A name is printable text"),
        ({"weight_names": "{}"}, "names of the model's weights"),
        ({"schema": "["}, "schema"),
        ({"max_epsilon": 1.0}, "the process adds no noise"),
        ({"sites": ["north"]}, "min_cohort is 2, but sites gives 1"),
        ({"sampling_rate": 0.5, "rounds": 2}, "chance of 75%.*min_cohort of 2"),
        ({"sites": ["nowhere"]}, "are not enrolled"),
        ({"process": pb.Process(contract_bytes=[2**40] * 4)}, "max_payload_bytes"),
        ({"process": pb.Process(contract_bytes=[9] * 4)}, "rule format.*process.initialize"),
        ({"process": pb.Process(contract_bytes=[10**6] * 4)}, "cut off"),
    ]:
        with pytest.raises(grpc.RpcError, match=message):
            upload(here, "ann", pb.Training(**recipe.arguments_in(good) | change), files)
    assert [x.name for x in (tmp_path / "server/studies").iterdir()] == ["studies.lock"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rounds": 0}, "rounds is a whole number"),
        ({"rounds": 2.5}, "rounds is a whole number"),
        ({"clients_per_round": lambda _: 1}, "clients_per_round is a whole number"),
        ({"sampling": [["north"]]}, "sampling is"),
        ({"sampling_rate": 2.0}, "sampling_rate is 2.0"),
        ({"quorum": 0}, "quorum is a share"),
        ({"sites": "north"}, "sites is a list"),
        ({"sites": ["a"], "min_clients": 2}, "sites names 1"),
        ({"evaluation_data_set": "held_out"}, "needs an evaluation"),
        ({"evaluation": LEDGER.next}, "Expected a LearningProcess as the evaluation"),
        ({"schema": "schema.toml"}, "Expected a Schema"),
    ],
)
def test_a_slip_is_named_before_anything_is_sent(given, message):
    studies = fc.deploy.Studies("127.0.0.1:0", insecure=True)
    with pytest.raises((TypeError, ValueError), match=message):
        studies.submit(LEDGER, **{"rounds": 1} | given)


def test_a_study_is_its_analyst_s_own_and_an_operator_stops_any(hospitals, tmp_path):
    here = hospitals()
    here.held_after(1)
    study, operator = here.of().submit(LEDGER, rounds=5), here.of_operator()
    notebook = here.connect("bob", name="notebook")
    notebook.wait_for(3)
    reaches(study, 1)
    calls = {
        "history": (),
        "fetch": (tmp_path / "model",),
        "stop": (),
        "resume": (),
        "delete": (),
    }

    def refusal(studies, study_id, method, kind):
        with pytest.raises(kind) as caught:
            getattr(fc.deploy.SubmittedStudy(studies, study_id), method)(*calls[method])
        return str(caught.value)

    site = fc.deploy.Studies(here.server.address, credentials=here.authority.issue_client("east"))
    for method in calls:
        told = {refusal(here.of("bob"), x, method, ValueError) for x in (study.id, "0" * 16, "..")}
        assert told == {"There is no such submitted study."}
        refusal(site, study.id, method, PermissionError)
    for method in ("fetch", "resume"):
        refusal(operator, study.id, method, PermissionError)
    for studies in (site, operator):
        with pytest.raises(PermissionError, match="Only an analyst"):
            studies.submit(LEDGER, rounds=1)
    assert [x.name for x in notebook.studies.list()] == ["notebook"]
    assert [x.name for x in operator.list()] == ["training", "notebook"]
    refusal(here.of(), operator.get("notebook").id, "stop", ValueError)
    assert operator.get("notebook").stop().state == "stopped"
    assert operator.get("training").stop().reason == "It was stopped by the operator 'ann'."
    operator.get("training").delete()
    assert not here.files(study).exists() and not here.of().list()


def test_revoking_an_analyst_stops_the_study_and_a_new_certificate_resumes_it(hospitals):
    here = hospitals()
    go_on = here.held_after(1)
    study, operator = here.of().submit(LEDGER, rounds=3), here.of_operator()
    reaches(study, 1)
    here.authority.revoke("ann", role="analyst")
    eventually(lambda: operator.list()[0].state == "stopped")
    assert operator.list()[0].reason == "Its analyst's certificate is revoked."
    go_on.set()
    renewed = here.authority.issue_analyst("ann")
    study = fc.deploy.Studies(here.server.address, credentials=renewed).get(study.id)
    study.resume()
    assert study.wait().series("added") == {1: 111, 2: 222, 3: 333}


def test_a_study_waits_for_an_officer_whose_site_it_cannot_do_without(
    federation, open_site, tmp_path
):
    def next_round(state, rows):
        total = fc.federated_sum(fc.sequence_record_sum(rows, lambda row: row["age"]))
        return measured(state, ages=total)

    federation.server.close()  # It has an open policy, and so no min_cohort.
    address = federation.serve(work_dir=tmp_path / "strict").address
    _, south = open_site(UNASKED), open_site(UNASKED, "south")
    process = process_of(np.int64(0), next_round, AGES.member)
    study = fc.deploy.Studies(address, insecure=True).submit(process, rounds=10**4)
    eventually(lambda: study.status().round)
    south.write("")
    eventually(lambda: study.status().undecided == ("south",))
    done, (request,) = study.status().round, south.approvals.waiting()
    south.approvals.approve(request.id)
    eventually(lambda: study.status().round > done)
    study.stop()
    assert set(study.history().series("ages").values()) == {240}


def test_a_stopped_study_keeps_its_models_and_can_go_on(hospitals, tmp_path):
    here = hospitals()
    go_on = here.held_after(3)
    study = here.of().submit(LEDGER, rounds=7, keep_every=2)
    reaches(study, 3)
    with pytest.raises(ValueError, match="Stop it first"):
        study.delete()
    assert (study.stop().state, study.stop().round) == ("stopped", 3)
    go_on.set()
    eventually(lambda: here.models_at("north") == [total_after(3)])
    here.restart()
    assert study.wait().stop_reason == "It was stopped by the analyst 'ann'."
    assert fetched(study, tmp_path) == total_after(3)
    study.resume()
    assert len(study.wait()) == 7 and study.resume().state == "finished"
    kept = [0, 2, 4, 6, 7]
    assert [fetched(study, tmp_path, n) for n in kept] == [*map(total_after, kept)]
    assert len(list((here.files(study) / "models").iterdir())) == len(kept)
    with pytest.raises(ValueError, match="round 3 was not kept"):
        study.fetch(tmp_path / "model", 3)
    study.delete()
    assert here.models_at("north") == [total_after(3), total_after(7)]
    assert not here.files(study).exists()


def test_a_site_that_is_away_at_the_end_gets_the_model_from_a_later_server(hospitals, tmp_path):
    here, leave = hospitals(grace=0), threading.Event()
    here.enrol({"east": 1000}, stop=leave)
    here.callback(leave.set)
    go_on = here.held_after(1)
    study = here.of().submit(LEDGER, rounds=3)
    reaches(study, 1)
    leave.set()
    eventually(lambda: "east" not in here.server.clients)
    go_on.set()
    assert study.wait()[-1].absent == {"east": "left"}
    with pytest.raises(ValueError, match=r"\['east'\] helped to train"):
        study.delete()
    here.restart()
    here.enrol({"east": 1000})
    eventually(lambda: here.models_at("east") == [fetched(study, tmp_path)])
    study.delete()


def test_a_site_whose_disk_was_full_is_sent_the_model_again(hospitals, monkeypatch):
    faults, keep_model = [OSError(errno.ENOSPC, "No space left")], Archive.keep_model

    def keep_unless_full(*arguments):
        if faults:
            raise faults.pop()
        return keep_model(*arguments)

    monkeypatch.setattr(Archive, "keep_model", keep_unless_full)
    monkeypatch.setattr(registry, "_PAUSE_SECONDS", 0)
    here = hospitals()
    here.enrol(NUMBERS)
    here.of().submit(LEDGER, rounds=1).wait()
    eventually(lambda: all(here.models_at(site) == [total_after(1)] for site in NUMBERS))
    assert not faults


def test_a_study_waits_for_sites_that_leave_in_a_round(hospitals, tmp_path):
    here, leave, gate = hospitals(grace=0), threading.Event(), Gate(10, 2)
    here.enrol({"north": 1, "elsewhere": 5})
    here.enrol({"east": 1000}, policy=fc.audit.Policy(max_rounds=0))
    here.enrol({"south": gate}, stop=leave)
    here.callback(leave.set)
    here.callback(gate.open.set)
    study = here.of().submit(LEDGER, rounds=4, sites=["east", "north", "south"])
    reaches(study, 2)
    eventually(lambda: any(x.is_working for x in here.server.status().clients if x.id == "south"))
    leave.set()
    eventually(lambda: study.status().state == "waiting")
    assert "'south' (left)" in study.status().reason
    gate.open.set()
    here.enrol({"south": 10})
    assert [x.clients for x in study.wait()] == [("north", "south")] * 4
    assert fetched(study, tmp_path) == total_after(4, 11)


def test_a_failed_study_shows_no_site_s_value_and_can_be_resumed(hospitals):
    here, weight = hospitals(), [1.0, -12345.0, -12345.0]

    def next_round(state, pairs):
        return measured(state, mean=fc.federated_mean(pairs[0], pairs[1]))

    here.enrol({"north": (1.0, 1.0), "south": (3.0, 1.0)})
    here.enrol({"west": lambda: (5.0, weight.pop())})
    process = process_of(np.int64(0), next_round, [np.float32, np.float32])
    study = here.of().submit(process, rounds=1, quorum=1)
    with pytest.raises(fc.deploy.StudyFailed, match=r"(?s)after round 0.*'west'") as caught:
        study.wait()
    history = here.of().submit(process, rounds=1).wait()
    assert history.failures[0].error_type == "UpdateRefused"
    assert "12345" not in f"{caught.value} {history.failures[0].message}"
    assert not history.failures[0].traceback
    study.resume()
    assert study.wait().series("mean") == {1: 3.0}


def test_the_server_s_policy_holds_at_submission_and_after_a_restart(hospitals):
    here = hospitals()
    here.held_after(1)
    study = here.of().submit(LEDGER, rounds=3)
    reaches(study, 1)
    here._options["policy"] = fc.audit.Policy(require_secure_aggregation=True)
    here.restart()
    with pytest.raises(fc.deploy.StudyFailed, match="require_secure_aggregation"):
        study.wait()
    with pytest.raises(PermissionError, match=r"require_secure_aggregation.*process.next"):
        here.of().submit(LEDGER, rounds=3)


def test_limits_queue_a_study_or_refuse_it_by_name(hospitals, tmp_path):
    limits = {"max_running_trainings": 1, "max_queued_trainings": 1, "max_stored_bytes": 10**6}
    here = hospitals(limits=fc.deploy.Limits(**limits))
    go_on, studies = here.held_after(1), here.of()
    with pytest.raises(
        fc.deploy.LimitReached, match=r"max_stored_bytes\). With a larger keep_every"
    ):
        studies.submit(LEDGER, rounds=500)
    first, second = (
        studies.submit(LEDGER, rounds=500, keep_every=100),
        studies.submit(LEDGER, rounds=2),
    )
    with pytest.raises(fc.deploy.LimitReached, match="max_queued_trainings"):
        studies.submit(LEDGER, rounds=2)
    reaches(first, 1)
    assert [x.state for x in studies.list()] == ["running", "queued"]
    with pytest.raises(ValueError, match="has not begun"):
        second.fetch(tmp_path / "model")
    first.stop()
    go_on.set()
    assert len(second.wait()) == 2


def test_a_study_that_outgrows_the_room_fails_and_keeps_its_rounds(hospitals):
    here = hospitals(limits=fc.deploy.Limits(max_stored_bytes=400_000))
    here.enrol(NUMBERS)

    def next_round(state, numbers):
        wide = fc.federated_map(lambda x: x * np.ones(20_000, np.int64), fc.federated_sum(numbers))
        return measured(state, wide=wide)

    study = here.of().submit(process_of(np.int64(0), next_round), rounds=10)
    with pytest.raises(fc.deploy.StudyFailed, match=r"has grown.*max_stored_bytes"):
        study.wait()
    assert 0 < len(study.history()) < 10


def test_a_round_adds_only_itself_to_the_disk_and_nothing_stays_in_memory(
    hospitals, tmp_path, monkeypatch
):
    here, frozen, runs = hospitals(), np.arange(50_000.0), []
    here.enrol(NUMBERS)
    start = running._Training._on_start

    def watched(training, history):
        runs.extend(map(weakref.ref, [training._recipe.process.next.body, training._live]))
        assert not isinstance(history.rounds, list)
        start(training, history)

    monkeypatch.setattr(running._Training, "_on_start", watched)

    def next_round(state, numbers):
        added = fc.federated_map(
            lambda s, x: x + 0 * fc.arrays.cast(s[1][0], np.int64),
            (fc.federated_broadcast(state), numbers),
        )
        total = fc.federated_sum(added)
        return measured(
            fc.federated_map(lambda s, x: (s[0] + x, s[1]), (state, total)), total=total
        )

    study = here.of().submit(process_of((np.int64(0), frozen), next_round), rounds=18)
    study.wait()
    sizes = {x.name: x.stat().st_size for x in here.files(study).rglob("*")}
    assert sizes["round-000018.npz"] < 1000 < frozen.nbytes < sizes["round-000000.npz"]
    assert sizes["round-000018.ckpt"] < 3000 < sizes["history.jsonl"]
    reserved = json.loads((here.files(study) / "study.json").read_text())["reserved_bytes"]
    assert sum(sizes.values()) < reserved < 2 * sum(sizes.values())
    model = np.load(study.fetch(tmp_path / "model.npz", 17))
    assert model["arr_0"] == 17 * 111 and np.array_equal(model["arr_1"], frozen)
    eventually(lambda: gc.collect() >= 0 and not any(run() for run in runs))


@pytest.fixture
def saved(hospitals, tmp_path):
    """A server on the folder that an earlier one left, with a study stopped after round 2 of 4."""

    def start(damage=lambda folder: None):
        shutil.copytree(SAVED, tmp_path / "server/studies")
        (folder,) = (tmp_path / "server/studies").iterdir()
        damage(folder)
        here = hospitals()
        here.enrol(NUMBERS)
        return here, fc.deploy.SubmittedStudy(here.of(), folder.name)

    return start


def test_a_saved_study_opens_and_goes_on(saved, tmp_path):
    _, study = saved()
    status = study.status()
    assert (status.name, status.state, status.round) == ("sum", "stopped", 2)
    assert status.metrics["total"] == 111 and fetched(study, tmp_path, 1) == 111
    study.resume()
    assert study.wait().series("total") == dict.fromkeys([1, 2, 3, 4], 111)
    assert fetched(study, tmp_path) == 444


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-20])


@pytest.mark.parametrize("name", ["checkpoints/round-000002.ckpt", "checkpoints/history.jsonl"])
def test_a_damaged_last_round_is_run_again(saved, tmp_path, name):
    _, study = saved(cut(name))
    study.resume()
    eventually(lambda: study.status().state == "finished")
    assert len(study.wait()) == 4 and fetched(study, tmp_path) == 444


def newer(folder):
    path = folder / "study.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (cut("study.json"), "study.json cannot be read"),
        (newer, "Upgrade fedcontract"),
        (cut("state.json"), "state.json cannot be read"),
    ],
)
def test_a_damaged_study_fails_alone(saved, damage, reason):
    here, study = saved(damage)
    (status,) = here.of_operator().list()
    assert status.state == "failed" and reason in status.reason
    assert len(here.of().submit(LEDGER, rounds=1).wait()) == 1
    here.of_operator().get(study.id).delete()
    assert not here.files(study).exists()


def test_a_damaged_model_is_not_served(saved, tmp_path):
    def flip(folder):
        path = folder / "models/round-000001.npz"
        with zipfile.ZipFile(path) as archive:
            entry = archive.read("arr_0.npy")
        path.write_bytes(path.read_bytes().replace(entry, entry[:-1] + b"\1"))

    with pytest.raises(ValueError, match="model of round 1 is damaged"):
        saved(flip)[1].fetch(tmp_path / "model", 1)
    assert not list(tmp_path.glob("model*"))
