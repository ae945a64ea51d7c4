"""What a site has spent outlasts its log and its process, and its files are its own."""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from deploy import contracts
from deploy.support import causes, events, eventually

import fedcontract as fc
from fedcontract.cli import client
from fedcontract.deploy.serving import calls

OLD_FOLDER = Path(__file__).with_name("saved") / "work_folder_without_ledger"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes.")


def start(federation, folder, max_rounds=None):
    """A server of its own, with one client on this folder."""
    federation.serve()
    return federation.join({"a": 1}, work_dir=folder, policy=fc.audit.Policy(max_rounds=max_rounds))


def takes_part(site):
    try:
        return contracts.total(site) == 1
    except fc.deploy.QuorumError as error:
        if "rule max_rounds" not in str(error):
            raise
        return False


def mode_of(path):
    return path.stat().st_mode & 0o777


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def test_archiving_the_log_renews_no_rounds(federation, tmp_path):
    site = start(federation, tmp_path, max_rounds=2)
    assert takes_part(site)
    (tmp_path / "log.jsonl").rename(tmp_path / "log.jsonl.1")
    site = start(federation, tmp_path, max_rounds=2)
    assert [takes_part(site), takes_part(site)] == [True, False]


def test_a_round_counts_though_the_process_is_killed_in_it(federation, tmp_path):
    (gate := tmp_path / "gate").touch()
    federation.serve(grace=0)
    process = federation.spawn_client("a", 1, gate=gate, work_dir=tmp_path)
    federation.server.wait_for(1, timeout=60)
    federation.threads.submit(contracts.total, federation.server.clients)
    eventually(lambda: events(tmp_path, "round"))
    process.kill()
    process.wait()
    (tmp_path / "log.jsonl").unlink()
    assert not takes_part(start(federation, tmp_path, max_rounds=1))


def test_clients_on_one_folder_share_one_allowance(federation, tmp_path):
    sites = [start(federation, tmp_path, max_rounds=10) for _ in range(3)]
    assert sum(federation.threads.map(takes_part, sites * 6)) == 10


def test_a_sum_is_unmasked_once_though_the_log_is_gone(federation, tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "secrets", type("Fixed", (), {"token_hex": lambda _: "same"}))
    vector = contracts.vector_of(0)

    def secure_total():
        federation.serve()
        federation.join({"a": vector}, work_dir=tmp_path)
        federation.join({"b": vector})
        return contracts.secure_total(federation.server.clients)

    np.testing.assert_array_equal(secure_total(), 2 * vector)
    (tmp_path / "log.jsonl").unlink()
    with pytest.raises(fc.deploy.QuorumError, match="unmask this sum already") as caught:
        secure_total()
    assert causes(caught.value.failures) == {"a": "TaskRefused"}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: None, "is missing"),
        (lambda text: "", "is damaged"),
        (lambda text: "[1]", "is damaged"),
        (lambda text: text.replace('"rounds": 1', '"rounds": 0'), "is damaged"),
        (lambda text: '{"format_version": 3}', "has a newer format"),
    ],
)
def test_a_spoilt_ledger_stops_the_site(federation, tmp_path, spoil, message):
    server = federation.serve()
    running = federation.start("a", 1, work_dir=tmp_path)
    server.wait_for(1, timeout=60)
    contracts.total(server.clients)
    text = spoil((ledger := tmp_path / "ledger.json").read_text())
    ledger.unlink() if text is None else ledger.write_text(text)
    with pytest.raises(fc.deploy.QuorumError, match="LedgerError"):
        contracts.total(server.clients)
    for end in (running, federation.start("a", 1, work_dir=tmp_path)):
        with pytest.raises(ValueError, match=rf"ledger\.json {message}"):
            end.result(30)
    assert len(events(tmp_path, "sent")) == 1


