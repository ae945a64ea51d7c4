"""An exception as an analyst may see it, and as it travels. Nothing here is pickled."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from fedcontract.audit.policy import PolicyError
from fedcontract.deploy import analysts_pb2 as pb
from fedcontract.deploy import failures
from fedcontract.deploy.payloads import PayloadError
from fedcontract.deploy.serving.gathering import Undecided
from fedcontract.deploy.serving.site_pool import LimitReached
from fedcontract.deploy.serving.study_record import StudyStopped
from fedcontract.executors import remote
from fedcontract.executors.interface import UnsupportedError
from fedcontract.executors.remote import QuorumError, UpdateRefused
from fedcontract.ir.failures import (
    ClientError,
    ComputationError,
    RemoteTraceback,
    remote_error,
    stand_in,
)

_QUORUM_ERRORS = (remote.LoneClientError, remote.PrivateRoundError, QuorumError)
_REFUSALS = (
    LimitReached,
    StudyStopped,
    UnsupportedError,
    PayloadError,
    TimeoutError,
    TypeError,
    ValueError,
)
_CAUSES = (remote.Disconnected, remote.Revoked, UpdateRefused, failures.DeadlinePassed, Undecided)
_QUORUM_TABLE = {kind.__name__: kind for kind in _QUORUM_ERRORS}
_TABLE = {kind.__name__: kind for kind in (*_REFUSALS, *_CAUSES, ComputationError, RuntimeError)}
# The errors whose text an analyst is told. Any other is a fault of the server's own.
EXPECTED = (ComputationError, PolicyError, *_REFUSALS)

# The texts of all sites' failures must fit into one message.
_CHARACTERS_FOR_ALL, _FEWEST_CHARACTERS = 100_000, 200


def to_message(error: BaseException, room: int = _CHARACTERS_FOR_ALL) -> pb.Error:
    """An exception as a message, in which no text has more than `room` characters."""
    message = pb.Error(type=type(error).__name__, message=_text(error, room))
    if message.type not in _TABLE and isinstance(error, TypeError | ValueError):
        message.type = "TypeError" if isinstance(error, TypeError) else "ValueError"
    if isinstance(error, ClientError):
        message.message = _text(getattr(error, "reason", ""), room)
        message.failures.extend(failures_to_messages(error.failures))
    elif isinstance(error, PolicyError):
        message.rule, message.place, message.message = error.rule, error.place, error.reason[:room]
    elif isinstance(error, ComputationError) and error.__cause__ is not None:
        message.cause.CopyFrom(to_message(error.__cause__, room))
    elif isinstance(error.__cause__, RemoteTraceback):
        message.traceback = _text(error.__cause__, room).removeprefix("\n")
    return message


def from_message(message: pb.Error) -> Exception:
    """The exception of a message. A class that is not in the tables gets a stand-in."""
    if message.type in _QUORUM_TABLE:
        own = list(failures_from_messages(message.failures).items())
        return _QUORUM_TABLE[message.type](own, message.message)
    if message.failures:
        return ClientError(list(failures_from_messages(message.failures).items()))
    if message.HasField("cause"):
        return remote_error(message.message, _cause(message.cause), message.cause.traceback)
    return _cause(message)


def failures_to_messages(errors: Mapping[str, Exception]) -> list[pb.Failure]:
    """Each site's error as a message."""
    room = max(_FEWEST_CHARACTERS, _CHARACTERS_FOR_ALL // max(1, len(errors)))
    return [pb.Failure(site=site, error=to_message(x, room)) for site, x in errors.items()]


def failures_from_messages(messages: Iterable[pb.Failure]) -> dict[str, Exception]:
    """The inverse of `failures_to_messages`."""
    return {x.site: from_message(x.error) for x in messages}


def _cause(message: pb.Error) -> Exception:
    if message.rule:
        return PolicyError(message.rule, message.place, message.message)
    if message.type in _TABLE:
        return _TABLE[message.type](message.message)
    return stand_in(message.type, message.message)


def _text(value: object, room: int) -> str:
    return str(value)[:room].encode(errors="backslashreplace").decode()
