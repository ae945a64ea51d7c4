"""Checkpoints of a run. `docs/reference/checkpoints.md` has the format."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import re
import tokenize
import urllib.parse
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from google.protobuf.message import DecodeError

from fedcontract.executors.arguments import Cohort, from_python
from fedcontract.executors.remote import Remote
from fedcontract.ir import codec, computation_pb2
from fedcontract.learning.accounting import PrivacyAccountant
from fedcontract.safe_files import replacing
from fedcontract.simulation.history import Failure, Round
from fedcontract.simulation.storage import CheckpointError, locked
from fedcontract.types import npy
from fedcontract.types.algebra import StructType, TensorType, Type
from fedcontract.types.mismatch import fields_by_path
from fedcontract.types.parts import Array, in_containers, parts_of
from fedcontract.types.values import to_array, to_result

FORMAT_VERSION = 1
_KEPT = 2
_FAILURE_FIELDS = (str, int, str, str, str, bool)
_NAME = re.compile(r"round-(\d+)\.ckpt")
_DAMAGE = (
    tokenize.TokenError,  # NumPy reads an array's header as Python text.
    zipfile.BadZipFile,
    zlib.error,
    DecodeError,
    EOFError,
    LookupError,
    MemoryError,  # A header may claim any size.
    OSError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)

_log = logging.getLogger("fedcontract")
# A deployed client keeps a state only while its handle lives. These are each folder's latest.
_handles: dict[Path, list[Remote]] = {}


@attrs.frozen(eq=False)
class Snapshot:
    """Everything that a run needs to resume. `rounds` has every round so far."""

    state: Any
    rounds: Sequence[Round]
    client_states: Mapping[str, Any]
    sampler: Mapping[str, Any]
    privacy: Sequence[Mapping[str, Any]]
    settings: Mapping[str, Any]


class Checkpoints:
    """The folder of one run, whose server and clients have states of the given types."""

    def __init__(self, folder: Path, state_type: Type, client_type: Type | None) -> None:
        self.folder = folder
        self._types = {
            "state": state_type,
            "client_state": StructType([]) if client_type is None else client_type,
        }
        self._history: list[bytes] = []
        self._whole: list[Path] = []
        # This also refuses now what could not be saved after a round.
        self._layouts = {
            name: {path: str(tensor) for path, tensor in _fields(declared, name)}
            for name, declared in self._types.items()
        }

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Make the folder if it is new, and keep every other run out of it."""
        return locked(self.folder / "checkpoints.lock")

    def save(self, snapshot: Snapshot) -> None:
        """Write a checkpoint, and delete older ones except the last that is known to be intact."""
        # Rounds do not change once they are over, so each is encoded once.
        self._history += [
            json.dumps(attrs.asdict(x)).encode() for x in snapshot.rounds[len(self._history) :]
        ]
        states = snapshot.client_states
        tokens = {client: own.token for client, own in states.items() if isinstance(own, Remote)}
        held = {client: own for client, own in states.items() if client not in tokens}
        manifest = {
            "format_version": FORMAT_VERSION,
            "round": len(snapshot.rounds),
            "sampler": snapshot.sampler,
            "settings": snapshot.settings,
            "privacy": snapshot.privacy,
            "clients": list(held),
            "state_tokens": tokens,
            **self._layouts,
        }
        path = self.folder / f"round-{len(snapshot.rounds):06}.ckpt"
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr("manifest.json", json.dumps(manifest, indent=1))
            archive.writestr("history.jsonl", b"\n".join(self._history))
            _write(archive, "state", self._types["state"], snapshot.state)
            for index, own in enumerate(held.values()):
                _write(archive, f"clients/{index}", self._types["client_state"], own)
        _handles[self.folder.resolve()] = [states[client] for client in tokens]
        self._whole = [*(x for x in self._whole if x != path), path][-_KEPT:]
        for older in self._paths():
            if _number(older) < _number(self._whole[0]):
                older.unlink()

    def load(self) -> Snapshot | None:
        """The newest intact checkpoint, or None if the folder has no checkpoint at all."""
        damaged = []
        for path in self._paths():
            try:
                snapshot = self._read(path)
            except _DAMAGE as error:
                damaged.append(f"{path} is damaged ({type(error).__name__}: {error})")
                _log.warning("The checkpoint %s; trying the one before it.", damaged[-1])
            else:
                self._whole = [path]
                return snapshot
        if damaged:
            raise CheckpointError(
                f"No checkpoint can be read: {'; '.join(damaged)}. "
                "To start afresh, use another folder."
            )
        return None

    def note_privacy(self, ledger: Sequence[Mapping[str, Any]]) -> None:
        """Record a private round before it runs, so that it counts even if the run is killed."""
        with replacing(self.folder / "privacy.json") as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, "privacy": ledger}).encode())

    def noted_privacy(self) -> Any:
        """The last ledger given to `note_privacy`, or None."""
        path = self.folder / "privacy.json"
        try:
            if not path.exists():
                return None
            return _ledger(_versioned(path.read_bytes(), path)["privacy"])
        except _DAMAGE as error:
            raise CheckpointError(
                f"{path} is damaged ({error}). Delete it to go on from the checkpoint's own "
                "record, which leaves out any round that was lost."
            ) from error

    def _paths(self) -> list[Path]:
        found = [path for path in self.folder.iterdir() if _NAME.fullmatch(path.name)]
        return sorted(found, key=_number, reverse=True)

    def _read(self, path: Path) -> Snapshot:
        with zipfile.ZipFile(path) as archive:
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise ValueError("an entry is compressed")
            manifest = _versioned(archive.read("manifest.json"), path)
            for name, layout in self._layouts.items():
                _compare(path, manifest[name], layout)
            lines = archive.read("history.jsonl").splitlines()
            rounds = [_round(json.loads(line), number) for number, line in enumerate(lines, 1)]
            if len(rounds) != manifest["round"] or len(rounds) != _number(path):
                raise ValueError(f"it holds {len(rounds)} rounds")
            client_states = {
                client: _value(archive, f"clients/{index}", self._types["client_state"])
                for index, client in enumerate(_ids(manifest["clients"]))
            }
            tokens = dict(manifest.get("state_tokens", {}))
            client_states |= {client: Remote(str(token)) for client, token in tokens.items()}
            state = _value(archive, "state", self._types["state"])
        sampler, ledger = _typed(dict, manifest["sampler"]), _ledger(manifest["privacy"])
        settings = _typed(dict, manifest.get("settings", {}))
        return Snapshot(state, rounds, client_states, sampler, ledger, settings)


