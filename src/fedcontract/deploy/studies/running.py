"""The work of a study's thread: training from the last checkpoint, and handing the model over."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

import attrs

from fedcontract.deploy.failures import NEVER_CONNECTED, REVOKED
from fedcontract.deploy.serving.gathering import Undecided
from fedcontract.deploy.serving.live_study import LiveStudy
from fedcontract.deploy.serving.redaction import redacted
from fedcontract.deploy.serving.roster import Clients
from fedcontract.deploy.serving.site_pool import LimitReached, SitePool
from fedcontract.deploy.studies.models import ModelWriter
from fedcontract.deploy.studies.recipe import Recipe, arguments_in
from fedcontract.deploy.studies.stored import StoredStudy
from fedcontract.executors.remote import Disconnected, PrivateRoundError, QuorumError
from fedcontract.learning.templates import LearningProcess
from fedcontract.safe_files import DiskError
from fedcontract.simulation.checkpoints import Snapshot, state_types
from fedcontract.simulation.guarantees import takes_examples
from fedcontract.simulation.history import History
from fedcontract.simulation.journal import JournaledCheckpoints
from fedcontract.simulation.storage import CheckpointError

# A site that has lost its server dials again well within this time, however short the grace is.
_REDIAL_SECONDS = 30.0
_LONGEST_REASON = 2000

_log = logging.getLogger("fedcontract")


def run_training(
    study: StoredStudy, live: LiveStudy, pool: SitePool, check_room: Callable[[], None]
) -> None:
    """Train a study until it ends, and record how. One that is stopped from outside stays as is."""
    training = None
    try:
        training = _Training(study, live, pool, check_room)
        state, reason = "finished", training.run().stop_reason or ""
    except Exception as error:
        state, reason = "failed", _reason_for(error, study.folder.path)
        if live.is_stopped:
            state = ""
        else:
            _log.error("The study %s has failed: %s", study.id, error, exc_info=True)
    with study.changed:
        ending = study.standing
        if training is not None and training.history is not None:
            ending = attrs.evolve(ending, privacy_spent=training.privacy_spent)
        if state == "finished" or (state and ending.state == "unfinished"):
            expects = [] if state == "finished" else ending.expects
            ending = attrs.evolve(ending, state=state, reason=reason, expects=expects)
        try:
            study.update(**attrs.asdict(ending, recurse=False))
        except OSError as error:  # The next server goes on from the checkpoint, to the same end.
            _log.error("The end of the study %s cannot be recorded: %s", study.id, error)
            study.standing = ending
        study.size = study.folder.size()


def hand_over(study: StoredStudy, live: LiveStudy) -> None:
    """Give a study's last model to the connected sites that are owed it."""
    number, owed = study.round, study.owed
    with study.model_file(number) as path:
        done = live.hand_over(path, number, owed)
    with study.changed:
        helpers = {**study.standing.helpers, **dict.fromkeys(done, number)}
        if study.standing.state == "finished":  # It will have no later model.
            helpers = {site: given for site, given in helpers.items() if given != number}
        study.update(helpers=helpers)


class _Checkpoints(JournaledCheckpoints):
    """Calls `before` ahead of each checkpoint, so that no round is done without its model."""

    def __init__(self, folder: Path, process: LearningProcess, before: Callable[[], None]) -> None:
        super().__init__(folder, *state_types(process))
        self._before = before

    def save(self, snapshot: Snapshot) -> None:
        self._before()
        super().save(snapshot)


