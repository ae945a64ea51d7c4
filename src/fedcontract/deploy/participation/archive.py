"""What a site keeps for its own records: contracts, their schemas, and studies' final models."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, BinaryIO

import filelock

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.failures import TaskRefused
from fedcontract.safe_files import open_private, replacing

DEFAULT_MAX_BYTES = 10 * 2**30
_SHA256 = re.compile("[0-9a-f]{64}")
_MODEL_SUFFIXES = (".safetensors", ".weights.h5", ".npz")
# The least that a file counts for, so that the limit on bytes also bounds the number of files.
_SMALLEST_FILE = 4096
_CHUNK_BYTES = 2**20


class Archive:
    """The folder `archive` in a work folder. Threads and processes may share it.

    The contracts with their schemas may take `max_bytes`, and so may the models, so that no model
    keeps a contract from running. Each file is named by hashes, and never by the server's words.
    """

    def __init__(self, work_dir: Path, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.max_bytes, self._root = max_bytes, work_dir / "archive"
        self._contracts, self._models = self._root / "contracts", self._root / "models"

    def keep_contract(self, sha256: str, file: bytes) -> None:
        """Keep a contract's file. A repeat costs only a look at the folder."""
        self._keep(sha256, ".pb", file)

    def keep_schema(self, sha256: str, file: bytes) -> None:
        """Keep a schema's JSON."""
        self._keep(sha256, ".json", file)

    def contract(self, sha256: str) -> bytes | None:
        """The contract with this hash, or None if it is not kept or has been changed."""
        return self._read(sha256, ".pb")

    def schema(self, sha256: str) -> bytes | None:
        """The schema's JSON with this hash, or None if it is not kept or has been changed."""
        return self._read(sha256, ".json")

    def models(self) -> list[Path]:
        """The files of the models that are kept."""
        return sorted(self._models.glob("*"))

    def note_work(self, study_id: str) -> None:
        """Record that the site has worked for a study, and so may be given its model."""
        if study_id and not (mark := self._mark(study_id)).exists():
            self._make(mark.parent)
            os.close(open_private(str(mark), os.O_CREAT | os.O_WRONLY))

    def note_version(self, study_id: str, data_set: str, version: str) -> bool:
        """Record the version of a data set that a study reads, and say if it has read another."""
        mark, new = self._mark(study_id), _digest(version).encode()
        path = mark.with_suffix(f".{_digest(data_set)[:12]}")
        old = path.read_bytes() if path.exists() else None
        if version and old != new:
            self._make(path.parent)
            with replacing(path, private=True) as file:
                file.write(new)
        return bool(version) and old not in (None, new)

    def forget_versions(self, study_id: str) -> None:
        """Forget which versions a study has read."""
        for path in (mark := self._mark(study_id)).parent.glob(f"{mark.name}.*"):
            path.unlink(missing_ok=True)

    def check_model(self, study_id: str, keep: pb.Keep, size: int) -> None:
        """Refuse a model that would not be kept, before it is downloaded."""
        if not self._mark(study_id).exists():
            raise TaskRefused("This site has done no work for the study, so it keeps no model.")
        if not self._model_path(study_id, keep).exists():
            self._check_room(self._models, size)

    def keep_model(self, study_id: str, keep: pb.Keep, payload: IO[bytes]) -> Path:
        """Copy a model's file into the archive, and return its path. The bytes are not parsed."""
        self.check_model(study_id, keep, size := payload.seek(0, os.SEEK_END))
        payload.seek(0)
        path, digest = self._model_path(study_id, keep), hashlib.sha256()
        with self._adding(path, size) as file:
            while chunk := payload.read(_CHUNK_BYTES):
                digest.update(chunk)
                file.write(chunk)
            _check_hash(digest.hexdigest(), keep.sha256)
        return path

    def _keep(self, sha256: str, suffix: str, contents: bytes) -> None:
        path = self._contracts / f"{_checked(sha256)}{suffix}"
        if not (path.is_file() and path.stat().st_size == len(contents)):
            _check_hash(hashlib.sha256(contents).hexdigest(), sha256)
            with self._adding(path, len(contents)) as file:
                file.write(contents)

    def _read(self, sha256: str, suffix: str) -> bytes | None:
        if _SHA256.fullmatch(sha256):
            with contextlib.suppress(FileNotFoundError):
                contents = (self._contracts / f"{sha256}{suffix}").read_bytes()
                return contents if hashlib.sha256(contents).hexdigest() == sha256 else None
        return None

    def _mark(self, study_id: str) -> Path:
        return self._root / "studies" / _digest(study_id)

    def _model_path(self, study_id: str, keep: pb.Keep) -> Path:
        # A notebook's study may train several models.
        suffix = next((x for x in _MODEL_SUFFIXES if keep.file_name.endswith(x)), ".data")
        return self._models / f"{_digest(study_id)[:12]}-{_checked(keep.sha256)[:20]}{suffix}"

    @contextlib.contextmanager
    def _adding(self, path: Path, size: int) -> Iterator[BinaryIO]:
        self._make(path.parent)
        with filelock.FileLock(f"{path.parent}.lock", mode=0o600):
            for leftover in path.parent.glob("*.partial"):  # From a process that was killed.
                leftover.unlink()
            if not path.exists():
                self._check_room(path.parent, size)
            with replacing(path, private=True) as file:
                yield file

    def _check_room(self, folder: Path, size: int) -> None:
        """The folder is measured each time, so that moving files out of it makes room at once."""
        used = 0
        for path in folder.glob("*"):
            with contextlib.suppress(FileNotFoundError):
                used += 0 if path.suffix == ".partial" else max(path.stat().st_size, _SMALLEST_FILE)
        if used + max(size, _SMALLEST_FILE) > self.max_bytes:
            raise TaskRefused(
                f"The site's archive of {folder.name} has no room for {size:,} more bytes: its "
                f"limit is {self.max_bytes:,}. The site can move files out of "
                f"archive/{folder.name} in its work folder, or raise max_archive_bytes."
            )

    def _make(self, folder: Path) -> None:
        for each in (self._root, folder):
            each.mkdir(mode=0o700, exist_ok=True)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _checked(sha256: str) -> str:
    if not _SHA256.fullmatch(sha256):
        raise TaskRefused("A file's SHA-256 must be 64 hex digits in lower case.")
    return sha256


def _check_hash(found: str, announced: str) -> None:
    if found != announced:
        raise TaskRefused("The file does not have the hash that was announced, and is not kept.")