def _number(path: Path) -> int:
    return int(path.stem.removeprefix("round-"))


def _versioned(data: bytes, path: Path) -> Any:
    content = json.loads(data)
    if content["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has the newer format version {content['format_version']}, and this release "
            f"reads up to version {FORMAT_VERSION}. Upgrade fedcontract."
        )
    return content


def _compare(path: Path, saved: Mapping[str, str], wanted: Mapping[str, str]) -> None:
    for field in {**wanted, **saved}:
        if saved.get(field) != wanted.get(field):
            raise CheckpointError(
                f"{path} comes from another model or algorithm: {field} is "
                f"{saved.get(field, 'absent')} there and {wanted.get(field, 'absent')} here. "
                "Build the same process, or use another folder."
            )


def arrays_by_path(declared: Type, value: Any, root: str) -> Iterator[tuple[str, Array]]:
    """Each tensor of a state, under its path."""
    paths = (path for path, _ in _fields(declared, root))
    return zip(paths, parts_of(from_python(value, declared, Cohort())), strict=True)


def _fields(declared: Type, root: str) -> Iterator[tuple[str, TensorType]]:
    for path, part in fields_by_path(declared, root):
        if not isinstance(part, TensorType):
            raise CheckpointError(f"A checkpoint holds only tensors, but {path} is {part}.")
        yield path, part


def _write(archive: zipfile.ZipFile, folder: str, declared: Type, value: Any) -> None:
    for path, array in arrays_by_path(declared, value, ""):
        with archive.open(
            _entry(folder, path, array.dtype == object), "w", force_zip64=True
        ) as entry:
            if array.dtype == object:
                entry.write(codec.encode_tensor(array).SerializeToString())
            else:
                npy.write(entry, array)


def _value(archive: zipfile.ZipFile, folder: str, declared: Type) -> Any:
    def read(path: str, tensor: TensorType) -> Any:
        is_text = tensor.dtype.kind == "U"
        data = archive.read(_entry(folder, path, is_text))  # Reading it whole checks its CRC.
        if is_text:
            array = codec.decode_tensor(computation_pb2.Tensor.FromString(data))
        else:
            array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        return to_result(to_array(array, tensor))

    return in_containers(declared, (read(*field) for field in _fields(declared, "")))


def _entry(folder: str, path: str, is_text: bool) -> str:
    return f"{folder}/value{urllib.parse.quote(path, safe='[]')}.{'pb' if is_text else 'npy'}"


def _round(fields: Any, number: int) -> Round:
    if _typed(int, fields["number"]) != number:
        raise ValueError(f"round {number} has another number")
    failures = [Failure(**failure) for failure in _typed(list, fields["failures"])]
    for failure in failures:
        for kind, value in zip(_FAILURE_FIELDS, attrs.astuple(failure), strict=True):
            _typed(kind, value)
    clients, dropped = _ids(fields["clients"]), _ids(fields["dropped"])
    reports = _typed(dict, fields.get("evaluation_reports", {}))
    absent = {
        site: _typed(str, why) for site, why in _typed(dict, fields.get("absent", {})).items()
    }
    return Round(
        number, _typed(dict, fields["metrics"]), clients, dropped, failures, reports, absent
    )


def _ids(found: Any) -> list[str]:
    ids = [_typed(str, client) for client in _typed(list, found)]
    if len(set(ids)) < len(ids):
        raise ValueError("a client is listed twice")
    return ids


def _ledger(found: Any) -> Any:
    ledger = PrivacyAccountant(found).ledger if _typed(list, found) else []
    if any(entry["rounds"] >= 2**63 for entry in ledger):
        raise ValueError("it counts more private rounds than could have run")
    return ledger


def _typed(kind: type, found: Any) -> Any:
    """Check the type of a JSON value, which can be wrong even under a valid checksum."""
    if type(found) is not kind:
        raise TypeError(f"expected {kind.__name__} but got {found!r:.50}")
    return found
