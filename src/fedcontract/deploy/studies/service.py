"""The server's end of each method in `studies.proto`."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import grpc

from fedcontract.audit.policy import PolicyError
from fedcontract.deploy import protocol
from fedcontract.deploy import studies_pb2 as pb
from fedcontract.deploy.credentials import Holder, Role
from fedcontract.deploy.federation_pb2 import Nothing, StudyStatus
from fedcontract.deploy.payloads import Payload
from fedcontract.deploy.serving.authentication import Authenticator
from fedcontract.deploy.serving.redaction import REFUSED_ANSWER
from fedcontract.deploy.serving.site_pool import LimitReached, SitePool
from fedcontract.deploy.studies.registry import NotYet, Registry
from fedcontract.deploy.studies.stored import Conflict, StoredStudy
from fedcontract.executors.remote import UpdateRefused
from fedcontract.simulation.checkpoints import line_of, round_in

SERVICE = pb.DESCRIPTOR.services_by_name["Studies"]

_TICK_SECONDS, _RECHECK_SECONDS = 0.2, 1.0
# Each holds one of the server's threads, which the sites need too.
_MOST_OPEN_REQUESTS = 32
_ENDED_IN_STATUS = 20
_LONGEST_DETAILS = 800  # gRPC drops an error whose encoded text has more than 8 KiB.
_EITHER: tuple[Role, ...] = ("analyst", "operator")
_CODES = {
    PolicyError: grpc.StatusCode.PERMISSION_DENIED,
    LimitReached: grpc.StatusCode.OUT_OF_RANGE,
    Conflict: grpc.StatusCode.FAILED_PRECONDITION,
    NotYet: grpc.StatusCode.UNAVAILABLE,
}

_log = logging.getLogger("fedcontract")


@attrs.define
class _Request:
    """An open request, and who has made it."""

    context: Any
    caller: Holder
    _authenticate: Callable[[], object]
    _checked_at: float = attrs.field(factory=time.monotonic)

    def may_touch(self, analyst: str) -> bool:
        """Whether the caller may see and stop this analyst's studies."""
        return self.caller.role == "operator" or self.caller.name == analyst

    def check(self, *, at_once: bool = False) -> None:
        """End the request if its caller has hung up, or has been revoked since it began."""
        if not self.context.is_active():
            raise NotYet("The request was cancelled.")
        if at_once or time.monotonic() - self._checked_at >= _RECHECK_SECONDS:
            self._authenticate()
            self._checked_at = time.monotonic()


