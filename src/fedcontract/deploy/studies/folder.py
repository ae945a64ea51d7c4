"""The files of one submitted study. `docs/reference/studies.md` has the format."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
from attrs.validators import deep_iterable, deep_mapping, in_, instance_of, matches_re
from google.protobuf import json_format

from fedcontract.deploy import studies_pb2 as pb
from fedcontract.safe_files import replacing, sync_folder
from fedcontract.simulation.journal import JOURNAL

FORMAT_VERSION = 1
ENDED = ("finished", "stopped", "failed")
_ID = re.compile("[0-9a-f]{16}")
_SCRATCH = ".partial"

_texts: Any = deep_iterable(instance_of(str), instance_of(list))


@attrs.frozen(kw_only=True)
class Head:
    """Who submitted a training and when, and the bytes that it was given room for."""

    analyst: str = attrs.field(validator=instance_of(str))
    submitted_at: float = attrs.field(validator=instance_of(float))
    reserved_bytes: int = attrs.field(validator=instance_of(int))


@attrs.frozen(kw_only=True)
class Standing:
    """What changes about a study, apart from its rounds.

    It `expects` the sites that it has known of. `helpers` has each site that has trained, with the
    round of the model that it has been given since, or 0. `serial` is that of the certificate
    with which the study was submitted or last resumed, in hex.
    """

    state: str = attrs.field(default="unfinished", validator=in_(("unfinished", *ENDED)))
    reason: str = attrs.field(default="", validator=instance_of(str))
    serial: str = attrs.field(default="0", validator=matches_re("[0-9a-f]+"))
    expects: list[str] = attrs.field(factory=list, validator=_texts)
    helpers: Mapping[str, int] = attrs.field(
        factory=dict, validator=deep_mapping(instance_of(str), instance_of(int), instance_of(dict))
    )
    privacy_spent: list[Any] = attrs.field(factory=list, validator=instance_of(list))


class StudyFolder:
    """A study's folder. Its name is the study's id, and no file's name has an analyst's text."""

    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints, self.models = path, path / "checkpoints", path / "models"

    @classmethod
    def all_in(cls, root: Path) -> list[StudyFolder]:
        """The studies in a folder. What a killed server had half stored or deleted is removed."""
        for path in root.glob(f"*{_SCRATCH}"):
            if _ID.fullmatch(path.stem):
                shutil.rmtree(path, ignore_errors=True)
        return [cls(path) for path in sorted(root.iterdir()) if _ID.fullmatch(path.name)]

    @contextlib.contextmanager
    def drafting(self) -> Iterator[StudyFolder]:
        """A folder to fill, which becomes this one only once it is whole and on the disk."""
        draft = StudyFolder(self.path.with_suffix(_SCRATCH))
        try:
            for path in (draft.path, draft.checkpoints, draft.models):
                path.mkdir(0o700, exist_ok=True)
            yield draft
            draft.path.rename(self.path)
            sync_folder(self.path.parent)
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)

    def delete(self) -> None:
        """Remove the study. A kill leaves all of it, or nothing that counts."""
        doomed = self.path.with_suffix(_SCRATCH)
        with contextlib.suppress(FileNotFoundError):
            self.path.rename(doomed)
        sync_folder(self.path.parent)
        shutil.rmtree(doomed, ignore_errors=True)

    def contract(self, name: str) -> Path:
        """The file of a contract, such as `process.next`."""
        return self.path / f"{name}.pb"

    def write_training(self, head: Head, training: pb.Training) -> None:
        """Store what was submitted."""
        fields = json_format.MessageToDict(training, preserving_proto_field_name=True)
        self._write("study.json", attrs.asdict(head) | {"training": fields})

    def read_training(self) -> tuple[Head, pb.Training]:
        """What was submitted. A damaged file is a `ValueError`."""
        with self._reading("study.json") as fields:
            training = json_format.ParseDict(fields.pop("training"), pb.Training())
            return Head(**fields), training

    def write_standing(self, standing: Standing) -> None:
        """Store a study's standing."""
        self._write("state.json", attrs.asdict(standing))

    def read_standing(self) -> Standing:
        """The study's standing. A damaged file is a `ValueError`."""
        with self._reading("state.json") as fields:
            return Standing(**fields)

    def lines(self, count: int, *, start: int = 0, skip: int = 0) -> Iterator[tuple[bytes, int]]:
        """Lines of the history, each with its end, after `skip` lines from the byte `start`."""
        if count > 0:
            with (self.checkpoints / JOURNAL).open("rb") as file:
                file.seek(start)
                for line in itertools.islice(file, skip, skip + count):
                    yield line, file.tell()

    def size(self, *, with_models: bool = True) -> int:
        """The bytes of the study's files."""
        folders = [self.path, self.checkpoints, self.checkpoints / "frozen"]
        total = 0
        for folder in [*folders, self.models] if with_models else folders:
            for path in folder.glob("*"):
                with contextlib.suppress(OSError):
                    total += path.stat().st_size
        return total

    def _write(self, name: str, fields: Mapping[str, Any]) -> None:
        with replacing(self.path / name) as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=1).encode())

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[Any]:
        try:
            fields = json.loads((self.path / name).read_bytes())
            if (version := fields.pop("format_version")) > FORMAT_VERSION:
                raise ValueError(
                    f"it has the newer format version {version}, and this release reads up to "
                    f"version {FORMAT_VERSION}. Upgrade fedcontract"
                )
            yield fields
        except Exception as error:  # JSON of another shape fails in many ways.
            reason = error.strerror if isinstance(error, OSError) else error
            raise ValueError(f"The study's {name} cannot be read: {reason!s:.300}.") from error
