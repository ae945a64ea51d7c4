"""The executor that has a server run each call, and the calls of one analyst's study."""

from __future__ import annotations

import hashlib
import threading
import weakref
from collections.abc import Sequence
from typing import IO, Any

import attrs

from fedcontract.compiler.staging import plan_of
from fedcontract.deploy import analysts_pb2 as pb
from fedcontract.deploy.analysts import errors
from fedcontract.deploy.analysts.link import Link
from fedcontract.deploy.analysts.values import Layout, frozen_in
from fedcontract.deploy.payloads import Payload
from fedcontract.executors.interface import InProcessExecutor, Invocation
from fedcontract.executors.remote import Attendance, ReachesClients, Remote
from fedcontract.executors.terms import Terms
from fedcontract.executors.turnout import KeepsTurnout, RoundInvocation, Turnout
from fedcontract.fingerprints.arrays import check_unchanged, sealed_if_large
from fedcontract.ir import files, nodes
from fedcontract.types.algebra import StructType
from fedcontract.types.parts import assemble, is_bulky, parts_of


class Caller:
    """Makes a study's calls, one at a time, and remembers what the server has of them."""

    def __init__(self, link: Link, terms: Terms) -> None:
        self.link, self.terms = link, terms
        # The sites that have answered a round since the last training ended.
        self.helpers: set[str] = set()
        self._turn, self._this_thread = threading.Lock(), threading.local()
        self._hashes = weakref.WeakKeyDictionary[nodes.Body, str]()
        self._sent_contracts, self._sent_arrays = set[str](), set[str]()
        # Sites keep a state for as long as any handle to it lives, here as in a server's process.
        self._held = weakref.WeakValueDictionary[tuple[str, str, int], Remote]()

    def attendance(self) -> Attendance:
        """Who was left out of this thread's last call, and the bytes that the call moved."""
        return getattr(self._this_thread, "attendance", Attendance())

    def ask(self, question: pb.Question, *more: Any) -> tuple[pb.Answer, IO[bytes]]:
        """As `Link.ask`. It records the answer's attendance, and raises its error."""
        answer, data = self.link.ask(question, *more)
        if answer.HasField("attendance"):
            told = answer.attendance
            failures = errors.failures_from_messages(told.failures)
            self._this_thread.attendance = Attendance(failures, told.bytes_down, told.bytes_up)
        if answer.HasField("error"):
            raise errors.from_message(answer.error)
        return answer, data

    def call(self, reading: pb.Reading, invocation: Invocation, parts: Sequence[Any]) -> list[Any]:
        """The parts of a call's result."""
        body, cohort = invocation.body, invocation.client_ids
        signature, parts = body.type_signature, _with_frozen_sealed(body, parts)
        layout = Layout(signature.parameter or StructType([]), cohort)
        absent = next((x.absent for _, x in layout.handles_in(parts) if x.absent), {})
        turnout = invocation.turnout if isinstance(invocation, RoundInvocation) else None
        call = pb.Call(
            cohort=pb.Sites(ids=cohort),
            absent=pb.Sites(ids=absent),
            seed=int(invocation.seed),
            round=None if turnout is None else _round_of(turnout.terms),
        )
        self._this_thread.attendance = Attendance()
        with self._turn:
            self._hold(layout, parts)
            call.held.extend(pb.State(site=site, token=token) for site, token, _ in self._held)
            question = pb.Question(reading=reading, call=call)
            answer, data = self._send(question, body, layout, parts, turnout)
            if answer.is_lacking:
                self._sent_contracts, self._sent_arrays = set(), set()
                answer, data = self._send(question, body, layout, parts, turnout)
            arrays, states = frozen_in(parts), layout.states_in(parts)
            layout = attrs.evolve(layout, declared=signature.result)
            with data:
                result = layout.unpack(answer.result, data, arrays, Remote(), states)
            self._hold(layout, result)
            self._sent_arrays = {*arrays, *frozen_in(result)} or self._sent_arrays
        if turnout is not None:
            failures = self.attendance().failures
            turnout.absent = absent
            turnout.leave_out({site: x for site, x in failures.items() if site not in absent})
            self.helpers |= set(turnout.left)
        return result

    def _send(
        self,
        question: pb.Question,
        body: nodes.Body,
        layout: Layout,
        parts: Sequence[Any],
        turnout: Turnout | None,
    ) -> tuple[pb.Answer, IO[bytes]]:
        call, file = question.call, self._file_unless_sent(body)
        argument, payload = layout.pack(
            parts, self._sent_arrays, self.link.limits.max_payload_bytes
        )
        call.contract, call.contract_bytes = self._hashes[body], len(file)
        call.argument.CopyFrom(argument)
        hooks = [] if turnout is None else [turnout.before_repeat]
        reply = self.ask(question, Payload([file]) + payload, *hooks)
        self._sent_contracts.add(call.contract)
        return reply

    def _file_unless_sent(self, body: nodes.Body) -> bytes:
        if self._hashes.get(body) in self._sent_contracts:
            return b""
        file: bytes = files.write(body).SerializeToString()
        self._hashes[body] = sha256 = hashlib.sha256(file).hexdigest()
        return b"" if sha256 in self._sent_contracts else file

    def _hold(self, layout: Layout, parts: Sequence[Any]) -> None:
        for (site, token), handle in layout.states_in(parts).items():
            self._held[site, token, id(handle)] = handle


class AnalystExecutor(InProcessExecutor, KeepsTurnout, ReachesClients):
    """Sends each call to a server, whose own executor runs it on one of the sites' data sets."""

    draws_noise_key = True

    def __init__(self, caller: Caller, reading: pb.Reading) -> None:
        self._caller, self._reading, self.terms = caller, reading, caller.terms

    def evaluate(self, invocation: Invocation, argument: Any) -> Any:
        parts = self._caller.call(self._reading, invocation, parts_of(argument))
        return assemble(invocation.body.type_signature.result, parts)


def _round_of(terms: Terms) -> pb.Round:
    return pb.Round(
        is_private=terms.is_private,
        has_fixed_size=terms.has_fixed_size,
        may_be_empty=terms.quorum == 0,
    )


def _with_frozen_sealed(body: nodes.Body, parts: Sequence[Any]) -> Sequence[Any]:
    """The parts, with those that the call leaves unchanged sealed, so that they travel once."""
    for part in parts:
        check_unchanged(part)
    if not any(map(is_bulky, parts)):  # Finding them would take longer than sending them.
        return parts
    plan = plan_of(body)
    pairs = zip(plan.parameters, parts, strict=True)
    return [sealed_if_large(part) if slot in plan.frozen else part for slot, part in pairs]
