"""All sites give a model the same columns, and each keeps to one version of its file."""

import threading
import types

import numpy as np
import pandas as pd
import pytest
from deploy.contracts import clients, server
from deploy.support import eventually

import fedcontract as fc
from fedcontract.deploy import file_versions
from fedcontract.learning.templates import LearningProcess, LearningProcessOutput

TABLE = pd.DataFrame({"age": [30], "dose": 2, "size": 7, "ill": "no", "dead": "no"})
NAMES = {"x": ["age", "dose"], "y": "ill", "classes": ["no", "yes"]}
PAIRS = clients(fc.SequenceType((fc.TensorType(np.float32, [2]), np.int32)))


@fc.federated_computation(PAIRS)
def feature_sums(pairs):
    def add_up(own):
        return fc.sequence_sum(fc.sequence_map(lambda x, y: x, own))

    return fc.federated_sum(fc.federated_map(add_up, pairs))


def study():
    weights = fc.TensorType(np.float32, [2])
    return LearningProcess(
        fc.federated_computation(lambda: fc.federated_value(np.zeros(2, np.float32), fc.SERVER)),
        fc.federated_computation(
            lambda state, pairs: LearningProcessOutput(feature_sums(pairs), state),
            server(weights),
            PAIRS,
        ),
        fc.federated_computation(lambda state: state, weights),
        fc.federated_computation(lambda _, given: given, weights, weights),
    )


def site(**changes):
    return fc.deploy.DataFile(TABLE, **NAMES | changes)


def test_a_site_with_other_lists_is_shown_those_of_two_sites_that_have_left(federation):
    everyone, stop = federation.serve().clients, threading.Event()
    federation.callback(stop.set)
    federation.join({"a": site(), "c": site()}, stop=stop)
    stop.set()
    eventually(lambda: not everyone)
    for changes, message in [
        ({"x": ["dose", "age"]}, "lists x in another order.* x is: age, dose"),
        ({"x": ["size", "age"]}, "other names in x.* x is: age, dose.*--alias"),
        ({"x": ["size", "dose"]}, "other names in x"),
        ({"y": "dead"}, "other names in y.* y is: ill"),
        ({"classes": ["maybe", "no"]}, "other names in classes.* classes is: no, yes"),
    ]:
        with pytest.raises(ConnectionError, match=message):
            federation.start("b", site(**changes)).result(30)
    assert everyone.absent()["b"] == "turned away for its columns or classes"


def test_labels_that_are_numbers_go_only_with_classes_that_stand_for_those(federation):
    numbered = fc.deploy.DataFile(TABLE.assign(ill=0), x=NAMES["x"], y="ill")
    spelt_out = fc.deploy.DataFile(
        TABLE.assign(ill=0), **NAMES | {"classes": ["0", "1"]}, aliases={"0": "no", "1": "yes"}
    )
    federation.serve()
    federation.join(dict.fromkeys("ac", numbered))
    for wrong in site(classes=["yes", "no"]), site(aliases={"no": "1", "yes": "0"}):
        with pytest.raises(ConnectionError, match=r"lists classes.*--alias no 0"):
            federation.start("b", wrong).result(30)
    assert len(federation.join({"b": site(aliases={"no": "0", "yes": "1"})})) == 1

    federation.serve()
    federation.join(dict.fromkeys("ac", site()))
    with pytest.raises(ConnectionError, match=r"lists no classes.*no, yes.*--classes 0 1"):
        federation.start("b", numbered).result(30)
    assert len(federation.join({"b": spelt_out})) == 1


def test_the_first_site_can_correct_its_lists_until_a_round_has_used_them(federation):
    everyone = federation.serve().clients
    first = federation.start("a", site(x=["dose", "age"]))
    eventually(lambda: everyone)
    federation.start("a", site())
    assert "Another process" in str(first.exception(30))
    assert feature_sums(everyone).tolist() == [30, 2]
    with pytest.raises(ConnectionError, match="another order"):
        federation.start("a", site(x=["dose", "age"])).result(30)


@pytest.mark.parametrize("is_revoked", [False, True])
def test_a_wrong_first_site_ends_no_other_and_starts_no_run(
    federation, authority, caplog, is_revoked
):
    caplog.set_level("WARNING", "fedcontract")  # At INFO, each incident is logged once more.
    own = {x: {"credentials": authority.issue_client(x)} for x in "abc"}
    served = federation.serve(
        credentials=authority.issue_server(["127.0.0.1"]), min_clients=1, grace=0
    )
    federation.callback((stop := threading.Event()).set)
    federation.join({"a": site(x=["dose", "age"])}, stop=stop, **own["a"])
    for client in "bc":
        federation.start(client, site(), **own[client])
    eventually(
        lambda: (
            caplog.text.count("x: age, dose; y: ill; classes: no, yes. But 'a' has x: dose, age")
            == 2
        )
    )
    run = federation.threads.submit(
        fc.simulation.train, study(), served.clients, rounds=1, progress=False
    )
    federation.until_it_waits()
    assert served.status().rounds_started == 0
    authority.revoke("a") if is_revoked else stop.set()
    assert run.result(30).state.tolist() == [60, 4]


def test_a_checkpoint_decides_between_two_sites(federation, tmp_path):
    options = {"checkpoint_dir": tmp_path, "progress": False}
    federation.serve()
    fc.simulation.train(study(), federation.join({"a": site()}), rounds=1, **options)
    everyone = federation.serve(min_clients=1, grace=0).clients
    wrong = federation.start("b", site(x=["dose", "age"]))
    eventually(lambda: everyone)
    with pytest.raises(ConnectionError, match=r"holds this client back.*x: dose, age"):
        federation.start("a", site(), patience=0).result(30)
    federation.start("a", site())
    federation.threads.submit(fc.simulation.train, study(), everyone, rounds=1, **options)
    assert "x is: age, dose" in str(wrong.exception(30))
    assert federation.server.wait_for(1, timeout=30) == ["a"]


