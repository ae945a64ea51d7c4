"""All of a server's submitted studies: which are taken, which run, and the room that they have."""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs

from fedcontract.deploy import studies_pb2 as pb
from fedcontract.deploy.credentials import Holder
from fedcontract.deploy.failures import REVOKED
from fedcontract.deploy.serving.live_study import LiveStudy
from fedcontract.deploy.serving.site_pool import LimitReached, SitePool
from fedcontract.deploy.studies import running
from fedcontract.deploy.studies.folder import Head, Standing, StudyFolder
from fedcontract.deploy.studies.recipe import Recipe, arguments_in, contract_sizes
from fedcontract.deploy.studies.stored import Conflict, StoredStudy
from fedcontract.executors.terms import Terms
from fedcontract.safe_files import replacing
from fedcontract.simulation.storage import CheckpointError, locked

_TICK_SECONDS = 0.2
# After a hand-over has failed for a site that is still connected.
_PAUSE_SECONDS = 60.0
_DELETE_ONE = "`fedcontract delete` frees the bytes of a study that has ended."
_REVOKED = "Its analyst's certificate is revoked."

_log = logging.getLogger("fedcontract")


class NotYet(Exception):
    """A request cannot be served at this moment, and should be made again."""


class Registry:
    """The studies in a folder, which it locks. It resumes those that are unfinished.

    One thread starts their work, and each study that is at work has a thread of its own.
    """

    def __init__(self, pool: SitePool, root: Path) -> None:
        self._pool, self._root, self._limits = pool, root, pool.limits
        self._changed, self._is_closed = threading.Condition(), False
        self._threads: dict[str, threading.Thread] = {}
        self._uploads: dict[str, int] = {}  # The bytes of each study that is still arriving.
        self._not_before: dict[str, float] = {}
        root.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as opened:
            try:
                opened.enter_context(locked(root / "studies.lock"))
            except CheckpointError:
                raise OSError(f"Another server is using the folder {root}.") from None
            found = sorted(map(StoredStudy, StudyFolder.all_in(root)), key=_submitted_at)
            self._studies = {study.id: study for study in found}
            self._unlock = opened.pop_all().close
        self._scheduler = threading.Thread(
            target=self._schedule, name="fedcontract-studies", daemon=True
        )
        self._scheduler.start()

    def studies(self) -> list[StoredStudy]:
        """Every study, oldest first."""
        with self._changed:
            return list(self._studies.values())

    def get(self, study_id: str) -> StoredStudy | None:
        """The study with this id, whoever's it is."""
        return self._studies.get(study_id)

    def submit(
        self, analyst: Holder, head: pb.Submission, read: Callable[[int], bytes]
    ) -> StoredStudy:
        """Admit and store a study, whose contracts come from `read`, or find it stored already."""
        if not 16 <= len(head.key) <= 64:
            raise ValueError("A submission's key has from 16 to 64 bytes.")
        study_id = hashlib.sha256(f"{head.key.hex()} {analyst.name}".encode()).hexdigest()[:16]
        training, sizes = head.training, contract_sizes(head.training)
        if (uploaded := sum(sizes.values())) > self._limits.max_payload_bytes:
            raise LimitReached(
                f"The contracts have {uploaded:,} bytes, and the server takes "
                f"{self._limits.max_payload_bytes:,} at once (max_payload_bytes)."
            )
        with self._changing():
            if known := self._studies.get(study_id):
                return known
            if study_id in self._uploads:
                raise NotYet("The server is still working on this submission.")
            self._check_queue()
            self._check_room(uploaded, _DELETE_ONE)
            self._uploads[study_id] = uploaded
        try:
            folder, sites = StudyFolder(self._root / study_id), self._sites_for(training)
            with folder.drafting() as draft:
                for name, size in sizes.items():
                    _store(draft.contract(name), read, size)
                recipe = Recipe.rebuilt(
                    training, lambda name: draft.contract(name).read_bytes(), self._pool.admit
                )
                recipe.rehearse()
                recipe.check_cohorts(len(sites), self._pool.min_cohort)
                self._reserve(study_id, reserved := recipe.foreseen_bytes(sites))
                own = Head(analyst=analyst.name, submitted_at=time.time(), reserved_bytes=reserved)
                draft.write_training(own, training)
                draft.write_standing(Standing(serial=f"{analyst.serial:x}", expects=sites))
            study = StoredStudy(folder)
            with self._changed:
                del self._uploads[study_id]
                self._studies[study_id] = study
                self._start_work()
            return study
        except BaseException:
            with self._changed:
                if study_id not in self._studies:
                    del self._uploads[study_id]
            raise

    def stop(self, study: StoredStudy, reason: str) -> None:
        """Have a study end, also for any later server. Its thread follows in a moment."""
        with self._changing(), study.changed:
            if study.standing.state == "unfinished":
                study.update(state="stopped", reason=reason)
                if study.live is not None and study.is_training:
                    study.live.stop(reason)

    def resume(self, study: StoredStudy, analyst: Holder) -> None:
        """Put a stopped or failed study back in the queue."""
        with self._changing():
            if study.standing.state in ("unfinished", "finished"):
                return
            if not study.has_ended or study.is_deleted:
                raise NotYet("The study is still ending.")
            self._check_queue()
            self._check_room(max(study.head.reserved_bytes - study.size, 0), _DELETE_ONE)
            study.update(state="unfinished", reason="", serial=f"{analyst.serial:x}")
            self._start_work()

    def delete(self, study: StoredStudy, *, even_if_owed: bool) -> None:
        """Remove a study that has ended, and its files."""
        with self._changing():
            if not study.has_ended:
                raise Conflict("The study has not ended. Stop it first.")
            owed = study.owed & self._known_sites().keys()
            if study.live is not None and even_if_owed:
                study.live.stop()
            if study.live is not None or (self._is_due(study) and not even_if_owed):
                raise NotYet("The study's model is on its way to the sites.")
            if owed and not even_if_owed:
                raise Conflict(
                    f"{sorted(owed)[:10]} helped to train the model, and have yet to be given it. "
                    "Wait until they are back, or ask an operator to delete the study."
                )
            if study.is_deleted:
                return
            study.is_deleted = True
        try:
            study.folder.delete()
        except BaseException:
            study.is_deleted = False
            raise
        with self._changed:
            del self._studies[study.id]
            self._not_before.pop(study.id, None)

    def close(self) -> None:
        """Pause every study, so that the next server resumes it, and unlock the folder."""
        with self._changed:
            self._is_closed, threads = True, list(self._threads.values())
            for study in self._studies.values():
                if study.live is not None:
                    study.live.stop("The server is closing.")
            self._changed.notify_all()
        for thread in (self._scheduler, *threads):
            thread.join()
        self._unlock()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Hold the lock for a change, which a closed registry leaves to the next server."""
        with self._changed:
            if self._is_closed:
                raise NotYet("The server is closing.")
            yield

    def _known_sites(self) -> dict[str, str]:
        reasons = self._pool.members.absence_reasons()
        return {site: why for site, why in reasons.items() if why != REVOKED}

    def _sites_for(self, training: pb.Training) -> list[str]:
        """The sites that a new study expects. It raises if the study could never begin."""
        known, is_listed = self._known_sites(), self._pool.members.enrolled() is not None
        if is_listed and (unknown := set(training.sites).difference(known)):
            raise ValueError(f"The sites {sorted(unknown)[:10]} are not enrolled.")
        if is_listed and training.min_clients > len(known):
            raise ValueError(f"min_clients is {training.min_clients}, of {len(known)} sites.")
        if not (known or training.sites or training.min_clients):
            raise ValueError(
                "The server knows of no site, so it cannot tell when all are there. "
                "Give sites or min_clients."
            )
        return sorted(set(known).intersection(training.sites or known))

    def _check_queue(self) -> None:
        running, queued = self._limits.max_running_trainings, self._limits.max_queued_trainings
        unfinished = sum(not study.has_ended for study in self._studies.values())
        if unfinished + len(self._uploads) >= running + queued:
            raise LimitReached(
                f"The server runs {running} trainings (max_running_trainings) and queues {queued} "
                "(max_queued_trainings), and has that many. Stop one, or try again later."
            )

    def _check_room(self, more: int, way_out: str) -> None:
        with self._changed:
            used = sum(x.charge for x in self._studies.values()) + sum(self._uploads.values())
        if used + more > (limit := self._limits.max_stored_bytes):
            need = f"The study needs about {more:,} bytes" if more else "The study has grown"
            raise LimitReached(
                f"{need}, and {max(limit - used, 0):,} of the server's {limit:,} are free "
                f"(max_stored_bytes). {way_out}"
            )

    def _reserve(self, study_id: str, size: int) -> None:
        with self._changing():
            self._uploads[study_id] = 0
            self._check_room(size, f"With a larger keep_every it keeps fewer models. {_DELETE_ONE}")
            self._uploads[study_id] = size

    def _schedule(self) -> None:
        with self._changed:
            while not self._is_closed:
                self._start_work()
                self._changed.wait(_TICK_SECONDS)

    def _stop_the_revoked(self) -> None:
        """Stop each study whose certificate is revoked, even if its analyst has a new one."""
        for study in self._studies.values():
            holder = Holder(study.head.analyst, int(study.standing.serial, 16), "analyst")
            with study.changed:
                if study.standing.state != "unfinished" or not self._pool.is_revoked(holder):
                    continue
                try:
                    study.update(state="stopped", reason=_REVOKED)
                except OSError as error:  # The next server will find it revoked too.
                    _log.error("The end of the study %s cannot be recorded: %s", study.id, error)
                    study.standing = attrs.evolve(study.standing, state="stopped", reason=_REVOKED)
                if study.live is not None and study.is_training:
                    study.live.stop(_REVOKED)

    def _is_due(self, study: StoredStudy) -> bool:
        """Whether a site that is owed the study's model can be given it now."""
        if not (owed := study.owed) or time.monotonic() < self._not_before.get(study.id, 0):
            return False
        return not owed.isdisjoint(self._pool.members.connected())

    def _start_work(self) -> None:
        self._stop_the_revoked()
        room = self._limits.max_running_trainings
        room -= sum(study.is_training for study in self._studies.values())
        for study in self._studies.values():
            if self._is_closed or study.live is not None or study.is_deleted:
                continue
            if self._is_due(study) or (not study.has_ended and room > 0):
                try:
                    self._start(study)
                except LimitReached:  # Notebooks have the places, so it stays in the queue.
                    return
                except (OSError, ValueError) as error:
                    _log.error("The study %s cannot start: %s", study.id, error)
                    study.standing = attrs.evolve(study.standing, state="failed", reason=str(error))
                    self._not_before[study.id] = time.monotonic() + _PAUSE_SECONDS
                room -= study.is_training

    def _start(self, study: StoredStudy) -> None:
        if len(self._pool.studies) >= self._limits.max_studies:
            raise LimitReached  # Before its file is read, which would happen at every tick.
        given = arguments_in(study.folder.read_training()[1])
        live = self._pool.open_study(
            study.head.analyst,
            study.name,
            terms=Terms(quorum=given["quorum"], min_clients=given["min_clients"]),
            study_id=study.id,
            sites=given["sites"] or None,
        )
        with study.changed:
            study.live, study.is_training = live, not study.has_ended
        self._threads[study.id] = thread = threading.Thread(
            target=self._work, args=(study, live), name=f"fedcontract-{study.id}", daemon=True
        )
        thread.start()

    def _work(self, study: StoredStudy, live: LiveStudy) -> None:
        was_training = study.is_training
        asked = study.owed.intersection(self._pool.members.connected())
        try:
            if was_training:
                way_out = f"{_DELETE_ONE} Then resume this one."
                check_room = functools.partial(self._check_room, 0, way_out)
                running.run_training(study, live, self._pool, check_room)
            else:
                running.hand_over(study, live)
        except Exception as error:
            if not live.is_stopped:
                _log.error("The model of the study %s was not handed over: %s", study.id, error)
        finally:
            live.close()
            with self._changed, study.changed:
                study.live, study.is_training = None, False
                self._not_before.pop(study.id, None)
                if asked.intersection(study.owed, self._pool.members.connected()):
                    self._not_before[study.id] = time.monotonic() + _PAUSE_SECONDS
                del self._threads[study.id]
                study.changed.notify_all()
                self._changed.notify_all()
        if was_training:
            del live
            gc.collect()  # A run's objects refer to each other, and may hold whole models.


def _store(path: Path, read: Callable[[int], bytes], size: int) -> None:
    with replacing(path) as file:
        while (left := size - file.tell()) > 0:
            file.write(read(left))


def _submitted_at(study: StoredStudy) -> float:
    return study.head.submitted_at
