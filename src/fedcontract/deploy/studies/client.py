"""An analyst's end of `studies.proto`: submitting a training, and coming back for it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import os
import secrets
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import grpc

from fedcontract.data.schema import Schema
from fedcontract.deploy import studies_pb2 as pb
from fedcontract.deploy.connection import Connection, Withdrawn
from fedcontract.deploy.credentials import Credentials, chosen
from fedcontract.deploy.federation_pb2 import Nothing
from fedcontract.deploy.payloads import Payload
from fedcontract.deploy.protocol import Limits, host_and_port
from fedcontract.deploy.serving.site_pool import LimitReached
from fedcontract.deploy.status import StudyStatus, study_in
from fedcontract.deploy.studies import recipe
from fedcontract.escaping import printable
from fedcontract.learning.models.files import WeightNames
from fedcontract.learning.templates import LearningProcess
from fedcontract.safe_files import replacing
from fedcontract.simulation.checkpoints import round_in
from fedcontract.simulation.history import History, Round
from fedcontract.simulation.ledgers import Ledger

_SERVICE = pb.DESCRIPTOR.services_by_name["Studies"]
_Result = TypeVar("_Result")


class StudyFailed(RuntimeError):
    """A submitted study has ended with an error. Its rounds and models are kept."""


class NoSuchStudy(ValueError):
    """The server has no such study, or none that the caller may see."""


class Studies:
    """The studies on a standing server that these credentials may see.

    It holds no connection. A request dials for up to `patience` seconds, and following or fetching
    for as long as it takes. `docs/reference/studies.md` describes each argument.
    """

    def __init__(
        self,
        address: str,
        *,
        credentials: Credentials | str | os.PathLike[str] | None = None,
        insecure: bool = False,
        patience: float | None = 60.0,
    ) -> None:
        host_and_port(address)
        self.address, self.patience = address, patience
        self._credentials = chosen(credentials, insecure)

    def submit(
        self,
        process: LearningProcess,
        *,
        rounds: int,
        name: str = "training",
        schema: Schema | None = None,
        data_set: str = "",
        batch_size: int | None = None,
        shuffle: bool = True,
        evaluation: LearningProcess | None = None,
        evaluation_data_set: str | None = None,
        evaluate_every: int = 1,
        keep_every: int = 1,
        sites: Collection[str] | None = None,
        quorum: float | None = None,
        min_clients: int | None = None,
        clients_per_round: int | None = None,
        sampling: str = "uniform",
        sampling_rate: float | None = None,
        seed: int = 0,
        raise_if_all_fail: bool = True,
        delta: float = 1e-5,
        max_epsilon: float | None = None,
        privacy_spent: Ledger | None = None,
    ) -> SubmittedStudy:
        """Hand a training to the server, which runs it even if this process ends.

        It returns once the server has admitted the contracts, and has the study on its disk.
        """
        if evaluation is None and evaluation_data_set is not None:
            raise ValueError("evaluation_data_set needs an evaluation process.")
        if isinstance(sites, str) or (sites is not None and not sites):
            raise ValueError(f"sites is a list of one or more ids, or None for all, not {sites!r}.")
        training, files = recipe.packed(
            process,
            evaluation,
            schema,
            privacy_spent,
            rounds=rounds,
            name=name,
            data_set=data_set,
            batch_size=batch_size,
            shuffle=shuffle,
            evaluation_data_set=data_set if evaluation_data_set is None else evaluation_data_set,
            evaluate_every=evaluate_every,
            keep_every=keep_every,
            sites=list(sites or ()),
            quorum=quorum,
            min_clients=min_clients,
            clients_per_round=clients_per_round,
            sampling=sampling,
            sampling_rate=sampling_rate,
            seed=seed,
            raise_if_all_fail=raise_if_all_fail,
            delta=delta,
            max_epsilon=max_epsilon,
        )
        head = pb.Upload(head=pb.Submission(key=secrets.token_bytes(16), training=training))

        def attempt(connection: Connection) -> Any:
            data = (pb.Upload(data=x) for x in Payload(files).chunks(Limits().chunk_bytes))
            return connection.call("Submit", itertools.chain([head], data))

        try:
            return SubmittedStudy(self, self._ask(attempt).id)
        except ConnectionError as error:
            doubt = "If the server had the whole submission before it went, `list` will show it."
            raise ConnectionError(f"{error}\n  {doubt}") from None

    def list(self) -> Sequence[StudyStatus]:
        """The submitted studies, oldest first, and then those of open connections."""
        return self._ask(lambda connection: [*map(study_in, connection.call("List", Nothing()))])

    def get(self, study: str) -> SubmittedStudy:
        """The study with this id, or else the only one with this name."""
        listed = self.list()
        ids = [x.id for x in listed if x.id == study] or [x.id for x in listed if x.name == study]
        if not ids:
            raise NoSuchStudy(f"There is no study {study!r:.100} among those that you may see.")
        if len(ids) > 1:
            shown = printable(", ".join(ids))
            raise ValueError(f"{len(ids)} studies are called {study!r}. Give an id: {shown}.")
        return SubmittedStudy(self, ids[0])

    def _connect(self, patience: float | None) -> contextlib.closing[Connection]:
        return contextlib.closing(
            Connection(self.address, self._credentials, None, Limits(), patience, service=_SERVICE)
        )

    def _ask(self, attempt: Callable[[Connection], _Result]) -> _Result:
        with self._connect(self.patience) as connection:
            return _retrying(connection, functools.partial(attempt, connection))


class SubmittedStudy:
    """A handle to a study on the server. `Studies.submit` and `Studies.get` give one."""

    def __init__(self, studies: Studies, study_id: str) -> None:
        self._studies, self.id = studies, study_id

    def __repr__(self) -> str:
        return f"<study {printable(self.id)} at {self._studies.address}>"

    def status(self) -> StudyStatus:
        """The study's state, its round and its latest metrics."""
        for status in self._studies.list():
            if status.id == self.id:
                return status
        raise NoSuchStudy(f"The server no longer has the study {printable(self.id)}.")

    def follow(
        self, after: int = 0, *, on_status: Callable[[StudyStatus], object] | None = None
    ) -> Iterator[Round]:
        """Each round after this one, exactly once, until the study ends.

        It outlasts a lost connection and a restart of the server. `on_status` is told of each
        change, such as whom the study waits for. A study that has failed raises `StudyFailed`.
        """
        with self._studies._connect(None) as connection:
            for update in self._updates(connection, after):
                if isinstance(update, Round):
                    yield update
                elif isinstance(update, StudyStatus):
                    if on_status is not None:
                        on_status(update)
                    _check_not_failed(update)

    def wait(self, timeout: float | None = None) -> History:
        """Wait until the study has ended, and return its history, or raise `StudyFailed`."""
        with self._studies._connect(None) as connection:
            timer = threading.Timer(timeout or 0, connection.close)
            try:
                if timeout is not None:
                    timer.start()
                history, status = _collected(self._updates(connection, 0))
            except Withdrawn:
                raise TimeoutError(f"The study has not ended after {timeout:g} s.") from None
            finally:
                timer.cancel()
        _check_not_failed(status)
        return history

    def history(self) -> History:
        """The rounds that are done so far. It has no weights: `fetch` gets those."""
        with self._studies._connect(self._studies.patience) as connection:
            return _collected(self._updates(connection, 0, only_past=True))[0]

    def fetch(self, path: str | os.PathLike[str], round: int | None = None) -> Path:
        """Save the model after a round, by default the last, as `process.save_model` would."""
        return self._fetch(Path(path), round)[0]

    def stop(self) -> StudyStatus:
        """End the study after the rounds that are done. It keeps their models."""
        return study_in(self._call("Stop"))

    def resume(self) -> StudyStatus:
        """Have a stopped or failed study go on from its last round."""
        return study_in(self._call("Resume"))

    def delete(self) -> None:
        """Remove a study that has ended from the server, with all its models."""
        tries = itertools.count()

        def attempt(connection: Connection) -> None:
            is_repeat = next(tries) > 0
            try:
                connection.call("Delete", pb.StudyId(id=self.id))
            except grpc.RpcError as error:  # An earlier try may have lost only its answer.
                if not (is_repeat and error.code() == grpc.StatusCode.NOT_FOUND):
                    raise

        self._studies._ask(attempt)

    def _call(self, method: str) -> Any:
        return self._studies._ask(
            lambda connection: connection.call(method, pb.StudyId(id=self.id))
        )

    def _fetch(self, path: Path, number: int | None) -> tuple[Path, int]:
        """Save a model. It returns the whole path, and the model's round."""
        if number is not None and number < 0:
            raise ValueError(f"Rounds count from 0, which has the first weights, but got {number}.")
        if not path.parent.is_dir():
            raise FileNotFoundError(f"There is no folder {path.parent} for the model.")
        wanted = pb.ModelWanted(id=self.id, round=number, as_npz=path.suffix == ".npz")

        def attempt() -> tuple[Path, int]:
            stream, digest = connection.call("Fetch", wanted), hashlib.sha256()
            head = next(stream, pb.Download()).head
            whole = WeightNames.from_json(head.weight_names).path_for(path)
            with replacing(whole) as file:
                for download in stream:
                    digest.update(download.data)
                    file.write(download.data)
                if digest.hexdigest() != head.sha256:
                    raise ValueError("The model's file has not the hash that the server gave.")
            return whole, head.round

        with self._studies._connect(None) as connection:
            return _retrying(connection, attempt)

    def _updates(
        self, connection: Connection, after: int, *, only_past: bool = False
    ) -> Iterator[Round | StudyStatus | Ledger]:
        """What the server tells of the study. A broken stream goes on after its last round."""
        if after < 0:
            raise ValueError(f"after is a number of rounds, and cannot be {after}.")
        stream: Iterator[pb.Update] | None = None
        unfinished = bytearray()

        def attempt() -> pb.Update | None:
            nonlocal stream
            if stream is None:
                unfinished.clear()
                wanted = pb.Following(id=self.id, after=after, only_past=only_past)
                stream = connection.call("Follow", wanted)
            try:
                return next(stream, None)
            except grpc.RpcError:
                stream = None
                raise

        while (update := _retrying(connection, attempt)) is not None:
            if update.HasField("status"):
                yield study_in(update.status)
            elif update.HasField("privacy_spent"):
                yield json.loads(update.privacy_spent)
            else:
                *ends, rest = update.data.split(b"\n")
                for end in ends:
                    record, after = _round_in(bytes(unfinished + end), after + 1), after + 1
                    unfinished.clear()
                    yield record
                unfinished += rest