def test_names_that_differ_in_case_alone_keep_their_order(federation):
    table = TABLE.assign(AGE=1)
    own, swapped = (
        fc.deploy.DataFile(table, **NAMES | {"x": x}) for x in (["age", "AGE"], ["AGE", "age"])
    )
    federation.serve()
    federation.join({"a": own, "c": own})
    with pytest.raises(ConnectionError, match="another order"):
        federation.start("b", swapped).result(30)


def test_a_long_list_fits_in_a_request_and_in_its_refusal(federation):
    names = [f"Größe {n}" for n in range(400)]
    table = pd.DataFrame([range(401)], columns=[*names, "ill"])
    federation.serve()
    federation.join(dict.fromkeys("ac", fc.deploy.DataFile(table, x=names, y="ill")))
    with pytest.raises(ConnectionError, match=r"another order.*Größe 0, Größe 1"):
        federation.start("b", fc.deploy.DataFile(table, x=names[::-1], y="ill")).result(30)


def test_aliases_and_npz_files_are_compared_by_the_agreed_names(federation, tmp_path):
    np.savez(arrays := tmp_path / "own.npz", x=np.float32([[1, 1]]), y=[0])
    aliases = {"Alter": "age", "krank": "ill", "nein": "no", "ja": "yes"}
    german = fc.deploy.DataFile(
        pd.DataFrame({"dose": [5], "Alter": 40, "krank": "ja"}),
        x=["Alter", "dose"],
        y="krank",
        classes=["nein", "ja"],
        aliases=aliases,
    )
    federation.serve()
    handles = federation.join({"a": site(), "b": german, "c": fc.deploy.DataFile(arrays, **NAMES)})
    assert feature_sums(handles).tolist() == [71, 8]
    with pytest.raises(ConnectionError, match="another order"):
        federation.start("d", fc.deploy.DataFile(arrays, x=["dose", "age"], y="ill")).result(30)
    with pytest.raises(ValueError, match="x names 1 columns"):
        fc.deploy.DataFile(arrays, x=["age"], y="ill")
    with pytest.raises(ValueError, match="'Alter' has an alias, but is not in x"):
        site(aliases={"Alter": "age"})


def test_a_resumed_study_keeps_its_lists(federation, tmp_path):
    def train(rounds, **options):
        options |= {"rounds": rounds, "checkpoint_dir": tmp_path, "progress": False}
        return fc.simulation.train(study(), federation.server.clients, **options).state.tolist()

    federation.serve()
    federation.join({"a": site()})
    assert train(1) == [30, 2]

    federation.serve(min_clients=1)
    swapped = federation.start("a", site(x=["dose", "age"]))
    federation.server.wait_for(1, timeout=30)
    resumed = federation.threads.submit(train, 2)
    assert "x is: age, dose" in str(swapped.exception(30))
    federation.start("a", site())
    assert resumed.result(30) == [30, 2]

    federation.serve()
    federation.join({"a": site(x=["size", "dose"])})
    assert train(3, allow_changes=["client_data"]) == [7, 2]


def total_of(column):
    def add_up(own):
        return fc.sequence_sum(fc.sequence_map(lambda row: row[column], own))

    rows = clients(fc.SequenceType({column: np.int32}))
    return fc.federated_computation(lambda x: fc.federated_sum(fc.federated_map(add_up, x)), rows)


@pytest.mark.parametrize("form", ["csv", "xlsx", "parquet", "npz", "frame"])
def test_a_site_keeps_to_the_version_that_it_started_with(federation, tmp_path, caplog, form):
    path, frame = tmp_path / f"visits.{form}", pd.DataFrame({"cost": [6000, 804], "days": 6804})
    write = {
        "csv": lambda: frame.to_csv(path, index=False),
        "xlsx": lambda: frame.to_excel(path, index=False),
        "parquet": lambda: frame.to_parquet(path),
        "npz": lambda: np.savez(path, **frame),
        "frame": lambda: None,
    }[form]
    write()
    federation.serve(quorum=None)
    handles = federation.join({"a": fc.deploy.DataFile(frame) if form == "frame" else path})
    assert total_of("cost")(handles) == 6804
    frame.loc[:, :] = 365
    write()
    assert (total_of("days")(handles), total_of("cost")(handles)) == (2 * 6804, 6804)
    assert ("has changed" in caplog.text) == (form != "frame")


QUIET_SECONDS = file_versions._QUIET_SECONDS  # A fixture shortens it for the other tests.


def test_a_file_that_is_being_written_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "visits.csv").write_text("cost\n1\n")

    def sleep(seconds):
        """The writer adds a row every tenth of a second."""
        with path.open("a") as file:
            file.write("1\n" * int(10 * seconds))

    clock = types.SimpleNamespace(time=lambda: path.stat().st_mtime, sleep=sleep)
    monkeypatch.setattr(file_versions, "time", clock)
    monkeypatch.setattr(file_versions, "_QUIET_SECONDS", QUIET_SECONDS)
    with pytest.raises(ValueError, match="still being written"):
        fc.deploy.DataFile(path)


def test_a_file_whose_last_line_goes_on_gives_no_total(federation, tmp_path):
    (path := tmp_path / "visits.csv").write_text("cost\n6000\n8")
    federation.serve(quorum=None)
    handles = federation.join({"a": path}, share_errors=True)
    with path.open("a") as file:
        file.write("04\n")
    with pytest.raises(fc.deploy.QuorumError, match="still being written"):
        total_of("cost")(handles)
