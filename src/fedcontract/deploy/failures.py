"""Why a client is left out of a round, as it tells the server and as the server records it."""

from __future__ import annotations

import traceback

from fedcontract.audit.policy import PolicyError
from fedcontract.data.spellings import ColumnFault
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.escaping import printable
from fedcontract.ir.failures import ComputationError, remote_error, stand_in

_LONGEST_NAME = 200
_LONGEST_TEXT = 20_000
_MAY_BE_OLDER = "its release may be older than the server's"
_NO_EPSILON = "The contract has no proved epsilon, or costs more than the site has left. "
APPROVAL = "approval"
NEVER_CONNECTED, NOT_BACK, REVOKED = "never connected", "not back since the restart", "revoked"
_WORDS = {"Disconnected": "left", "DeadlinePassed": "late", "Revoked": REVOKED}


class DeadlinePassed(Exception):
    """A connected client had not answered when the time was up."""


class TaskRefused(Exception):
    """A task does not fit the contract, or what the client has done so far."""


class NotApproved(PolicyError):
    """A site's officer has rejected a contract, or if it `is_pending`, has yet to decide."""

    def __init__(self, request: str, place: str, reason: str, is_pending: bool = False) -> None:
        super().__init__(APPROVAL, place, reason.strip())
        self.request, self.is_pending = request, is_pending


def to_message(error: Exception, *, in_full: bool) -> pb.Failure:
    """An error as the server is told it. Text may hold data, so it is left out unless `in_full`."""
    cause = (error.__cause__ if isinstance(error, ComputationError) else None) or error
    failure = pb.Failure(type=type(cause).__name__)
    if isinstance(error, PolicyError):
        failure.rule, failure.place = error.rule, _as_utf8(error.place)
    if isinstance(error, NotApproved):
        failure.message, failure.is_pending = _as_utf8(error.reason), error.is_pending
    elif isinstance(cause, TaskRefused):
        failure.message = _as_utf8(str(cause)[:_LONGEST_TEXT])
    elif in_full:
        failure.message = _as_utf8(str(error)[:_LONGEST_TEXT])
    elif isinstance(error, ColumnFault):
        failure.message = _as_utf8(error.for_server)
    if in_full:
        failure.traceback = _as_utf8("".join(traceback.format_exception(error))[-_LONGEST_TEXT:])
    return failure


def from_message(failure: pb.Failure) -> ComputationError:
    """The error for a failure that a client reports, escaped so that it cannot forge a log line."""
    kind, rule, place = (
        printable(text[:_LONGEST_NAME]) for text in (failure.type, failure.rule, failure.place)
    )
    message, trace = (
        "\n  ".join(map(printable, text[:_LONGEST_TEXT].splitlines()))
        for text in (failure.message, failure.traceback)
    )
    if rule == APPROVAL:
        return blamed(PolicyError(rule, place, message))
    if rule:
        hint = f", and {_MAY_BE_OLDER}" if rule == "format" else ""
        cause = _NO_EPSILON if rule == "max_epsilon" else ""
        reason = f"{cause}The client's own log has the details{hint}."
        return blamed(PolicyError(rule, place, reason))
    message = message or f"It raised {kind}. The message is in the client's own log."
    return remote_error(message, stand_in(kind, message), trace)


def blamed(cause: Exception) -> ComputationError:
    """Wrap an exception as the `ComputationError` that every executor gives for a failed client."""
    return cause if isinstance(cause, ComputationError) else remote_error(str(cause), cause)


def reason_for(error_type: str, rule: str | None) -> str:
    """Why a client failed, from the name of the error's class and any rule by which it refused."""
    if rule:
        return f"refused by the rule {rule}" + f"; {_MAY_BE_OLDER}" * (rule == "format")
    return _WORDS.get(error_type, f"failed with {error_type}")


def _as_utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
