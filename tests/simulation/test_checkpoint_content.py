"""Sound checksums do not excuse a checkpoint's content. `fuzz/checkpoint.py` looks for more."""

import json
import zipfile
from pathlib import Path

import pytest
from resumable_run import build, run

from fedcontract.simulation import CheckpointError

SAVED = Path(__file__).parent / "saved" / "v1" / "round-000003.ckpt"
ENTRY = {"noise_multiplier": 1.0, "sampling_rate": 0.5, "rounds": 3}
ARRAY = "clients/0/value.npy"


@pytest.fixture(scope="module")
def process():
    return build()


def setting(key, value):
    def edit(content):
        first, *rest = [content] if content.startswith(b"{\n") else content.split(b"\n")
        return b"\n".join([json.dumps(json.loads(first) | {key: value}).encode(), *rest])

    return edit


def claiming(shape):
    return lambda content: content.replace(b"(), }".ljust(len(shape) + 3), shape + b", }")


@pytest.mark.parametrize(
    ("entry", "edit"),
    [
        ("manifest.json", setting("clients", [0])),
        ("manifest.json", setting("clients", "ab")),
        ("manifest.json", setting("clients", ["client 1", "client 1"])),
        ("manifest.json", setting("sampler", [])),
        ("manifest.json", setting("privacy", [{}])),
        ("manifest.json", setting("privacy", [ENTRY | {"rounds": -3}])),
        ("manifest.json", setting("privacy", [ENTRY | {"rounds": 10**400}])),
        ("manifest.json", setting("privacy", [ENTRY | {"noise_multiplier": 10**400}])),
        ("history.jsonl", setting("number", 7)),
        ("history.jsonl", setting("metrics", None)),
        ("history.jsonl", setting("clients", "ab")),
        ("history.jsonl", lambda _: b"[]\n[]\n[]"),
        (ARRAY, lambda content: content.replace(b"}", b"(")),
        (ARRAY, claiming(b"(1125899906842624,)")),
    ],
)
def test_an_entry_of_the_wrong_form_is_damage(process, tmp_path, entry, edit):
    with zipfile.ZipFile(SAVED) as old, zipfile.ZipFile(tmp_path / SAVED.name, "w") as new:
        assert edit(old.read(entry)) != old.read(entry)
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name == entry else old.read(name))
    with pytest.raises(CheckpointError, match=r"round-000003.ckpt is damaged"):
        run(tmp_path, 4, process)


def test_so_is_a_privacy_journal_of_the_wrong_form(process, tmp_path):
    (tmp_path / "privacy.json").write_text(json.dumps({"format_version": 1, "privacy": [{}]}))
    with pytest.raises(CheckpointError, match=r"privacy.json is damaged"):
        run(tmp_path, 1, process, noise_key=None)
