"""Whether an app that runs its own rounds has lost them all, and does not know."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

import attrs

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.app import Error, Message, MessageType
from fedcontract.flower.failures import ClientFailure, error_of
from fedcontract.ir.failures import ComputationError
from fedcontract.simulation.history import Failure

# Strategies are given replies and no grid, and must still reach the run's `Training`.
_current = contextvars.ContextVar["Training | None"]("training", default=None)


@attrs.define
class Training:
    """What has become of a run's messages for training, until one of them counts.

    An app that looks at an error reply has taken charge of failures. One that leaves the replies
    to a built-in strategy, or ignores them, would end with an untrained model as if all were well.
    """

    has_counted: bool = False
    # Whether a built-in strategy was left with no reply. Being late is a failure only then.
    had_no_replies: bool = False
    _reason: str = ""
    # The node and the round of each reply that has content and is not refused, by its message.
    _usable: dict[str, tuple[str, int]] = attrs.field(factory=dict)
    _errors: list[Message] = attrs.field(factory=list)
    _last_failures: dict[str, Failure] = attrs.field(factory=dict)

    @staticmethod
    def current() -> Training:
        """That of the run whose main is running. Outside a run, it is one that nobody reads."""
        return _current.get() or Training()

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Be the current one for a block, and `check` if that ends well."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
        self.check()

    def note_sending(self) -> None:
        """Note that more training begins, so the replies that are still usable have been used."""
        self.has_counted |= bool(self._usable)

    def note_reply(self, reply: Message, node: str, server_round: int) -> None:
        """Note a reply that has come."""
        if self.has_counted:
            return
        if (error := reply._peek_error()) is None:
            self._usable[reply.metadata.reply_to_message_id] = node, server_round
        else:
            self._errors.append(reply)
            self.note_failure(failure_of(error, node, server_round))

    def note_failure(self, failure: Failure) -> None:
        """Note why a node has given nothing usable."""
        self._last_failures[failure.client_id] = failure

    def note_refusal(self, reply: Message, reason: str) -> None:
        """Note that a built-in strategy leaves a reply out."""
        if sender := self._usable.pop(reply.metadata.reply_to_message_id, None):
            self.note_failure(Failure(*sender, UpdateRefused.__name__, reason, ""))

    def note_lost_round(self, reason: str) -> None:
        """Note that a built-in strategy can make no model of the usable replies, and why."""
        if self._usable:
            self._usable, self._reason = {}, reason

    def check(self) -> None:
        """Raise, only once, if no training has counted and the app has looked at no error."""
        if self.has_counted or self._usable or any(x._was_inspected for x in self._errors):
            return
        failures = list(map(ClientFailure, self._last_failures.values()))
        if self._errors or self._reason or (self.had_no_replies and failures):
            reason = self._reason or "no node has given a usable reply"
            problem = f"No round has changed the model, because {reason}."
            self._errors, self._last_failures, self._reason = [], {}, ""
            raise error_of(failures, problem) if failures else ComputationError(problem)


def is_for_training(message_type: str) -> bool:
    """Whether a type is "train", alone or with an action."""
    return message_type.partition(".")[0] == MessageType.TRAIN


def failure_of(error: Error, node: str, server_round: int) -> Failure:
    """What an error reply says, whether the runtime has made it or the app itself."""
    if error.failure is not None:
        return attrs.evolve(error.failure, round=server_round)
    reason = error.reason or "The node gave no reason."
    return Failure(node, server_round, f"Error {error.code}", reason, "")
