"""A client's channel to a server, with calls that are retried when the connection breaks."""

from __future__ import annotations

import logging
import math
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

import grpc

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy import payloads, protocol
from fedcontract.deploy.credentials import Credentials, check_in_date, for_channel
from fedcontract.deploy.payloads import Payload
from fedcontract.deploy.protocol import Limits
from fedcontract.escaping import printable

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 10.0
_IN_MEMORY_BYTES = 2**26
# Any other code may come from the network, or from a moment's fault at the server.
_FINAL_CODES = {
    "PERMISSION_DENIED",
    "UNAUTHENTICATED",
    "FAILED_PRECONDITION",
    "INVALID_ARGUMENT",
    "OUT_OF_RANGE",
    "ALREADY_EXISTS",
    "UNIMPLEMENTED",
}
# gRPC gives these the code of a server that is down, but trying again will not help.
_RENEW = "Its operator must renew it with fedcontract certs --renew, unless a clock is wrong"
_TLS_FAULTS = {
    "certificate has expired": f"its certificate has expired. {_RENEW}",
    "certificate is not yet valid": "its certificate does not hold yet. Check both ends' clocks",
    "CERTIFICATE_VERIFY_FAILED": (
        "its certificate is out of date, or from another authority. "
        "Both ends need credentials from the same folder of fedcontract certs"
    ),
    "Hostname Verification|is not in peer certificate": (
        "its certificate does not name that host. Dial a name that was given to certs --server"
    ),
    "WRONG_VERSION_NUMBER": "it speaks plain text. Both ends must use TLS, or neither",
}
# All that a client sees when the server's TLS rejects its certificate, after the handshake.
_HUNG_UP = r"^failed to connect(?!.*[Hh]andshake).*(Socket closed|reset by peer|Broken pipe)"
_CONFIRMATIONS, _CONFIRMATION_SECONDS = 3, 5.0
_LOCAL_TRIES = 3

_log = logging.getLogger("fedcontract")
_Result = TypeVar("_Result")


class Withdrawn(Exception):
    """A call is pointless: the task has been withdrawn, or the client is stopping."""


