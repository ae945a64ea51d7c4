"""The answers to an analyst's questions, none of whose fields is taken on trust."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import logging
import re
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fedcontract.compiler.staging import plan_of
from fedcontract.data.schema import Schema
from fedcontract.deploy import analysts_pb2 as pb
from fedcontract.deploy import failures, protocol
from fedcontract.deploy.analysts import errors
from fedcontract.deploy.analysts.arguments import check_alike
from fedcontract.deploy.analysts.dialogue import Dialogue
from fedcontract.deploy.analysts.values import Lacking, Layout, States, frozen_in
from fedcontract.deploy.payloads import Payload
from fedcontract.deploy.serving.gathering import TICK_SECONDS
from fedcontract.deploy.serving.live_study import LiveStudy
from fedcontract.deploy.serving.redaction import redacted, redacted_failure
from fedcontract.deploy.serving.roster import Clients
from fedcontract.deploy.serving.site_pool import LimitReached, SitePool
from fedcontract.deploy.serving.study_record import StudyStopped
from fedcontract.escaping import printable
from fedcontract.executors.remote import Attendance, Disconnected, QuorumError, Remote
from fedcontract.executors.turnout import RoundInvocation, Turnout
from fedcontract.ir import nodes, noise
from fedcontract.ir.failures import ClientError, ComputationError
from fedcontract.types.algebra import StructType
from fedcontract.types.parts import Array, assemble, parts_of

_CONTRACTS_KEPT = 8
_MOST_METRICS, _LONGEST_METRIC = 100, 200
_MOST_NAMED = 10

_log = logging.getLogger("fedcontract")


class ConnectedStudy:
    """A study that lasts as long as an analyst's connection, and what it keeps between calls."""

    def __init__(self, pool: SitePool, study: LiveStudy, schema: Schema | None) -> None:
        self.study, self._pool, self._schema = study, pool, schema
        self._turn = threading.Lock()
        self._contracts: dict[str, nodes.Body] = {}
        self._arrays: dict[str, Array] = {}
        self._states: States = {}

    def close(self) -> None:
        """End the study, and let go of its values."""
        self.study.close()
        self._contracts, self._arrays, self._states = {}, {}, {}

    def answer(self, question: pb.Question, dialogue: Dialogue, answer: pb.Answer) -> Payload:
        """Fill in the answer, and return its data. An error may leave an attendance in it."""
        if self.study.is_stopped:
            raise StudyStopped(self.study.status().reason)
        if question.HasField("progress"):
            self._note(question.progress)
            return Payload()
        self.study.record.expects = frozenset(self._ids(question.study.expects))
        reading = question.reading
        shuffle = reading.shuffle if reading.HasField("shuffle") else None
        roster = self.study.clients(reading.data_set, self._schema, reading.batch_size, shuffle)
        if (kind := question.WhichOneof("kind")) == "roll":
            answer.roll.CopyFrom(_roll(roster, list(roster)))
            return Payload()
        with self._taking_turn(dialogue):
            if kind == "call":
                return self._call(question, roster, dialogue, answer)
            if kind == "model":
                answer.reached.ids.extend(self._hand_over(question, dialogue))
            else:
                answer.roll.CopyFrom(_roll(roster, self._wait(question, roster, answer)))
        return Payload()

    @contextlib.contextmanager
    def _taking_turn(self, dialogue: Dialogue) -> Iterator[None]:
        while not self._turn.acquire(timeout=TICK_SECONDS):
            if dialogue.is_cancelled:
                raise StudyStopped("The call was cancelled.")
        try:
            self.study.cancelled.clear()
            dialogue.follow(self.study.cancelled, self._waiting_for)
            yield
        finally:
            dialogue.follow(threading.Event(), str)  # Its end must not cancel the next question.
            self._turn.release()

    def _waiting_for(self) -> str:
        if not (sites := self.study.undecided):
            return self.study.waiting_for
        more = f" and {len(sites) - _MOST_NAMED:,} more" * (len(sites) > _MOST_NAMED)
        return f"{', '.join(map(repr, sites[:_MOST_NAMED]))}{more} to decide on the contract."

    def _wait(self, question: pb.Question, roster: Clients, answer: pb.Answer) -> list[str]:
        """The sites that are present, once the wait that a question asks for is over."""
        if question.HasField("ready"):
            return roster.ready()
        if question.HasField("wait_for"):
            wait = question.wait_for
            timeout = wait.timeout_seconds if wait.HasField("timeout_seconds") else None
            wanted = self._ids(wait.sites) if wait.HasField("sites") else wait.count
            return roster.wait_for(wanted, timeout)
        if not question.HasField("whole"):
            raise ValueError("The server does not know this question. Its release may be older.")
        is_given = question.whole.HasField("present")
        try:
            handles = roster.whole(self._ids(question.whole.present) if is_given else None)
        except QuorumError as error:
            _record(Attendance(error.failures), answer)
            raise
        _record(Attendance(next(iter(handles.values())).absent), answer)
        return list(roster if is_given else handles)

    def _call(
        self, question: pb.Question, roster: Clients, dialogue: Dialogue, answer: pb.Answer
    ) -> Payload:
        call, limit = question.call, self._pool.limits.max_payload_bytes
        cohort = self._ids(call.cohort)
        self._check_size("max_contract_bytes", call.contract_bytes)
        self._check_size("max_payload_bytes", size := question.payload_bytes - call.contract_bytes)
        body = self._contract(call, dialogue)
        signature, held = body.type_signature, {(x.site, x.token) for x in call.held}
        self._states = {key: handle for key, handle in self._states.items() if key in held}
        if not all(member.WhichOneof("source") for member in call.argument.members):
            raise ValueError("An argument lacks the member of a site.")
        layout = Layout(signature.parameter or StructType([]), cohort)
        own_data = Remote(roster=roster, absent=self._absent(call, roster), is_chosen=True)
        with dialogue.read(size) as data:
            parts = layout.unpack(call.argument, data, self._arrays, own_data, dict(self._states))
        if not self._pool.policy.allow_as_is:
            check_alike(layout.declared, parts)
        arrays, layout = frozen_in(parts), attrs.evolve(layout, declared=signature.result)
        try:
            result = self._run(call, body, parts, roster, dialogue, answer)
            value, payload = layout.pack(result, arrays, limit)
        except ComputationError as error:
            if not isinstance(error, ClientError):
                _log.warning("A step of study %s failed: %s", self.study.id, printable(str(error)))
            # With no site, there is nothing in it that the analyst did not send.
            raise redacted(error, plan_of(body)) if cohort else error from None
        answer.result.CopyFrom(value)
        self._arrays = arrays | frozen_in(result) or self._arrays
        self._states |= layout.states_in(result)
        return payload

    def _run(
        self,
        call: pb.Call,
        body: nodes.Body,
        parts: Sequence[Any],
        roster: Clients,
        dialogue: Dialogue,
        answer: pb.Answer,
    ) -> list[Any]:
        terms, cohort = self.study.terms, list(call.cohort.ids)
        if call.HasField("round"):
            terms = terms.of_a_round(
                is_private=call.round.is_private,
                has_fixed_size=call.round.has_fixed_size,
                may_be_empty=call.round.may_be_empty,
            )
        seed, key = np.asarray(call.seed, np.int64), secrets.token_bytes(noise.KEY_BYTES)
        turnout = Turnout(cohort, terms, dialogue.before_repeat)
        argument = assemble(body.type_signature.parameter or StructType([]), parts)
        try:
            invocation = RoundInvocation(body, cohort, seed, key, turnout)
            return parts_of(roster.executor.evaluate(invocation, argument))
        finally:
            _record(roster.attendance(), answer)

    def _contract(self, call: pb.Call, dialogue: Dialogue) -> nodes.Body:
        with dialogue.read(call.contract_bytes) as data:
            data.seek(0)
            file = data.read()
        if (body := self._contracts.pop(call.contract, None)) is None:
            if not file:
                raise Lacking
            if hashlib.sha256(file).hexdigest() != call.contract:
                raise ValueError("The contract's file does not have the stated SHA-256.")
            body = self._pool.admit(file, self._schema)
        kept = [*self._contracts.items(), (call.contract, body)]
        self._contracts = dict(kept[-_CONTRACTS_KEPT:])
        return body

    def _absent(self, call: pb.Call, roster: Clients) -> dict[str, Exception]:
        sites = self._ids(call.absent)
        reasons = roster.absent(call.cohort.ids) if sites else {}
        return {
            site: failures.blamed(Disconnected(f"It is absent: {reasons.get(site, 'left')}."))
            for site in sites
        }

    def _hand_over(self, question: pb.Question, dialogue: Dialogue) -> list[str]:
        model, sites = question.model, self._ids(question.model.sites)
        if not re.fullmatch(r"model(\.[a-z0-9]{1,20}){1,2}", model.file_name):
            raise ValueError(f"A model's file cannot have the name {model.file_name!r:.100}.")
        self._check_size("max_payload_bytes", question.payload_bytes)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, model.file_name)
            with dialogue.read(question.payload_bytes) as data, path.open("wb") as file:
                data.seek(0)
                shutil.copyfileobj(data, file)
            return self.study.hand_over(path, model.round, sites)

    def _note(self, progress: pb.Progress) -> None:
        record = self.study.record
        metrics = {printable(x[:_LONGEST_METRIC]): progress.metrics[x] for x in progress.metrics}
        record.note_progress(progress.round, progress.target, dict(sorted(metrics.items())))
        record.metrics = dict(itertools.islice(record.metrics.items(), _MOST_METRICS))

    def _ids(self, sites: pb.Sites) -> list[str]:
        self._check_size("max_clients", len(sites.ids), "sites")
        if len(set(sites.ids)) < len(sites.ids):
            raise ValueError("A site is named twice.")
        return [protocol.checked_id(site) for site in sites.ids]

    def _check_size(self, limit: str, size: int, unit: str = "bytes") -> None:
        if size < 0:
            raise ValueError("The question's data is shorter than its contract.")
        if size > (most := getattr(self._pool.limits, limit)):
            raise LimitReached(f"The request has {size:,} {unit}, but {limit} is {most:,}.")


def _roll(roster: Clients, present: Sequence[str]) -> pb.Roll:
    columns = {name: pb.Order(digest=x[0], text=x[1]) for name, x in roster.columns().items()}
    reasons, fewest = roster.absent(()), roster.executor.terms.min_cohort
    return pb.Roll(present=present, reasons=reasons, columns=columns, min_cohort=fewest)


def _record(attendance: Attendance, answer: pb.Answer) -> None:
    told = {site: redacted_failure(error) for site, error in attendance.failures.items()}
    answer.attendance.CopyFrom(
        pb.Attendance(
            failures=errors.failures_to_messages(told),
            bytes_down=attendance.bytes_down,
            bytes_up=attendance.bytes_up,
        )
    )