def _retrying(connection: Connection, attempt: Callable[[], _Result]) -> _Result:
    """Like `Connection.retrying`, with a refusal as the error that the server had."""

    def refusable() -> _Result:
        try:
            return attempt()
        except grpc.RpcError as error:
            code, details = error.code().name, printable(error.details() or "")
            if code == "NOT_FOUND":
                raise NoSuchStudy(details) from None
            if code in ("INVALID_ARGUMENT", "FAILED_PRECONDITION"):
                raise ValueError(f"The server refuses: {details}") from None
            if code == "OUT_OF_RANGE":
                raise LimitReached(details) from None
            if code == "UNIMPLEMENTED":
                raise ValueError(
                    "The server takes no studies. Start it as `fedcontract serve` with no "
                    "MODULE:NAME, or give `Server` a work_dir."
                ) from None
            raise

    return connection.retrying(refusable)


def _round_in(line: bytes, number: int) -> Round:
    try:
        return round_in(line, number)
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"The server's record of round {number} is damaged.") from error


def _collected(updates: Iterator[Round | StudyStatus | Ledger]) -> tuple[History, StudyStatus]:
    history, last = History([]), None
    for update in updates:
        if isinstance(update, Round):
            history.rounds.append(update)
        elif isinstance(update, StudyStatus):
            last = update
        else:
            history.privacy_spent = [dict(entry) for entry in update]
    assert last is not None
    if last.state in ("finished", "stopped", "failed"):
        history.stop_reason = last.reason or None
    return history, last


def _check_not_failed(status: StudyStatus) -> None:
    if status.state == "failed":
        reason = "\n  ".join(printable(line.strip()) for line in status.reason.splitlines())
        raise StudyFailed(
            f"The study has failed after round {status.round}: {reason}\n"
            "  Once the cause is gone, `resume` goes on from there."
        )
