"""Checkpoints of a run. `docs/reference/checkpoints.md` has the format."""

from __future__ import annotations

import contextlib
import json
import logging
import re
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
from google.protobuf.message import DecodeError

from fedcontract.executors.remote import Remote
from fedcontract.fingerprints.arrays import content_hash, is_shared
from fedcontract.fingerprints.frozen_files import FrozenFiles
from fedcontract.learning.accounting import PrivacyAccountant
from fedcontract.learning.templates import LearningProcess
from fedcontract.safe_files import replacing
from fedcontract.simulation.entries import Reader, entries_of, tensors_by_path, write_entry
from fedcontract.simulation.history import Failure, Round
from fedcontract.simulation.storage import CheckpointError, locked
from fedcontract.types.algebra import StructType, Type
from fedcontract.types.parts import Array

FORMAT_VERSION = 2
# A file that names no frozen array keeps this version, which earlier releases read.
_SELF_CONTAINED_VERSION = 1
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

    # Whether the caller gets the run's states, and may start other runs from them.
    shares_states = True

    def __init__(self, folder: Path, state_type: Type, client_type: Type | None) -> None:
        self.folder = folder
        self._types = {
            "state": state_type,
            "client_state": StructType([]) if client_type is None else client_type,
        }
        self._history: list[bytes] = []
        self._whole: list[Path] = []
        self._frozen = FrozenFiles(folder / "frozen")
        # This also refuses now what could not be saved after a round.
        self._layouts = {
            name: {path: str(tensor) for path, tensor in tensors_by_path(declared, name)}
            for name, declared in self._types.items()
        }

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Make the folder if it is new, and keep every other run out of it."""
        return locked(self.folder / "checkpoints.lock")

    def save(self, snapshot: Snapshot) -> None:
        """Write a checkpoint, and delete older ones except the last that is known to be intact."""
        states = snapshot.client_states
        tokens = {client: own.token for client, own in states.items() if isinstance(own, Remote)}
        held = {client: own for client, own in states.items() if client not in tokens}
        entries = self._entries_of("state", self._types["state"], snapshot.state)
        for index, own in enumerate(held.values()):
            entries |= self._entries_of(f"clients/{index}", self._types["client_state"], own)
        hashes = {name: content_hash(x) for name, x in entries.items() if is_shared(x)}
        frozen = {hashes[name]: entries.pop(name) for name in hashes}
        manifest = {
            "format_version": FORMAT_VERSION if frozen else _SELF_CONTAINED_VERSION,
            "round": len(snapshot.rounds),
            "sampler": snapshot.sampler,
            "settings": snapshot.settings,
            "privacy": snapshot.privacy,
            "clients": list(held),
            "state_tokens": tokens,
            **self._layouts,
            **({"frozen": hashes} if frozen else {}),
        }
        self._prune(frozen)  # What a failed run left behind may be what fills the disk.
        self._frozen.add(frozen)
        path = self.folder / f"round-{len(snapshot.rounds):06}.ckpt"
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr("manifest.json", json.dumps(manifest, indent=1))
            self._write_rounds(archive, snapshot.rounds)
            for name, array in entries.items():
                self._write_entry(archive, name, array)
        if self.shares_states:
            _handles[self.folder.resolve()] = [states[client] for client in tokens]
        self._whole = [*(x for x in self._whole if x != path), path][-_KEPT:]
        for older in _paths(self.folder):
            if _number(older) < _number(self._whole[0]):
                older.unlink()
        self._prune(frozen)

    def load(self, first_state: Any = None) -> Snapshot | None:
        """The newest intact checkpoint, or None if the folder has no checkpoint at all.

        It shares the frozen arrays that it has in common with the run's `first_state`.
        """
        damaged = []
        first = {} if first_state is None else entries_of("", self._types["state"], first_state)
        for path in _paths(self.folder):
            try:
                snapshot = self._read(path, first.values())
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

    def first_rounds(self, saved: Snapshot | None) -> Any:
        """The list of rounds that a run starts from, and appends its own to."""
        return [] if saved is None else list(saved.rounds)

    def note_privacy(self, ledger: Sequence[Mapping[str, Any]]) -> None:
        """Record a private round before it runs, so that it counts even if the run is killed."""
        note = {"format_version": _SELF_CONTAINED_VERSION, "privacy": ledger}
        with replacing(self.folder / "privacy.json") as file:
            file.write(json.dumps(note).encode())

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

    def _entries_of(self, folder: str, declared: Type, value: Any) -> dict[str, Any]:
        return entries_of(folder, declared, value)

    def _write_entry(self, archive: zipfile.ZipFile, name: str, entry: Any) -> None:
        write_entry(archive, name, entry)

    def _state_in(self, reader: Reader, folder: str, declared: Type) -> Any:
        return reader.state(folder, declared)

    def _write_rounds(self, archive: zipfile.ZipFile, rounds: Sequence[Round]) -> None:
        # Rounds do not change once they are over, so each is encoded once.
        self._history += map(line_of, rounds[len(self._history) :])
        archive.writestr("history.jsonl", b"\n".join(self._history))

    def _read_rounds(self, archive: zipfile.ZipFile) -> Sequence[Round]:
        lines = archive.read("history.jsonl").splitlines()
        return [round_in(line, number) for number, line in enumerate(lines, 1)]

    def _prune(self, in_use: Collection[str]) -> None:
        """Delete each frozen array that no checkpoint names, not even a copy that a user made."""
        if not self._frozen.others(in_use):
            return
        needed = set(in_use)
        for path in self.folder.glob("*.ckpt"):
            try:
                with zipfile.ZipFile(path) as archive:
                    needed.update(_hashes(_manifest(archive, path)).values())
            except (OSError, CheckpointError):  # It may be intact, and need any of them.
                return
            except _DAMAGE:
                continue
        self._frozen.keep_only(needed)

    def _read(self, path: Path, own: Collection[Array]) -> Snapshot:
        with zipfile.ZipFile(path) as archive:
            manifest = _manifest(archive, path)
            for name, layout in self._layouts.items():
                _compare(path, manifest[name], layout)
            rounds = self._read_rounds(archive)
            if len(rounds) != manifest["round"] or len(rounds) != _number(path):
                raise ValueError(f"it holds {len(rounds)} rounds")
            reader = Reader(archive, self._frozen, _hashes(manifest), own)
            client_states = {
                client: self._state_in(reader, f"clients/{index}", self._types["client_state"])
                for index, client in enumerate(_ids(manifest["clients"]))
            }
            tokens = dict(manifest.get("state_tokens", {}))
            client_states |= {client: Remote(str(token)) for client, token in tokens.items()}
            state = self._state_in(reader, "state", self._types["state"])
        sampler, ledger = _typed(dict, manifest["sampler"]), _ledger(manifest["privacy"])
        settings = _typed(dict, manifest.get("settings", {}))
        return Snapshot(state, rounds, client_states, sampler, ledger, settings)


def state_types(process: LearningProcess) -> tuple[Type, Type | None]:
    """The types of the server's state and of a client's, as `Checkpoints` takes them."""
    (state_type,), own = process.state_type.children(), process.initialize_client
    return state_type, own.type_signature.result if own else None


def last_round(folder: Path) -> int:
    """The round of a folder's newest checkpoint, which is not read, or 0."""
    return max(map(_number, _paths(folder)), default=0)


def _paths(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("*.ckpt") if _NAME.fullmatch(path.name)]
    return sorted(found, key=_number, reverse=True)


def _number(path: Path) -> int:
    return int(path.stem.removeprefix("round-"))


def _manifest(archive: zipfile.ZipFile, path: Path) -> Any:
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
        raise ValueError("an entry is compressed")
    return _versioned(archive.read("manifest.json"), path)


def _hashes(manifest: Any) -> dict[str, str]:
    return {entry: _typed(str, x) for entry, x in _typed(dict, manifest.get("frozen", {})).items()}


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


def line_of(record: Round) -> bytes:
    """A round as one line of JSON, without the line's end."""
    return json.dumps(attrs.asdict(record)).encode()


def round_in(line: bytes, number: int) -> Round:
    """The round with this number, from its line."""
    fields = json.loads(line)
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
