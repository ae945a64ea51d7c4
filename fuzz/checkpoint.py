"""Any bytes as a checkpoint give a run that carries on, or a `CheckpointError`.

An input is a checkpoint's archive. Its entries are mutated and given sound checksums again. For a
run with frozen weights, the files of the folder `frozen` are entries too, and are taken out first.
"""

import contextlib
import io
import json
import logging
import sys
import tempfile
import zipfile
from pathlib import Path

import atheris
import harness

sys.path.append(str(harness.ROOT / "tests"))
with atheris.instrument_imports(include=["fedcontract"], enable_loader_override=False):
    import frozen_run
    import resumable_run

    import fedcontract as fc

PROCESS = resumable_run.build()
SAVED = harness.ROOT / "tests/simulation/saved/v1/round-000003.ckpt"
# Its frozen weights differ from the saved ones, so only the files can supply those.
FROZEN_PROCESS = frozen_run.build(frozen_run.tables(7))
FROZEN_SAVED = harness.ROOT / "tests/simulation/saved/v2/round-000002.ckpt"
FROZEN_FILES = {f"frozen/{path.name}": path for path in FROZEN_SAVED.parent.glob("frozen/*")}


def check(data):
    (check_with_frozen if b"frozen/" in data else check_alone)(data)


def check_with_frozen(data):
    with tempfile.TemporaryDirectory() as name, contextlib.suppress(fc.simulation.CheckpointError):
        folder = Path(name)
        (folder / FROZEN_SAVED.name).write_bytes(data)
        (folder / "frozen").mkdir()
        for entry in FROZEN_FILES:
            with contextlib.suppress(Exception), zipfile.ZipFile(io.BytesIO(data)) as archive:
                (folder / entry).write_bytes(archive.read(entry))
        history = frozen_run.run(folder, 3, FROZEN_PROCESS)
        assert [record.number for record in history] == [1, 2, 3]
        for found, saved in zip(history.weights.non_trainable, frozen_run.tables(), strict=True):
            assert found.tobytes() == saved.tobytes()


def with_frozen_files():
    with zipfile.ZipFile(data := io.BytesIO(FROZEN_SAVED.read_bytes()), "a") as archive:
        for entry, path in FROZEN_FILES.items():
            archive.writestr(entry, path.read_bytes())
    return data.getvalue()


def check_alone(data):
    with tempfile.TemporaryDirectory() as name, contextlib.suppress(fc.simulation.CheckpointError):
        folder = Path(name)
        (folder / SAVED.name).write_bytes(data)
        history = resumable_run.run(folder, 4, PROCESS)
        assert [record.number for record in history] == [1, 2, 3, 4]
        assert all(isinstance(client, str) for client in history.client_states)
        assert all(isinstance(client, str) for record in history for client in record.clients)
        repr(history), history._repr_html_()


def mutate(data, choices):
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = {name: archive.read(name) for name in archive.namelist()}
        name = choices.choice(["manifest.json", "history.jsonl", choices.choice(list(entries))])
        if name == "manifest.json":
            entries[name] = json.dumps(harness.mutate_json(json.loads(entries[name]), choices))
        elif name == "history.jsonl":
            lines = [json.loads(line) for line in entries[name].splitlines()]
            entries[name] = "\n".join(map(json.dumps, harness.mutate_json(lines, choices)))
        else:
            entries[name] = mutate_array(entries[name], choices)
    except Exception:  # An earlier mutation broke the archive, so it has no structure to keep.
        return None
    with zipfile.ZipFile(changed := io.BytesIO(), "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return changed.getvalue()


def mutate_array(data, choices):
    if choices.random() < 0.7:
        return harness.mutate_bytes(data)
    size = f"'shape': ({choices.choice(harness.NUMBERS)},".encode()
    return data.replace(b"'shape': (", size, 1).replace(b" " * (len(size) - 10), b"", 1)


if __name__ == "__main__":
    logging.disable()
    harness.run("checkpoint", check, [SAVED.read_bytes(), with_frozen_files()], mutate)
