"""Frozen weights are in a checkpoint folder once, and in memory once."""

import errno
import hashlib
import json
import os
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from frozen_run import DATA, build, run, tables
from jax_leaves.conftest import _compile_quickly  # noqa: F401
from learning_support import assert_identical

import fedcontract as fc
from fedcontract.simulation import CheckpointError

SAVED = Path(__file__).parent / "saved"


@pytest.fixture(scope="module")
def process():
    return build(tables())


@pytest.fixture(scope="module")
def other():
    """The same process, as if its frozen weights had been drawn anew."""
    return build(tables(7))


def frozen_files(folder):
    return sorted((folder / "frozen").iterdir())


def manifest_of(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("manifest.json"))


def with_frozen(process, state, frozen):
    weights = process.get_model_weights(state)
    return process.set_model_weights(state, weights._replace(non_trainable=frozen))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_each_array_is_written_once_and_restored(dtype, tmp_path):
    first, second = ([x.astype(dtype) for x in tables(start, 20_000)] for start in (0, 7))
    run(tmp_path, 3, build(first))
    written = {path: path.stat().st_mtime_ns for path in frozen_files(tmp_path)}
    assert sorted(np.load(path)[0] for path in written) == [0, 1]
    assert all(path.stat().st_size < 10_000 for path in tmp_path.glob("*.ckpt"))

    resumed = run(tmp_path, 5, build(second))
    assert_identical(resumed.state, run(None, 5, build(first)).state)
    assert {path: path.stat().st_mtime_ns for path in frozen_files(tmp_path)} == written


@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_a_round_neither_copies_nor_hashes_them(noise, tmp_path, monkeypatch):
    frozen, hashed, seen, sha256 = tables(size=2**19), [], [], hashlib.sha256

    class Counting:
        def __init__(self, data=b""):
            self._state = sha256()
            self.digest, self.hexdigest = self._state.digest, self._state.hexdigest
            self.update(data)

        def update(self, data):
            hashed.append(memoryview(data).nbytes)
            self._state.update(data)

    def watch(history):
        seen.append(history.weights.non_trainable[0])
        if len(history) == 1:
            monkeypatch.setattr(hashlib, "sha256", Counting)
            tracemalloc.start()

    try:
        run(tmp_path, 4, build(frozen, noise=noise), callbacks=[watch])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0 < peak < frozen[0].nbytes
    assert 0 < sum(hashed) < frozen[0].nbytes
    assert all(x is seen[0] for x in seen)


def test_a_change_in_place_is_seen_or_refused(process):
    data, first = list(DATA.values()), process.initialize()
    second = process.next(first, data).state
    kept = second.global_model_weights.non_trainable[0]
    with pytest.raises(ValueError, match="read-only"):
        kept[0] = 100
    with pytest.raises(ValueError, match="WRITEABLE"):
        kept.flags.writeable = True
    second.global_model_weights.trainable[0][:] = 0

    first.global_model_weights.non_trainable[0][:2] += 100  # This array is still the caller's own.
    moved, again = (process.next(x, data).state.global_model_weights for x in (first, second))
    assert (moved.trainable[0] - again.trainable[0]).tolist() == [50, 50]
    assert_identical(kept, tables()[0])


def test_a_model_shares_its_frozen_weights_with_every_state():
    def loss(params, batch, state):
        return ((batch @ state @ params) ** 2).mean()

    body, x = np.eye(40, dtype=np.float32), np.ones((2, 40), np.float32)
    spec = fc.TensorType(np.float32, [None, 40])
    model = fc.learning.models.JaxModel(loss, np.ones(40, np.float32), spec, state=body)
    sgd = fc.learning.optimizers.build_sgdm(0.001)
    process = fc.learning.algorithms.build_weighted_fed_avg(model, sgd)
    evaluation = fc.learning.algorithms.build_fed_eval(model)
    body[:] = 0
    (first,) = process.get_model_weights(process.initialize()).non_trainable
    history = fc.simulation.train(process, {"a": [x]}, rounds=2, progress=False)
    assert history.weights.non_trainable[0] is first
    assert evaluation.get_model_weights(evaluation.initialize()).non_trainable[0] is first
    assert_identical(first, np.eye(40, dtype=np.float32))


@pytest.mark.parametrize("harm", ["missing", "cut", "flipped", "swapped"])
def test_a_bad_file_is_refused_unless_the_run_has_its_array(harm, process, other, tmp_path, caplog):
    run(tmp_path, 3, process)
    path, neighbour = frozen_files(tmp_path)
    whole = path.read_bytes()
    contents = {"cut": whole[:-4], "flipped": whole[:-1] + b"\1", "swapped": neighbour.read_bytes()}
    path.unlink() if harm == "missing" else path.write_bytes(contents[harm])
    with pytest.raises(CheckpointError, match=rf"{path.name} cannot be read .* must be copied"):
        run(tmp_path, 4, other)
    assert len(list(tmp_path.glob("*.ckpt"))) == 2

    assert_identical(run(tmp_path, 4, process).state, run(None, 4, process).state)
    assert "has the same frozen weights" in caplog.text
    assert path.read_bytes() == whole