class Connection:
    """A channel to a server. A call is retried for `patience` seconds, or until `stop` is set."""

    def __init__(
        self,
        address: str,
        credentials: Credentials | None,
        client_id: str | None,
        limits: Limits,
        patience: float | None,
        order: str = "",
        service: Any = protocol.SERVICE,
    ) -> None:
        self._address = "{}:{}".format(*protocol.host_and_port(address))
        self._limits, self._patience = limits, math.inf if patience is None else patience
        self._credentials, self._has_reached_server = credentials, False
        self.stop = threading.Event()
        self._metadata: list[tuple[str, str | bytes]] = [
            (protocol.VERSION_KEY, str(protocol.VERSION))
        ]
        if client_id is not None:
            self._metadata.append((protocol.CLIENT_KEY, client_id.encode()))
        if order:
            self._metadata.append((protocol.ORDER_KEY, order))
        self._service, self._dialling = service, threading.Lock()
        self._channels: list[Any] = []
        self._dial()

    def call(
        self,
        method: str,
        request: Any,
        timeout: float | None = None,
        heard: threading.Event | None = None,
    ) -> Any:
        """Call a method of the service once, without retrying.

        For a method that has one response, `heard` is set at its headers, or when the call ends.
        """
        if self._credentials is not None and self._credentials.current() is not self._dialled_with:
            with self._dialling:
                if not self.stop.is_set() and self._credentials.current() is not self._dialled_with:
                    self._dial()
        if heard is None:
            return self._methods[method](request, metadata=self._metadata, timeout=timeout)
        call = self._methods[method].future(request, metadata=self._metadata, timeout=timeout)
        try:
            call.initial_metadata()
        finally:
            heard.set()
        return call.result()

    def retrying(self, attempt: Callable[[], _Result]) -> _Result:
        """Call `attempt` until it reaches the server, with ever longer pauses between tries."""
        pause, gives_up_at = _FIRST_PAUSE_SECONDS, time.monotonic() + self._patience
        while not self.stop.is_set():
            try:
                result = attempt()
            except (grpc.RpcError, ValueError) as error:
                if self.stop.is_set():  # A call on a closed channel raises a ValueError.
                    break
                if isinstance(error, ValueError):
                    raise
                details = self.reason_to_retry(error)
            else:
                self._has_reached_server = True
                return result
            problem = f"Cannot reach {self._address}: {details}"
            if details.startswith("failed to connect"):
                problem += (
                    "\n  Check that the server runs, that both ends use TLS or neither does, "
                    "and whether the server wants a client's certificate."
                )
            if time.monotonic() >= gives_up_at:
                raise ConnectionError(problem)
            level = logging.WARNING if pause > 1 else logging.DEBUG
            _log.log(level, "%s\n  The client will try again.", problem)
            self.stop.wait(pause * random.SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        raise Withdrawn

    def reason_to_retry(self, error: Any) -> str:
        """The text of an error that may be temporary. A permanent error is raised instead."""
        code, details = error.code().name, printable(error.details() or "")
        if code == "NOT_FOUND":
            raise Withdrawn from None
        if code in _FINAL_CODES:
            kind = PermissionError if code == "PERMISSION_DENIED" else ConnectionError
            raise kind(f"The server at {self._address} refuses: {details}") from None
        if self._credentials is not None:
            self._check_tls(self._credentials, details)
        return details

    def fetch(self, wanted: pb.Wanted) -> IO[bytes]:
        """Download a contract or a payload, as a file."""

        def attempt() -> IO[bytes]:
            stream = self.call("Fetch", wanted)
            try:
                chunks = (chunk.data for chunk in stream)
                return payloads.spool(chunks, self._limits.max_payload_bytes, _IN_MEMORY_BYTES)
            finally:
                stream.cancel()  # If it is unfinished, it holds one of the server's threads.

        return self._transfer(attempt)

    def submit(self, head: pb.Head, payload: Payload, gives_turns: bool = False) -> pb.Receipt:
        """Upload the answer to a task. If the server `gives_turns`, a large one awaits its own."""

        def attempt() -> pb.Receipt:
            faults: list[Exception] = []
            turn = threading.Event() if waits else None

            def pieces() -> Iterator[pb.Piece]:
                try:
                    yield pb.Piece(head=head)
                    if turn is not None:
                        turn.wait()
                    for data in payload.chunks(self._limits.chunk_bytes):
                        yield pb.Piece(data=data)
                except Exception as error:
                    faults.append(error)
                    raise

            try:
                receipt: pb.Receipt = self.call("Submit", pieces(), heard=turn)
            except grpc.RpcError:
                if faults:  # gRPC calls it UNKNOWN, as if the network had failed.
                    raise faults[0] from None
                raise
            return receipt

        head.payload_bytes = payload.size
        waits = gives_turns and payload.size > protocol.SMALL_BYTES
        return self._transfer(attempt)

    def close(self) -> None:
        """End every call, and every pause between tries."""
        self.stop.set()
        with self._dialling:
            for channel in self._channels:
                channel.close()

    def _dial(self) -> None:
        """Send new calls with the current certificate. Those under way keep their own channel."""
        current = self._credentials and self._credentials.current()
        self._channels.append(self._new_channel())
        self._methods = protocol.methods_of(self._service, self._channels[-1])
        self._dialled_with = current

    def _transfer(self, attempt: Callable[[], _Result]) -> _Result:
        """Like `retrying`, with a few more tries if this machine is short of disk or memory."""
        for tried in range(1, _LOCAL_TRIES):
            try:
                return self.retrying(attempt)
            except (OSError, MemoryError) as error:
                if isinstance(error, OSError) and error.errno is None:  # `retrying` gave up.
                    raise
                _log.warning("A transfer failed here, and will be tried again: %r", error)
                self.stop.wait(_FIRST_PAUSE_SECONDS * 4**tried)
        return self.retrying(attempt)

    def _check_tls(self, credentials: Credentials, details: str) -> None:
        try:
            check_in_date(credentials)
        except ValueError as error:
            raise PermissionError(str(error)) from None
        for sign, fault in _TLS_FAULTS.items():
            if self._recurs(sign, details):
                raise ConnectionError(f"Cannot trust the server at {self._address}: {fault}.")
        # A proxy whose server is down hangs up too, but under mutual TLS it cannot shake hands.
        if (
            credentials.is_mutual
            and not self._has_reached_server
            and self._recurs(_HUNG_UP, details)
        ):
            raise PermissionError(
                f"The server at {self._address} does not accept this certificate. Check both ends' "
                "clocks, and that their credentials are from the same folder of fedcontract certs."
            )

    def _recurs(self, sign: str, details: str) -> bool:
        """Whether an error matches a pattern, and new connections fail in the same way.

        One damaged byte can cause such an error once. The open channel cannot confirm it, since it
        repeats its last error until it next dials.
        """
        for _ in range(_CONFIRMATIONS):
            if not re.search(sign, details) or self.stop.wait(_FIRST_PAUSE_SECONDS):
                return False
            with self._new_channel() as channel:
                try:
                    describe = channel.unary_unary(f"/{protocol.SERVICE.full_name}/Describe")
                    describe(b"", metadata=self._metadata, timeout=_CONFIRMATION_SECONDS)
                except grpc.RpcError as error:
                    details = error.details() or ""
                else:
                    return False
        return bool(re.search(sign, details))

    def _new_channel(self) -> Any:
        options = [
            *protocol.transport_options(self._limits),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", round(1000 * _FIRST_PAUSE_SECONDS)),
            ("grpc.max_reconnect_backoff_ms", round(1000 * _LONGEST_PAUSE_SECONDS)),
        ]
        if self._credentials is None:
            return grpc.insecure_channel(self._address, options)
        return grpc.secure_channel(self._address, for_channel(self._credentials), options)