class StudyService:
    """Checks who may do what to the studies that are submitted, which it keeps in `folder`."""

    def __init__(self, pool: SitePool, authenticator: Authenticator, folder: Path) -> None:
        self._pool, self._authenticator = pool, authenticator
        self._lock, self._open = threading.Lock(), collections.Counter[tuple[str, str]]()
        self._registry = Registry(pool, folder)

    def handler(self) -> Any:
        """The service as gRPC takes it."""
        return protocol.handler_of(SERVICE, self)

    def statuses(self) -> list[StudyStatus]:
        """The studies that have not ended, and the last few that have."""
        studies = self._registry.studies()
        older = [study for study in studies if study.has_ended and study.live is None]
        hidden = set(older[:-_ENDED_IN_STATUS])
        return [study.status() for study in studies if study not in hidden]

    def close(self) -> None:
        """Pause the studies, for the next server to resume."""
        self._registry.close()

    def _submit(self, uploads: Iterator[pb.Upload], context: Any) -> StudyStatus:
        with self._request(context, "analyst") as request:
            first, rest = next(uploads, None), memoryview(b"")
            if first is not None and not first.HasField("head"):
                raise ValueError("A submission begins with its head.")

            def read(most: int) -> bytes:
                nonlocal rest
                request.check()
                if not rest:
                    if (upload := next(uploads, None)) is None:
                        raise NotYet("The submission was cut off.")
                    rest = memoryview(upload.data)
                data, rest = rest[:most], rest[most:]
                return bytes(data)

            if first is None:  # gRPC may report a cut connection as an end.
                raise NotYet("The submission was cut off.")
            return self._registry.submit(request.caller, first.head, read).status()

    def _list(self, _: Nothing, context: Any) -> Iterator[StudyStatus]:
        with self._request(context, *_EITHER) as request:
            live, stored = self._pool.studies, self._registry.studies()
            for study in stored:
                live.pop(study.id, None)
                if request.may_touch(study.head.analyst):
                    yield study.status()
            yield from (x.status() for x in live.values() if request.may_touch(x.analyst))

    def _follow(self, wanted: pb.Following, context: Any) -> Iterator[pb.Update]:
        with self._request(context, *_EITHER) as request:
            study = self._study(request, wanted.id)
            sent, start, skip, told, rewinds = wanted.after, 0, wanted.after, None, study.rewinds
            while True:
                request.check()
                with study.changed:
                    status = study.status()
                    # As bytes, since a metric that is NaN would never equal itself.
                    if (now := status.SerializeToString(deterministic=True)) == told:
                        study.changed.wait(_TICK_SECONDS)
                        continue
                    has_ended, spent = study.has_ended, study.standing.privacy_spent
                if study.rewinds != rewinds:
                    raise NotYet("The study has gone back to an earlier checkpoint.")
                for line, end in study.folder.lines(status.round - sent, start=start, skip=skip):
                    request.check()
                    sent, start, skip = sent + 1, end, 0
                    for data in Payload([_redacted(line, sent)]).chunks(self._chunk_bytes):
                        yield pb.Update(data=data)
                if sent < status.round:
                    raise Conflict(f"The server has lost the history after round {sent}.")
                if has_ended:
                    request.check(at_once=True)  # The caller's revocation may be what ended it.
                    yield pb.Update(privacy_spent=json.dumps(spent))
                yield pb.Update(status=status)
                told = now
                if has_ended or wanted.only_past:
                    return

    def _fetch(self, wanted: pb.ModelWanted, context: Any) -> Iterator[pb.Download]:
        with self._request(context, "analyst") as request, contextlib.ExitStack() as opened:
            study = self._study(request, wanted.id)
            number = wanted.round if wanted.HasField("round") else study.round
            try:
                path = opened.enter_context(study.model_file(number, as_npz=wanted.as_npz))
            except Conflict:
                if not wanted.HasField("round") and number != study.round:
                    raise NotYet("A later round has just taken that model's place.") from None
                raise
            file = opened.enter_context(path.open("rb"))
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            names = study.folder.read_training()[1].weight_names
            yield pb.Download(head=pb.ModelFile(round=number, weight_names=names, sha256=sha256))
            file.seek(0)
            while data := file.read(self._chunk_bytes):
                request.check()
                yield pb.Download(data=data)

    def _stop(self, wanted: pb.StudyId, context: Any) -> StudyStatus:
        with self._request(context, *_EITHER) as request:
            reason = f"It was stopped by {request.caller}."
            live = None if self._registry.get(wanted.id) else self._pool.studies.get(wanted.id)
            if live is not None and request.may_touch(live.analyst):
                live.stop(reason)
                return live.status()
            self._registry.stop(study := self._study(request, wanted.id), reason)
            with study.changed:
                while study.is_training and study.standing.state != "unfinished":
                    request.check()
                    study.changed.wait(_TICK_SECONDS)
                return study.status()

    def _resume(self, wanted: pb.StudyId, context: Any) -> StudyStatus:
        with self._request(context, "analyst") as request:
            self._registry.resume(study := self._study(request, wanted.id), request.caller)
            return study.status()

    def _delete(self, wanted: pb.StudyId, context: Any) -> Nothing:
        with self._request(context, *_EITHER) as request:
            study = self._study(request, wanted.id)
            self._registry.delete(study, even_if_owed=request.caller.role == "operator")
            return Nothing()

    @property
    def _chunk_bytes(self) -> int:
        return self._pool.limits.chunk_bytes

    def _study(self, request: _Request, study_id: str) -> StoredStudy:
        study = self._registry.get(study_id)
        if study is None or not request.may_touch(study.head.analyst):
            request.context.abort(grpc.StatusCode.NOT_FOUND, "There is no such submitted study.")
        assert study is not None
        return study

    @contextlib.contextmanager
    def _request(self, context: Any, *roles: Role) -> Iterator[_Request]:
        """Authenticate and count a request, and turn an error in the block into its status."""
        caller = self._authenticator.caller(context, *roles)
        key = caller.role, caller.name
        try:
            with self._lock:
                self._open[key] += 1
                if self._open[key] > _MOST_OPEN_REQUESTS:
                    raise NotYet(f"A caller may have {_MOST_OPEN_REQUESTS} requests open at once.")
            yield _Request(context, caller, lambda: self._authenticator.caller(context, *roles))
        except Exception as error:
            # gRPC raises these to end a call that is aborted or cancelled.
            if context.code() is not None or isinstance(error, grpc.RpcError):
                raise
            code = _CODES.get(type(error), grpc.StatusCode.INVALID_ARGUMENT)
            text = " ".join([str(error), *getattr(error, "__notes__", ())])
            if isinstance(error, OSError):
                _log.error("A request about a study failed here: %r", error)
                code = grpc.StatusCode.FAILED_PRECONDITION
                text = f"The server cannot use the study's files: {error.strerror}."
            context.abort(code, " ".join(text.split())[:_LONGEST_DETAILS])
        finally:
            with self._lock:
                self._open -= collections.Counter([key])


def _redacted(line: bytes, number: int) -> bytes:
    """A round's line without the text about refused answers, which may quote a site's values."""
    if UpdateRefused.__name__.encode() not in line:
        return line
    record = round_in(line, number)
    failures = [
        attrs.evolve(x, message=REFUSED_ANSWER, traceback="")
        if x.error_type == UpdateRefused.__name__
        else x
        for x in record.failures
    ]
    return line_of(attrs.evolve(record, failures=failures)) + b"\n"