def test_one_copied_checkpoint_resumes_with_the_same_model(process, tmp_path):
    shutil.copy(SAVED / "v2" / "round-000002.ckpt", tmp_path)
    assert_identical(run(tmp_path, 3, process).state, run(None, 3, process).state)
    assert len(frozen_files(tmp_path)) == 2


def test_a_folder_that_is_emptied_in_a_run_is_filled_again(process, other, tmp_path):
    def empty(history):
        if len(history) == 1:
            shutil.rmtree(tmp_path / "frozen")

    wanted = run(tmp_path, 2, process, callbacks=[empty])
    assert_identical(run(tmp_path, 2, other).state, wanted.state)


def test_an_array_stays_as_long_as_any_checkpoint_names_it(process, other, tmp_path):
    counts = []

    def change(history):
        counts.append(len(frozen_files(tmp_path)))
        if len(history) == 1:
            shutil.copy(tmp_path / "round-000001.ckpt", tmp_path / "best.ckpt")
        history.state = with_frozen(process, history.state, tables(10 * len(history)))

    run(tmp_path, 5, process, callbacks=[change])
    assert counts == [2, 4, 6, 6, 6]
    for path in tmp_path.glob("round-*"):
        path.unlink()
    (tmp_path / "best.ckpt").rename(tmp_path / "round-000001.ckpt")
    notes = tmp_path / "frozen" / "notes.txt"
    notes.touch()
    assert_identical(run(tmp_path, 2, other).state, run(None, 2, process).state)
    assert len(frozen_files(tmp_path)) == 3
    assert notes.exists()


@pytest.mark.parametrize("writes", range(3))
def test_a_run_that_fails_at_any_write_leaves_nothing_behind(
    writes, process, other, tmp_path, monkeypatch
):
    left, replace = iter(range(writes)), Path.replace

    def until_full(*paths):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", until_full)
        with pytest.raises(OSError, match="No space"):
            run(tmp_path, 2, other)
    (tmp_path / "frozen" / f"{'0' * 64}.npy.partial").touch()  # As a kill would leave it.
    assert_identical(run(tmp_path, 2, process).state, run(None, 2, process).state)
    assert sorted(np.load(path)[0] for path in frozen_files(tmp_path)) == [0, 1]


def test_a_hash_cannot_name_a_file_elsewhere(process, tmp_path):
    saved = SAVED / "v2" / "round-000002.ckpt"
    manifest = manifest_of(saved)
    manifest["frozen"] = dict.fromkeys(manifest["frozen"], "../weights")
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(tmp_path / saved.name, "w") as new:
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "manifest.json" else old.read(name))
    with pytest.raises(CheckpointError, match="not named by a hash"):
        run(tmp_path, 3, process)


@pytest.mark.parametrize(("name", "version"), [("v1_frozen", 1), ("v2", 2)])
def test_a_stored_folder_resumes(name, version, process, other, tmp_path):
    shutil.copytree(SAVED / name, tmp_path, dirs_exist_ok=True)
    assert manifest_of(tmp_path / "round-000002.ckpt")["format_version"] == version
    assert_identical(run(tmp_path, 4, other).state, run(None, 4, process).state)
    assert manifest_of(tmp_path / "round-000004.ckpt")["format_version"] == 2


def test_the_clients_copies_in_a_checkpoint_of_version_1_become_one(tmp_path, monkeypatch):
    def loss(params, batch, state):
        return ((batch @ state @ params) ** 2).mean()

    body, data = np.eye(40, dtype=np.float32), {x: [np.ones((2, 40), np.float32)] for x in "abc"}
    spec, sgd = fc.TensorType(np.float32, [None, 40]), fc.learning.optimizers.build_sgdm(0.001)
    model = fc.learning.models.JaxModel(loss, np.ones(40, np.float32), spec, state=body)
    process = fc.learning.algorithms.build_ditto(model, sgd, proximal_strength=0.1)
    options = {"checkpoint_dir": tmp_path, "progress": False}
    with monkeypatch.context() as patch:
        patch.setattr("fedcontract.simulation.checkpoints.is_shared", lambda _: False)
        fc.simulation.train(process, data, rounds=1, **options)
    assert manifest_of(tmp_path / "round-000001.ckpt")["format_version"] == 1
    resumed = fc.simulation.train(process, data, rounds=2, **options)
    assert len(manifest_of(tmp_path / "round-000002.ckpt")["frozen"]) == 4
    assert len(frozen_files(tmp_path)) == 1
    whole = fc.simulation.train(process, data, rounds=2, progress=False)
    assert_identical(dict(resumed.client_states), dict(whole.client_states))


def test_small_frozen_weights_stay_in_a_checkpoint_of_version_1(tmp_path):
    history = run(tmp_path, 1, build(tables(size=1024)))
    (path,) = tmp_path.iterdir()
    assert manifest_of(path)["format_version"] == 1
    assert history.weights.non_trainable[0].flags.writeable
