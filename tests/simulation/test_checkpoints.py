import errno
import json
import os
import random
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import resumable_run
from learning_support import assert_close, assert_identical, federation, linear_model
from resumable_run import build, run

import fedcontract as fc
from fedcontract.learning import algorithms, optimizers
from fedcontract.simulation import CheckpointError

SAVED = Path(__file__).parent / "saved" / "v1"


@pytest.fixture(scope="module")
def process():
    return build()


def assert_same_run(got, wanted):
    assert_identical(got.state, wanted.state)
    assert got.client_states == wanted.client_states
    assert got.rounds == wanted.rounds


def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(process, tmp_path):
    moments, reached = random.Random(0), []
    command = [sys.executable, resumable_run.__file__, tmp_path, str(10**6)]  # It never finishes.
    for _ in range(3):
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
            reached.append(int(child.stdout.readline()))
            time.sleep(moments.uniform(0, 0.03))
            child.kill()
    assert reached == sorted(set(reached))
    rounds = len(run(tmp_path, 0, process)) + 2
    assert rounds > reached[-1]
    assert_same_run(run(tmp_path, rounds, process), run(None, rounds, process))
    assert len(list(tmp_path.iterdir())) == 2


def test_a_keras_run_carries_on_with_its_schedule_optimizer_and_client_state(tmp_path):
    def model_fn():
        layers = [
            keras.layers.Dropout(0.2),
            keras.layers.BatchNormalization(),
            linear_model().keras_model,
        ]
        return fc.learning.from_keras_model(keras.Sequential([keras.Input((3,)), *layers]), "mse")

    def train(rounds, **options):
        client, server = optimizers.build_sgdm(lambda n: 0.1 / (1 + n)), optimizers.build_adam(0.1)
        process = algorithms.build_scaffold(model_fn, client, server, num_clients=6)
        return fc.simulation.train(
            process,
            federation(range(3, 9)),
            rounds=rounds,
            clients_per_round=2,
            progress=False,
            **options,
        )

    train(5, checkpoint_dir=tmp_path, checkpoint_every=3)
    resumed, unbroken = train(10, checkpoint_dir=tmp_path), train(10)
    assert_identical(
        (resumed.state, resumed.client_states), (unbroken.state, unbroken.client_states)
    )
    assert resumed.series("train/loss") == unbroken.series("train/loss")


def test_a_full_disk_loses_only_the_round_in_hand(process, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run(tmp_path, 3, process)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="No space"):
            run(tmp_path, 6, process)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "round-000002.ckpt",
        "round-000003.ckpt",
    ]
    assert_same_run(run(tmp_path, 6, process), run(None, 6, process))


def test_damage_anywhere_is_reported_or_harmless(process, tmp_path, caplog):
    wanted = {rounds: run(None, rounds, process) for rounds in (2, 3)}
    run(tmp_path, 3, process)
    newest, places = tmp_path / "round-000003.ckpt", random.Random(1)
    whole, reported = newest.read_bytes(), 0
    for trial in range(150):
        at = places.randrange(len(whole))
        flipped = whole[:at] + bytes([whole[at] ^ 1 << trial % 8]) + whole[at + 1 :]
        newest.write_bytes(flipped if trial % 5 else whole[:at])
        caplog.clear()
        history = run(tmp_path, 0, process)
        assert ("round-000003.ckpt is damaged" in caplog.text) == (len(history) == 2)
        assert_same_run(history, wanted[len(history)])
        reported += len(history) == 2
    assert reported > 75

    newest.write_bytes(b"")
    assert_same_run(run(tmp_path, 3, process), wanted[3])
    for path in tmp_path.iterdir():
        path.write_bytes(b"nonsense")
    with pytest.raises(CheckpointError, match="No checkpoint can be read"):
        run(tmp_path, 3, process)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"nonsense"] * 2


def test_a_checkpoint_of_another_model_run_or_release_is_refused(process, tmp_path):
    run(tmp_path, 1, process)
    differs = (
        r"state.global_model_weights.trainable\[0\] is float32\[2\] there and float32\[3\] here"
    )
    with pytest.raises(CheckpointError, match=differs):
        run(tmp_path, 2, build(size=3))
    with pytest.raises(CheckpointError, match="seed is 4 there and 5 here"):
        run(tmp_path, 2, process, seed=5)
    with pytest.raises(CheckpointError, match="whether they are private"):
        run(tmp_path, 2, build(private=False))
    with pytest.raises(CheckpointError, match="noise_key is 'fixed' there and 'secret' here"):
        run(tmp_path, 2, process, noise_key=None)
    with zipfile.ZipFile(tmp_path / "round-000002.ckpt", "w") as newer:
        newer.writestr("manifest.json", json.dumps({"format_version": 3}))
    with pytest.raises(CheckpointError, match="newer format version 3"):
        run(tmp_path, 3, process)


def test_a_private_round_that_is_run_again_counts_again(process, tmp_path):
    def crash(_):
        raise KeyboardInterrupt

    unbroken = run(None, 4, process, noise_key=None).series("epsilon")
    run(tmp_path, 2, process, noise_key=None)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, 3, process, noise_key=None, central_evaluation=crash)
    resumed = run(tmp_path, 3, process, noise_key=None).series("epsilon")
    assert resumed == {1: unbroken[1], 2: unbroken[2], 3: unbroken[4]}


def test_a_checkpoint_of_format_1_opens_whole(process, tmp_path, caplog):
    """Its cohorts were drawn by position, so only the file can vouch for the numbers."""
    shutil.copytree(SAVED, tmp_path, dirs_exist_ok=True)
    opened = run(tmp_path, 3, process)
    assert "drew clients by position" in caplog.text
    with np.load(SAVED / "round-000003.ckpt") as file:
        stored = [file[name] for name in file if name.startswith("state/") and ".pb" not in name]
        clients, ledger = map(json.loads(file["manifest.json"]).get, ["clients", "privacy"])
        visits = {client: file[f"clients/{at}/value"] for at, client in enumerate(clients)}
        rounds = [json.loads(line) for line in file["history.jsonl"].splitlines()]
    numbers = [x for x in fc.structure.flatten(opened.state) if not isinstance(x, bytes)]
    assert_identical(numbers, stored)
    assert_close(opened.weights, [np.float32([0.851264, -0.25785])])
    assert opened.state.client_work == {"label": b"points"}
    assert opened.client_states == visits
    assert [record.metrics for record in opened] == [record["metrics"] for record in rounds]
    # The clients' states show the cohorts, so the credit that the file took for them is withdrawn.
    assert ledger == [{"noise_multiplier": 0.3, "sampling_rate": 0.5, "rounds": 3}]
    assert opened.privacy_spent == [ledger[0] | {"sampling_rate": 1.0}]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["round-000003.ckpt"]

    carried_on, unbroken = run(tmp_path, 5, process), run(None, 5, process)
    first_three = run(None, 3, process).client_states
    for client in resumable_run.DATA:
        later = unbroken.client_states.get(client, 0) - first_three.get(client, 0)
        assert carried_on.client_states.get(client, 0) == visits.get(client, 0) + later
    assert carried_on.state.finalizer["round_number"] == unbroken.state.finalizer["round_number"]
    both = [*opened.privacy_spent, unbroken.privacy_spent[0] | {"rounds": 2}]
    assert carried_on[-1].metrics["epsilon"] == fc.learning.PrivacyAccountant(both).epsilon(1e-5)
    assert (carried_on.weights.trainable[0] != opened.weights.trainable[0]).all()
    caplog.clear()
    run(tmp_path, 6, process)
    assert "The first 3 rounds" in caplog.text