class _Training:
    """`simulation.train` on a study's sites, with what the server does around each round."""

    def __init__(
        self, study: StoredStudy, live: LiveStudy, pool: SitePool, check_room: Callable[[], None]
    ) -> None:
        self._study, self._live, self._check_room = study, live, check_room
        folder, training = study.folder, study.folder.read_training()[1]
        # The server's policy may have changed since the study was submitted.
        self._recipe = Recipe.rebuilt(
            training, lambda x: folder.contract(x).read_bytes(), pool.admit
        )
        self._models = ModelWriter(folder.models, training.keep_every)
        self._sites = self._roster(self._recipe.process, training.data_set, training.shuffle)
        self._held_out = self._roster(None, training.evaluation_data_set, shuffle=False)
        self.history: History | None = None
        self.privacy_spent = study.standing.privacy_spent
        pool.members.expect(study.standing.expects)

    def run(self) -> History:
        """Train to the end. A round that fails for lack of sites or approvals is run again."""
        recipe, folder = self._recipe, self._study.folder.checkpoints
        while True:
            try:
                return recipe.train(
                    self._sites,
                    self._held_out,
                    checkpoint_dir=_Checkpoints(folder, recipe.process, self._before_checkpoint),
                    on_start=self._on_start,
                    callbacks=[self._after_checkpoint],
                )
            except QuorumError as error:
                failures = error.failures.values()
                has_left = any(isinstance(x.__cause__, Disconnected) for x in failures)
                # The next attempt waits by itself for sites that have left or have yet to decide.
                will_wait = bool(failures) and all(
                    isinstance(x.__cause__, Disconnected | Undecided) for x in failures
                )
                if isinstance(error, PrivateRoundError) or not (has_left or will_wait):
                    raise
                _log.warning("The study %s will run its round again. %s", self._study.id, error)
            # Sites that failed otherwise would fail again, so the round needs one to come back.
            if not will_wait and (present := len(self._sites)) < len(self._expected()):
                self._sites.wait_for(present + 1, None)

    def _roster(self, trained: LearningProcess | None, data_set: str, shuffle: bool) -> Clients:
        """The very roster that `train` will call, since a contract is offered with its reading."""
        size = arguments_in(self._recipe.training)["batch_size"]
        size = None if trained is not None and takes_examples(trained) else size
        order = None if size is None and shuffle else shuffle
        return self._live.clients(data_set, self._recipe.schema, size, order)

    def _expected(self) -> list[str]:
        return [site for site, why in self._sites.absent(()).items() if why != REVOKED]

    def _on_start(self, history: History) -> None:
        self.history, recipe = history, self._recipe
        self._models.write(len(history), history.weights)
        self._after_checkpoint(history)
        if len(history) >= recipe.training.rounds:
            return
        if history:
            # Under way, a study outlasts a site that is gone, but not one that is still dialling.
            patience = max(self._sites.executor.gatherer.grace, _REDIAL_SECONDS)
            with contextlib.suppress(TimeoutError):
                self._sites.wait_for(self._expected(), patience)
            self._live.record.has_begun = True
        self._live.offer([(recipe.process.next, self._sites)], has_run=bool(history))
        if recipe.evaluation is not None:
            has_run = len(history) >= recipe.training.evaluate_every
            self._live.offer([(recipe.evaluation.next, self._held_out)], has_run=has_run)

    def _before_checkpoint(self) -> None:
        assert self.history is not None
        study, known = self._study, self._sites.absent(())
        self._models.write(len(self.history), self.history.weights)
        helpers = self.history[-1].clients
        if self._recipe.process.privacy is not None:  # Its history hides who took part.
            helpers = tuple(x for x, why in known.items() if why not in (NEVER_CONNECTED, REVOKED))
        with study.changed:
            study.update(
                helpers={**dict.fromkeys(helpers, 0), **study.standing.helpers},
                expects=sorted({*study.standing.expects, *helpers}),
            )

    def _after_checkpoint(self, history: History) -> None:
        study, self.privacy_spent = self._study, history.privacy_spent
        study.note_round(len(history), history[-1].metrics if history else {})
        self._models.drop_before(len(history))
        study.size = study.folder.size(with_models=False) + self._models.size
        if study.size > study.head.reserved_bytes and len(history) < self._recipe.training.rounds:
            self._check_room()


def _reason_for(error: Exception, folder: Path) -> str:
    """Why a study failed, for its analyst, who learns neither a site's values nor server paths."""
    if isinstance(error, DiskError):
        return "The server cannot keep large arrays in its temporary folder. Its log has more."
    if isinstance(error, OSError) and error.errno:
        return f"The server cannot use the study's files: {error.strerror}."
    shown = error if isinstance(error, CheckpointError | LimitReached) else redacted(error)
    text = "\n".join([str(shown) or type(shown).__name__, *getattr(shown, "__notes__", ())])
    text = text.replace(str(folder), folder.name)[:_LONGEST_REASON]
    return text.encode(errors="backslashreplace").decode()
