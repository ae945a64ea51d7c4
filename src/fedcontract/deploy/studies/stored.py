"""A submitted study as the server holds it between its runs: a few numbers, and its folder."""

from __future__ import annotations

import contextlib
import logging
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.serving.live_study import LiveStudy
from fedcontract.deploy.serving.study_record import StudyRecord
from fedcontract.deploy.studies.folder import ENDED, Head, Standing, StudyFolder
from fedcontract.deploy.studies.models import read_model
from fedcontract.learning.models.files import WeightNames
from fedcontract.simulation.checkpoints import last_round, round_in

_log = logging.getLogger("fedcontract")


class Conflict(Exception):
    """A request does not fit the state that a study is in."""


class StoredStudy:
    """A study's identity and progress. `changed` guards every change, and tells of it.

    A study that cannot be read has failed. If even its analyst is unknown, only operators see it.
    It has a `live` study while a thread trains it or hands its model over.
    """

    def __init__(self, folder: StudyFolder) -> None:
        self.folder, self.id, self.changed = folder, folder.path.name, threading.Condition()
        self.head = Head(analyst="", submitted_at=0.0, reserved_bytes=0)
        self.standing, self.size = Standing(), folder.size()
        self.live: LiveStudy | None = None
        self.is_training = self.is_deleted = False
        # How often the run has gone back, because its last checkpoint was damaged.
        self.rewinds = 0
        self._record, self._keep_every = StudyRecord(pb.Study(id=self.id)), 1
        try:
            self._load()
        except (OSError, ValueError) as error:
            _log.error("The study in %s is left out. %s", folder.path, error)
            self.standing = Standing(state="failed", reason=str(error))

    @property
    def name(self) -> str:
        """What its analyst calls the study."""
        return self._record.study.name

    @property
    def round(self) -> int:
        """How many rounds have their checkpoint and their model on the disk."""
        return self._record.round

    @property
    def has_ended(self) -> bool:
        """Whether the study will do no more rounds, unless it is resumed."""
        return self.standing.state in ENDED and not self.is_training

    @property
    def owed(self) -> set[str]:
        """The sites that have helped a study that has ended, and lack its last model."""
        helpers = self.standing.helpers if self.has_ended and self.round else {}
        return {site for site, given in helpers.items() if given != self.round}

    @property
    def charge(self) -> int:
        """The bytes that the study counts for: those it has, or those that it is expected to."""
        return self.size if self.has_ended else max(self.size, self.head.reserved_bytes)

    def status(self) -> pb.StudyStatus:
        """The study as `fedcontract list` shows it."""
        with self.changed:
            status = self._record.status()
            status.is_submitted = True
            if self.has_ended:
                status.state, status.reason = self.standing.state, self.standing.reason
            elif self.live is None or not self.is_training:
                status.state = "queued"
            elif (live := self.live.status()).state == "waiting":
                status.state, status.reason = live.state, live.reason
                status.undecided.extend(live.undecided)
            else:
                status.state = "running"
        return status

    def note_round(self, number: int, metrics: Mapping[str, Any]) -> None:
        """Make a round known, once it is on the disk."""
        with self.changed:
            self.rewinds += number < self.round
            self._record.note_progress(number, self._record.target, metrics)
            self.changed.notify_all()

    def update(self, **changes: Any) -> None:
        """Change the study's standing, on the disk first."""
        with self.changed:
            if (standing := attrs.evolve(self.standing, **changes)) != self.standing:
                self.folder.write_standing(standing)
                self.standing = standing
                self.changed.notify_all()

    @contextlib.contextmanager
    def model_file(self, number: int, *, as_npz: bool = False) -> Iterator[Path]:
        """A round's model as a temporary file, in the format of its framework."""
        if number > self.round:
            raise Conflict(f"The study has done {self.round} rounds, so {number} has no model yet.")
        try:
            weights = read_model(self.folder.models, number)
        except FileNotFoundError:
            if not self.round:
                raise Conflict("The study has not begun, so it has no model yet.") from None
            if number % self._keep_every and number != self.round:
                raise Conflict(
                    f"The model of round {number} was not kept. With keep_every={self._keep_every},"
                    f" the study has those of its multiples, and that of round {self.round}."
                ) from None
            raise Conflict(f"The server has lost the model of round {number}.") from None
        names = WeightNames.from_json(self.folder.read_training()[1].weight_names)
        with tempfile.TemporaryDirectory(prefix="fedcontract-") as scratch:
            path = Path(scratch, "model" + (".npz" if as_npz else names.suffix))
            names.write(path, weights)
            del weights  # The file may be open for as long as a slow download lasts.
            yield path

    def _load(self) -> None:
        self.head, training = self.folder.read_training()
        self._record.study.name, self._record.study.analyst = training.name, self.head.analyst
        self._record.target, self._keep_every = training.rounds, training.keep_every or 1
        self._record.round = done = last_round(self.folder.checkpoints)
        self.standing = self.folder.read_standing()
        skipped = max(done - training.evaluate_every, 0)
        # If the history is damaged, the run finds that out, and may have a checkpoint before it.
        with contextlib.suppress(LookupError, OSError, TypeError, ValueError):
            lines = self.folder.lines(done - skipped, skip=skipped)
            for number, (line, _) in enumerate(lines, skipped + 1):
                self.note_round(done, round_in(line, number).metrics)