def test_a_folder_without_a_ledger_takes_the_record_from_its_log_once(federation, tmp_path):
    """Its log has three rounds and one sum."""
    folder = shutil.copytree(OLD_FOLDER, tmp_path / "site")
    assert takes_part(start(federation, folder, max_rounds=5))
    ledger = json.loads((folder / "ledger.json").read_text())
    assert ledger["unmasked"] == [x["sum"] for x in events(OLD_FOLDER, "unmasked")] != []
    site = start(federation, folder, max_rounds=5)
    assert [takes_part(site), takes_part(site)] == [True, False]


def test_a_ledger_of_format_1_opens(federation, tmp_path):
    """It has three rounds."""
    shutil.copy(OLD_FOLDER.with_name("ledger_v1.json"), tmp_path / "ledger.json")
    site = start(federation, tmp_path, max_rounds=4)
    assert [takes_part(site), takes_part(site)] == [True, False]


def test_without_a_folder_the_count_is_in_memory_and_the_client_says_so(federation, caplog):
    site = start(federation, None, max_rounds=1)
    assert [takes_part(site), takes_part(site)] == [True, False]
    assert "the count for max_rounds ends with this client" in caplog.text


def test_the_commands_count_does_not_depend_on_where_it_is_started(federation, tmp_path):
    (policy := tmp_path / "policy.toml").write_text("max_rounds = 1")
    np.savez(data := tmp_path / "data.npz", np.int64(1))
    for place, expected in (("first", True), ("second", False)):
        (tmp_path / place).mkdir()
        server = federation.serve()
        command = ["-m", "fedcontract", "client", server.address, "--insecure", "--id", "a"]
        federation.spawn(*command, "--data", data, "--policy", policy, cwd=tmp_path / place)
        server.wait_for(1, timeout=60)
        assert takes_part(server.clients) == expected


def test_the_commands_folder_stays_when_its_limit_goes(federation, tmp_path, monkeypatch, caplog):
    def run(policy_text):
        policy.write_text(policy_text)
        client.configure(parser := argparse.ArgumentParser())
        server = federation.serve()
        line = [server.address, "--insecure", "--id", "a", "--policy", str(policy), "--patience=0"]
        end = federation.threads.submit(client.run, parser.parse_args(line))
        eventually(lambda: server.clients or end.done())
        server.close()
        end.result(30)

    (policy := tmp_path / "etc/policy.toml").parent.mkdir()
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "fedcontract")
    run("max_rounds = 1")
    run("min_cohort = 1")
    folder = policy.with_name("fedcontract-client-a")
    assert len(events(folder, "connected")) == 2
    assert f"The work folder is {folder}" in caplog.text
    (tmp_path / folder.name).mkdir()
    with pytest.raises(ValueError, match=r"two work folders.*--work-dir"):
        run("min_cohort = 1")


@posix_only
@pytest.mark.parametrize("is_old", [False, True])
def test_only_its_owner_can_read_a_work_folder(federation, tmp_path, open_umask, is_old):
    folder = tmp_path / "site"
    if is_old:
        shutil.copytree(OLD_FOLDER, folder)
        shutil.copy(folder / "log.jsonl", folder / "log.jsonl.1")
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o755)
    site = start(federation, folder)
    assert takes_part(site)
    for rotate in (Path.unlink, lambda log: log.chmod(0o644)):
        rotate(folder / "log.jsonl")
        contracts.ledger().next(0, site, {"a": 0})
        assert [x.name for x in (folder, *folder.rglob("*")) if mode_of(x) & 0o077] == []


@posix_only
@pytest.mark.parametrize("has_other_files", [False, True])
def test_a_folder_that_serves_for_other_things_stays_open(
    federation, tmp_path, monkeypatch, open_umask, has_other_files
):
    (folder := tmp_path / "shared").mkdir(0o755)
    (folder / "notes.txt").touch() if has_other_files else monkeypatch.chdir(folder)
    assert takes_part(start(federation, folder))
    still_open = [x.name for x in (folder, *folder.iterdir()) if mode_of(x) & 0o077]
    assert still_open == ["shared", *["notes.txt"] * has_other_files]
