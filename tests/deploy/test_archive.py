"""A site's archive of contracts and models."""

import hashlib
import io
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.failures import TaskRefused
from fedcontract.deploy.participation.archive import Archive


def sha256(contents):
    return hashlib.sha256(contents).hexdigest()


def keep(archive, contents, study="s", **fields):
    task = pb.Keep(**{"file_name": "model.safetensors", "sha256": sha256(contents)} | fields)
    return archive.keep_model(study, task, io.BytesIO(contents))


def test_a_contract_is_read_back_unless_it_was_changed(tmp_path):
    archive, name = Archive(tmp_path), sha256(b"contract")
    assert archive.contract(name) is None and not list(tmp_path.iterdir())
    archive.keep_contract(name, b"contract")
    archive.keep_schema(sha256(b"{}"), b"{}")
    assert (archive.contract(name), archive.schema(sha256(b"{}"))) == (b"contract", b"{}")
    (tmp_path / "archive" / "contracts" / f"{name}.pb").write_bytes(b"cut")
    assert archive.contract(name) is None
    archive.keep_contract(name, b"contract")
    assert archive.contract(name) == b"contract"


def test_a_model_is_kept_only_from_a_study_that_the_site_worked_for(tmp_path):
    Archive(tmp_path).note_work("s")
    restarted = Archive(tmp_path)
    first, second = keep(restarted, b"first"), keep(restarted, b"second")
    assert (first.read_bytes(), second.read_bytes()) == (b"first", b"second")
    assert first.suffix == ".safetensors" and (os.name == "nt" or not first.stat().st_mode & 0o077)
    with pytest.raises(TaskRefused, match="no work for the study"):
        keep(restarted, b"first", study="another")


@pytest.mark.parametrize("claimed", [sha256(b"other"), "../" * 20 + "abcd", ""])
def test_a_model_with_another_hash_leaves_nothing(tmp_path, claimed):
    (archive := Archive(tmp_path)).note_work("s")
    with pytest.raises(TaskRefused, match=r"hash|SHA-256"):
        keep(archive, b"model", sha256=claimed)
    assert not list(tmp_path.glob("archive/models/*"))


@pytest.mark.parametrize("name", ["../../up.exe", "C:\\up", "NUL", "a\0b", "up" * 5000])
def test_the_servers_names_never_become_paths(tmp_path, name):
    (archive := Archive(tmp_path)).note_work(name)
    path = keep(archive, b"model", study=name, file_name=name)
    assert path.parent == tmp_path / "archive" / "models"
    assert path.suffix == ".data" and set(path.stem) <= set("0123456789abcdef-")


def test_threads_together_stay_within_the_limit(tmp_path):
    (archive := Archive(tmp_path, max_bytes=25_000)).note_work("s")
    with ThreadPoolExecutor(6) as pool:
        tries = [pool.submit(keep, archive, bytes([n]) * 10_000) for n in range(6)]
    kept = [x.result() for x in tries if not x.exception()]
    assert len(kept) == 2 and set(tmp_path.glob("archive/models/*")) == set(kept)
    assert all("its limit is 25,000" in str(x.exception()) for x in tries if x.exception())

    assert keep(archive, kept[0].read_bytes()) == kept[0]  # A repeat needs no room.
    archive.keep_contract(sha256(bytes(10_000)), bytes(10_000))
    with pytest.raises(TaskRefused, match="archive of contracts has no room"):
        archive.keep_contract(sha256(bytes(20_000)), bytes(20_000))
    kept[0].unlink()
    assert keep(archive, b"x" * 10_000).exists()
