"""The checkpoint folder of a run of the Message API, whose main may call `start` many times."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import threading
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from fedcontract.fingerprints.settings import digest
from fedcontract.flower.app import Context, Metadata
from fedcontract.flower.fleet import Fleet
from fedcontract.flower.training import is_for_training
from fedcontract.safe_files import replacing
from fedcontract.simulation.checkpoints import last_round
from fedcontract.simulation.settings.resuming import checked_changes
from fedcontract.simulation.storage import CheckpointError, locked

_CHANGEABLE = (
    "strategy",
    "train_config",
    "evaluate_config",
    "evaluate_fn",
    "num_nodes",
    "client_app",
    "run_config",
)
# Main may ask each node a few things before `start`, such as a mean and then a variance.
_MOST_ALIKE = 3


class RunFolder:
    """Gives each call of `start` a folder of its own.

    A run that resumes goes through main again from its first line. Each call then puts the nodes
    back as they were after its last saved round, so what main sends by itself counts only once.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        fleet: Fleet,
        context: Context,
        allow_changes: Collection[str],
    ) -> None:
        self.path, self.fleet, self.context = Path(path).absolute(), fleet, context
        self.allowed = checked_changes(allow_changes, _CHANGEABLE)
        self.calls = 0
        self._rounds_so_far, self._lineage = 0, ""
        self._in_a_call = threading.Lock()
        self._sent_before_start: collections.Counter[tuple[int, str]] = collections.Counter()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Keep every other run out, and take the id that the run had when it first began."""
        with locked(self.path / "checkpoints.lock"):
            if last_round(self.path):
                raise CheckpointError(
                    f"{self.path} holds a run with no main function. Use another folder."
                )
            if isinstance(run_id := self.read_note("run-id"), int):
                self.fleet.run_id = self.context.run_id = run_id
            else:
                self.write_note("run-id", self.fleet.run_id)
            yield
        if not self.calls:
            raise self._unsaved_error("has ended without a call of it")

    def check_sending(self, messages: Iterable[Metadata]) -> None:
        """Refuse messages that begin rounds of the app's own, if `start` was never called."""
        if self.calls:
            return
        alike = {(x.dst_node_id, x.message_type) for x in messages}
        self._sent_before_start.update(alike)
        for node, kind in alike:
            if is_for_training(kind):
                raise self._unsaved_error("trains in a loop of its own, in main or in a subclass")
            if self._sent_before_start[node, kind] > _MOST_ALIKE:
                raise self._unsaved_error(f"sends {kind!r} in a loop of its own")

    @contextlib.contextmanager
    def next_call(self) -> Iterator[tuple[Path, str]]:
        """The folder of the next call of `start`, and a digest of the calls that it builds on.

        If an earlier call is given more rounds, the later ones thus begin afresh in new folders.
        """
        if not self._in_a_call.acquire(blocking=False):
            raise CheckpointError("A run with checkpoints can have only one start() at a time.")
        self.calls += 1
        after = f"-after-round-{self._rounds_so_far}" * (self.calls > 1)
        folder = self.path / f"start-{self.calls}{after}"
        try:
            yield folder, self._lineage
        finally:
            self._rounds_so_far += last_round(folder)
            self._lineage = digest([self._lineage, str(self._rounds_so_far)])
            self._in_a_call.release()

    def write_note(self, name: str, content: Any) -> None:
        """Keep some JSON data at once, whether or not the round comes to an end."""
        with replacing(self.path / f"{name}.json") as file:
            file.write(json.dumps(content).encode())

    def read_note(self, name: str) -> Any:
        """What `write_note` was last given under this name, or None."""
        path = self.path / f"{name}.json"
        try:
            return json.loads(path.read_bytes()) if path.exists() else None
        except ValueError as error:
            raise CheckpointError(f"{path} is damaged: {error}") from error

    def _unsaved_error(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"Nothing can be saved in {self.path}. Only the rounds of Strategy.start have "
            f"checkpoints, and this app {what}. Run it with no checkpoint folder, or have it give "
            "its grid to Strategy.start."
        )
