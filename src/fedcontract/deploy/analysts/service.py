"""The server's end of `analysts.proto`: who may ask how much, and how long a study lasts."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import logging
import threading
import time
from collections.abc import Iterator
from typing import Any

import attrs
import grpc

from fedcontract.data.schema import Schema
from fedcontract.deploy import analysts_pb2 as pb
from fedcontract.deploy import protocol
from fedcontract.deploy.analysts import errors
from fedcontract.deploy.analysts.connected_study import ConnectedStudy
from fedcontract.deploy.analysts.dialogue import Dialogue
from fedcontract.deploy.analysts.link import KEY_BYTES, SERVICE
from fedcontract.deploy.analysts.values import Lacking
from fedcontract.deploy.payloads import Payload
from fedcontract.deploy.serving.authentication import Authenticator
from fedcontract.deploy.serving.site_pool import LimitReached, SitePool
from fedcontract.executors.terms import Terms

# Each open request holds one of the server's threads, which the sites need too.
MOST_REQUESTS = 128
_REQUESTS_FOR_AN_ANALYST = 16
_TIDY_SECONDS = 1.0

_log = logging.getLogger("fedcontract")


@attrs.define(eq=False)
class _Entry:
    """A study and its use. One that was stopped stays for a while, so that its analyst is told."""

    connected: ConnectedStudy
    questions: int = 0
    last_used: float = attrs.field(factory=time.monotonic)
    is_given_up: bool = False


class CallService:
    """Answers analysts' questions, each in a thread that no broken connection can leave behind."""

    def __init__(self, pool: SitePool, authenticator: Authenticator) -> None:
        self._pool, self._authenticator = pool, authenticator
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._entries: dict[str, _Entry] = {}
        self._requests = collections.Counter[str]()
        threading.Thread(target=self._keep_tidy, name="fedcontract-analysts", daemon=True).start()

    def handler(self) -> Any:
        """The service as gRPC takes it."""
        return protocol.handler_of(SERVICE, self)

    def close(self) -> None:
        """End every study. Its analyst will open it again on the next server."""
        self._closed.set()
        with self._lock:
            for entry in self._entries.values():
                entry.connected.close()
            self._entries.clear()

    def _greet(self, _: pb.Nothing, context: Any) -> pb.Greeting:
        return pb.Greeting(analyst=self._analyst(context))

    def _ask(self, requests: Iterator[pb.Request], context: Any) -> Iterator[pb.Reply]:
        analyst, dialogue = (
            self._analyst(context),
            Dialogue(requests, self._pool.limits.chunk_bytes),
        )
        try:
            with self._counting(analyst):
                context.add_callback(dialogue.cancel)
                threading.Thread(target=self._answer, args=(analyst, dialogue), daemon=True).start()
                for reply in dialogue.replies():
                    self._analyst(context)  # The certificate may have ended or been revoked.
                    if reply is not None:
                        yield reply
        except LimitReached as error:
            yield pb.Reply(answer=pb.Answer(error=errors.to_message(error)))
        finally:
            dialogue.cancel()

    def _analyst(self, context: Any) -> str:
        name = self._authenticator.caller(context, "analyst").name
        if self._closed.is_set():
            context.abort(grpc.StatusCode.UNAVAILABLE, "The server is stopping.")
        return name

    @contextlib.contextmanager
    def _counting(self, analyst: str) -> Iterator[None]:
        own = collections.Counter([analyst])
        with self._lock:
            if self._requests[analyst] >= _REQUESTS_FOR_AN_ANALYST:
                raise LimitReached(f"An analyst may have {_REQUESTS_FOR_AN_ANALYST} requests open.")
            if self._requests.total() >= MOST_REQUESTS:
                raise LimitReached(f"All analysts together may have {MOST_REQUESTS} requests open.")
            self._requests += own
        try:
            yield
        finally:
            with self._lock:
                self._requests -= own

    def _answer(self, analyst: str, dialogue: Dialogue) -> None:
        answer, payload = pb.Answer(), Payload()
        try:
            question = dialogue.question()
            if question.HasField("close"):
                self._give_up(_id_of(analyst, question.study))
            else:
                with self._using(analyst, question.study) as connected:
                    payload = connected.answer(question, dialogue, answer)
        except Lacking:
            answer.is_lacking = True
        except errors.EXPECTED as error:
            answer.error.CopyFrom(errors.to_message(error))
        except Exception as error:
            if not (isinstance(error, grpc.RpcError) or self._closed.is_set()):
                _log.exception("A request of the analyst %r failed here.", analyst)
            fault = f"The server had a fault of its own, {type(error).__name__}. Its log has more."
            answer.error.CopyFrom(errors.to_message(RuntimeError(fault)))
        dialogue.answer(answer, payload)

    @contextlib.contextmanager
    def _using(self, analyst: str, wanted: pb.Study) -> Iterator[ConnectedStudy]:
        study_id = _id_of(analyst, wanted)
        with self._lock:
            if study_id not in self._entries:
                self._entries[study_id] = _Entry(self._opened(analyst, study_id, wanted))
            entry = self._entries[study_id]
            entry.questions += 1
        try:
            yield entry.connected
        finally:
            with self._lock:
                entry.questions, entry.last_used = entry.questions - 1, time.monotonic()

    def _opened(self, analyst: str, study_id: str, wanted: pb.Study) -> ConnectedStudy:
        self._tidy()
        limits = self._pool.limits
        # A closed study counts while it computes, or an analyst could leave any number running.
        studies = ((x.connected.study, x.questions) for x in self._entries.values())
        own = [x for x, busy in studies if x.analyst == analyst and (busy or not x.is_closed)]
        if len(own) >= limits.max_analyst_connections:
            raise LimitReached(
                f"You have {len(own)} open connections, which is the limit "
                f"(max_analyst_connections): {', '.join(repr(x.name) for x in own)}. Close one. "
                f"The server closes one that has been idle for {limits.max_idle_seconds:g} s."
            )
        terms = Terms.chosen(
            wanted.quorum if wanted.HasField("quorum") else None,
            wanted.min_clients if wanted.HasField("min_clients") else None,
        )
        schema = Schema.from_json(wanted.schema) if wanted.schema else None
        study = self._pool.open_study(analyst, wanted.name, terms=terms, study_id=study_id)
        return ConnectedStudy(self._pool, study, schema)

    def _give_up(self, study_id: str) -> None:
        with self._lock:
            if (entry := self._entries.get(study_id)) is not None:
                entry.is_given_up = True
                self._tidy()

    def _keep_tidy(self) -> None:
        while not self._closed.wait(min(_TIDY_SECONDS, self._pool.limits.max_idle_seconds)):
            with self._lock:
                self._tidy()

    def _tidy(self) -> None:
        """Close the studies that are stopped, given up or abandoned. The caller holds the lock."""
        long_ago = time.monotonic() - self._pool.limits.max_idle_seconds
        for study_id, entry in list(self._entries.items()):
            is_over = not entry.questions and (entry.is_given_up or entry.last_used < long_ago)
            if is_over or entry.is_given_up or entry.connected.study.is_stopped:
                entry.connected.close()
            if is_over:
                del self._entries[study_id]


def _id_of(analyst: str, study: pb.Study) -> str:
    if len(study.key) != KEY_BYTES:
        raise ValueError(f"A study's key has {KEY_BYTES} bytes.")
    return hashlib.sha256(study.key + analyst.encode()).hexdigest()[:16]
