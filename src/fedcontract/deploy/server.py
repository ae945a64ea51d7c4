"""The server of a federation."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType

import grpc

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy import protocol
from fedcontract.deploy.authentication import Authenticator
from fedcontract.deploy.contracts import Contracts
from fedcontract.deploy.credentials import Credentials, chosen, for_server
from fedcontract.deploy.executor import DeployedExecutor
from fedcontract.deploy.members import Members
from fedcontract.deploy.protocol import Limits
from fedcontract.deploy.roster import Clients
from fedcontract.deploy.service import Service
from fedcontract.deploy.status import Status, status_in
from fedcontract.deploy.tasks import TaskQueue
from fedcontract.executors.interface import Executor
from fedcontract.executors.remote import Roster
from fedcontract.executors.terms import Terms
from fedcontract.ir import forks
from fedcontract.tracing.computation import Computation, closed_body

_FAREWELL_SECONDS = 2.0
# Each connected client holds a thread, and one more while it fetches or submits.
_THREADS_FOR_A_CLIENT = 3
_OPTIONS = [
    # By default gRPC would share the port with another server, and split the clients.
    ("grpc.so_reuseport", 0),
    # It would also widen each upload's window on a busy server, and hold all that arrives.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2**21),
]

_open: set[Server] = set()


class Server:
    """The server of a federation, which listens for clients as soon as it is made.

    Pass `server.clients` in the place of the clients' data, to a computation or to
    `simulation.train`, and the call runs on them. Use the server in a `with` block, or `close` it.
    `docs/reference/server-and-client.md` describes each argument.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        credentials: Credentials | str | os.PathLike[str] | None = None,
        insecure: bool = False,
        contracts: Iterable[Computation] = (),
        min_clients: int | None = None,
        quorum: float | None = None,
        deadline: float = 3600.0,
        grace: float = 60.0,
        limits: Limits | None = None,
    ) -> None:
        credentials, limits = chosen(credentials, insecure), limits or Limits()
        if quorum is not None and not 0 < quorum <= 1:
            raise ValueError(f"quorum is a share of the cohort, above 0 and up to 1, not {quorum}.")
        if not (deadline > 0 and grace >= 0 and (min_clients is None or min_clients >= 1)):
            raise ValueError("deadline and min_clients must be positive, and grace not negative.")
        known, self._members = Contracts(map(closed_body, contracts)), Members(limits, credentials)
        tasks = TaskQueue(self._members, deadline, grace)
        terms = Terms(quorum=quorum, min_clients=min_clients)
        self._executor = DeployedExecutor(self._members, tasks, known, terms, limits, credentials)
        self._clients = Clients(self._executor, self._members, grace)
        self._service = Service(Authenticator(credentials), self._members, tasks, known, limits)
        self._listen(address, credentials, limits)
        _open.add(self)
        forks.renew_in_child(self, Server._disown)

    @property
    def address(self) -> str:
        """The host and port that the server listens on. For port 0, it has the port chosen."""
        return self._address

    @property
    def clients(self) -> Roster:
        """A live mapping from the id of each connected client to a handle to its data.

        A call on it raises if a client fails or is `absent()`, unless the server has a `quorum`.
        """
        return self._clients

    @property
    def executor(self) -> Executor:
        """The executor that runs a computation on the clients that its arguments name."""
        return self._executor

    def wait_for(self, clients: int | Collection[str], timeout: float | None = None) -> list[str]:
        """Wait for a number of clients, or for some by id. It returns the connected ids."""
        if isinstance(clients, str):
            raise TypeError(f"Expected a number or a list of client ids but got {clients!r}.")
        return self._clients.wait_for(clients, timeout)

    def status(self) -> Status:
        """The server's clients, and its counts of rounds, bytes and failures so far."""
        return status_in(self._service.status())

    def _disown(self) -> None:
        """Mark a forked process's copy as closed, so that its end leaves the server running."""
        self._members.is_closed = True

    def close(self, *, dismiss: bool = True) -> None:
        """Stop. Connected clients end too, or with `dismiss=False` wait for the next server."""
        if self._members.is_closed:
            return
        self._members.is_closed = True
        _open.discard(self)
        for client in self._members.connected() if dismiss else ():
            self._members.tell(client, pb.Notice(dismissal={}))
        self._server.stop(_FAREWELL_SECONDS if dismiss else None).wait()
        self._threads.shutdown()
        self._executor.close()

    def __enter__(self) -> Server:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        # After an exception the run may be resumed, so its clients should stay.
        self.close(dismiss=kind is None)

    def _listen(self, address: str | None, credentials: Credentials | None, limits: Limits) -> None:
        knows_clients = credentials is not None and credentials.is_mutual
        address = address or f"{'[::]' if knows_clients else '127.0.0.1'}:{protocol.DEFAULT_PORT}"
        host, port = protocol.host_and_port(address)
        most = _THREADS_FOR_A_CLIENT * limits.max_clients + 8
        self._threads = ThreadPoolExecutor(most, thread_name_prefix="fedcontract-server")
        self._server = grpc.server(
            self._threads,
            [self._service.handler()],
            options=[*protocol.transport_options(limits), *_OPTIONS],
            maximum_concurrent_rpcs=most,
        )
        tls = None if credentials is None else for_server(credentials)
        try:
            if tls is None:
                port = self._server.add_insecure_port(f"{host}:{port}")
            else:
                port = self._server.add_secure_port(f"{host}:{port}", tls)
        except RuntimeError as error:
            raise OSError(
                f"Cannot listen on {address}: the port is taken, or the host is not this machine."
            ) from error
        self._address = f"{host}:{port}"
        self._server.start()


def _close_all() -> None:
    for server in list(_open):
        server.close(dismiss=False)


# Python waits for the threads that serve connected clients before it runs anything of `atexit`.
with contextlib.suppress(RuntimeError):  # A thread may import this once the main one has ended.
    threading._register_atexit(_close_all)  # type: ignore[attr-defined]
