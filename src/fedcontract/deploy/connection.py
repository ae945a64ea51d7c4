"""A channel to a server, and calls on it that outlast its breaks."""

from __future__ import annotations

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

import grpc

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy import payloads, protocol
from fedcontract.deploy.credentials import Credentials, for_channel
from fedcontract.deploy.payloads import Payload
from fedcontract.deploy.protocol import Limits
from fedcontract.escaping import printable

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 10.0
_IN_MEMORY_BYTES = 2**26
_PASSING = {"UNAVAILABLE", "RESOURCE_EXHAUSTED", "CANCELLED", "DEADLINE_EXCEEDED", "INTERNAL"}
# gRPC gives these the code of a server that is down, but trying again will not help.
_TLS_FAULTS = {
    "CERTIFICATE_VERIFY_FAILED": "its certificate is expired, or from another authority",
    "Hostname Verification": "its certificate does not name that host",
    "is not in peer certificate": "its certificate does not name that host",
    "WRONG_VERSION_NUMBER": "it speaks plain text",
}

_log = logging.getLogger("fedcontract")
_Result = TypeVar("_Result")


class Gone(Exception):
    """What was asked for is over: the task has been withdrawn, or the client is stopping."""


class Connection:
    """`patience` is for how many seconds a call is tried again. `stop` ends any wait."""

    def __init__(
        self,
        address: str,
        credentials: Credentials | None,
        client_id: str | None,
        limits: Limits,
        patience: float | None,
        order: str = "",
    ) -> None:
        self._address = "{}:{}".format(*protocol.host_and_port(address))
        self._limits, self._patience = limits, math.inf if patience is None else patience
        self.stop = threading.Event()
        self._metadata: list[tuple[str, str | bytes]] = [
            (protocol.VERSION_KEY, str(protocol.VERSION))
        ]
        if client_id is not None:
            self._metadata.append((protocol.CLIENT_KEY, client_id.encode()))
        if order:
            self._metadata.append((protocol.ORDER_KEY, order))
        options = [
            *protocol.transport_options(limits),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", round(1000 * _FIRST_PAUSE_SECONDS)),
            ("grpc.max_reconnect_backoff_ms", round(1000 * _LONGEST_PAUSE_SECONDS)),
        ]
        if credentials is None:
            self._channel = grpc.insecure_channel(self._address, options)
        else:
            self._channel = grpc.secure_channel(self._address, for_channel(credentials), options)
        self._methods = {
            method.name: getattr(self._channel, protocol.arity(method))(
                f"/{protocol.SERVICE.full_name}/{method.name}",
                protocol.message_class(method.input_type).SerializeToString,
                protocol.message_class(method.output_type).FromString,
            )
            for method in protocol.SERVICE.methods
        }

    def call(self, method: str, request: Any, timeout: float | None = None) -> Any:
        """One try at a method of the service."""
        return self._methods[method](request, metadata=self._metadata, timeout=timeout)

    def persist(self, attempt: Callable[[], _Result]) -> _Result:
        """The result of the first attempt that gets through, with ever longer pauses between."""
        pause, gives_up_at = _FIRST_PAUSE_SECONDS, time.monotonic() + self._patience
        while not self.stop.is_set():
            try:
                return attempt()
            except (grpc.RpcError, ValueError) as error:
                if self.stop.is_set():  # A call on a closed channel raises a ValueError.
                    break
                if isinstance(error, ValueError):
                    raise
                details = self.passing(error)
            if time.monotonic() >= gives_up_at:
                raise ConnectionError(
                    f"Cannot reach {self._address}: {details}\n"
                    "  Check that the server runs, and that both ends use TLS or neither does."
                )
            level = logging.WARNING if pause > 1 else logging.DEBUG
            _log.log(level, "Cannot reach %s, and will try again: %s", self._address, details)
            self.stop.wait(pause * random.SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        raise Gone

    def passing(self, error: Any) -> str:
        """What went wrong, if it may pass. Otherwise this raises."""
        code, details = error.code().name, printable(error.details() or "")
        if code == "NOT_FOUND":
            raise Gone from None
        for sign, fault in _TLS_FAULTS.items():
            if sign in details:
                raise ConnectionError(f"Cannot trust the server at {self._address}: {fault}.")
        if code not in _PASSING:
            kind = PermissionError if code == "PERMISSION_DENIED" else ConnectionError
            raise kind(f"The server at {self._address} refuses: {details}") from None
        return details

    def fetch(self, wanted: pb.Wanted) -> IO[bytes]:
        """A contract or a payload, as a file."""

        def attempt() -> IO[bytes]:
            chunks = (chunk.data for chunk in self.call("Fetch", wanted))
            return payloads.spool(chunks, self._limits.max_payload_bytes, _IN_MEMORY_BYTES)

        return self.persist(attempt)

    def submit(self, head: pb.Head, payload: Payload) -> pb.Receipt:
        """Hand in an answer."""

        def pieces() -> Iterator[pb.Piece]:
            yield pb.Piece(head=head)
            yield from (pb.Piece(data=data) for data in payload.chunks(self._limits.chunk_bytes))

        head.payload_bytes = payload.size
        receipt: pb.Receipt = self.persist(lambda: self.call("Submit", pieces()))
        return receipt

    def close(self) -> None:
        """End every call and wait."""
        self.stop.set()
        self._channel.close()
