"""The server of a federation."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import TracebackType
from typing import Any

import grpc

from fedcontract.audit.policy import Policy
from fedcontract.data.schema import Schema
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy import protocol
from fedcontract.deploy.credentials import Credentials, chosen, for_server
from fedcontract.deploy.protocol import Limits
from fedcontract.deploy.serving.authentication import Authenticator
from fedcontract.deploy.serving.relay import Relay
from fedcontract.deploy.serving.service import Service
from fedcontract.deploy.serving.site_pool import SitePool
from fedcontract.deploy.serving.transfers import Transfers
from fedcontract.deploy.standing import AnalystServices
from fedcontract.deploy.status import Status, status_in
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
    ("grpc.http2.lookahead_bytes", protocol.WINDOW_BYTES),
    # And each connection would keep a buffer as large as its largest burst, even while it is idle.
    # grpcio 1.74 does not have this option, and ignores it.
    ("grpc.experimental.tcp_max_read_buffer_size", 2**13),
]

_open: set[Server] = set()


class Server:
    """The server of a federation, which listens for clients as soon as it is made.

    Pass `server.clients` in the place of the clients' data, to a computation or to
    `simulation.train`, and the call runs on them. Use the server in a `with` block, or `close` it.
    With a `work_dir` it is a standing server, which also runs analysts' studies.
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
        schema: Schema | str | os.PathLike[str] | None = None,
        work_dir: str | os.PathLike[str] | None = None,
        policy: Policy | None = None,
    ) -> None:
        credentials, limits = chosen(credentials, insecure), limits or Limits()
        terms = Terms.chosen(quorum, min_clients)
        if not (deadline > 0 and grace >= 0):
            raise ValueError("deadline must be positive, and grace not negative.")
        if not isinstance(policy, Policy | None):
            raise TypeError(f"Expected a Policy but got {policy!r:.100}. Use Policy.from_toml.")
        if policy is not None and work_dir is None:
            raise ValueError("A server's policy is for analysts' contracts, so give a work_dir.")
        self._pool = pool = SitePool(
            credentials=credentials,
            limits=limits,
            policy=policy or Policy(),
            announced=map(closed_body, contracts),
            deadline=deadline,
            grace=grace,
        )
        self._members = pool.members
        self._study = pool.own_study(terms)
        schema = Schema.from_toml(schema) if isinstance(schema, str | os.PathLike) else schema
        self._clients = self._study.clients(schema=schema)
        self._authenticator = authenticator = Authenticator(credentials)
        self._analysts = None
        if work_dir is not None:
            self._analysts = AnalystServices(pool, authenticator, Path(work_dir).absolute())
        self._transfers = transfers = Transfers(pool)
        is_standing = work_dir is not None
        service = Service(pool, authenticator, transfers, self._status, is_standing=is_standing)
        try:
            self._listen(address, credentials, limits, service)
        except BaseException:
            self._stop_studies()
            raise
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
        return self._clients.executor

    @property
    def enrolled(self) -> list[str] | None:
        """The ids of the enrolled sites, or None if the server has no list of them."""
        return self._members.enrolled()

    @functools.cached_property
    def relay(self) -> Relay:
        """What runs calls on single clients, side by side. `fedcontract.flower` is built on it."""
        pool = self._pool
        return Relay(self._clients.executor.gatherer, pool.contracts, pool.limits.max_payload_bytes)

    def wait_for(self, clients: int | Collection[str], timeout: float | None = None) -> list[str]:
        """Wait for a number of clients, or for some by id. It returns the connected ids."""
        if isinstance(clients, str):
            raise TypeError(f"Expected a number or a list of client ids but got {clients!r}.")
        return self._clients.wait_for(clients, timeout)

    def status(self) -> Status:
        """The server's studies and clients, and its counts of calls, bytes and failures."""
        return status_in(self._status())

    def _status(self, context: Any = None) -> pb.Status:
        status = self._pool.status(self._study)
        if self._analysts is not None:
            studies = {x.id: x for x in (*status.studies, *self._analysts.submitted())}
            del status.studies[:]
            status.studies.extend(studies.values())
        status.warnings.extend(self._authenticator.warnings(status, context))
        return status

    def _disown(self) -> None:
        """Mark a forked process's copy as closed, so that its end leaves the server running."""
        self._members.is_closed = True

    def close(self, *, dismiss: bool = True) -> None:
        """Stop. Connected clients end too, or with `dismiss=False` wait for the next server.

        A standing server dismisses nobody, and its submitted studies go on when it starts again.
        """
        if self._members.is_closed:
            return
        self._health.enter_graceful_shutdown()
        self._stop_studies()
        _open.discard(self)
        dismiss = dismiss and self._analysts is None
        for client in self._members.connected() if dismiss else ():
            self._members.tell(client, pb.Notice(dismissal={}))
        self._server.stop(_FAREWELL_SECONDS if dismiss else None).wait()
        self._threads.shutdown()
        self._transfers.close()
        self.executor.close()

    def _stop_studies(self) -> None:
        if self._analysts is not None:  # First, or a closed server would look like their failure.
            self._analysts.close()
        self._members.is_closed = True

    def __enter__(self) -> Server:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        # After an exception the run may be resumed, so its clients should stay.
        self.close(dismiss=kind is None)

    def _listen(
        self, address: str | None, credentials: Credentials | None, limits: Limits, service: Service
    ) -> None:
        # A site needs no health service, so it need not have this package.
        from grpc_health.v1 import health, health_pb2_grpc

        knows_clients = credentials is not None and credentials.is_mutual
        address = address or f"{'[::]' if knows_clients else '127.0.0.1'}:{protocol.DEFAULT_PORT}"
        host, port = protocol.host_and_port(address)
        most, handlers = _THREADS_FOR_A_CLIENT * limits.max_clients + 8, [service.handler()]
        if self._analysts is not None:
            most, handlers = most + self._analysts.most_requests, handlers + self._analysts.handlers
        self._threads = ThreadPoolExecutor(most, thread_name_prefix="fedcontract-server")
        self._server = grpc.server(
            self._threads,
            handlers,
            options=[*protocol.transport_options(limits), *_OPTIONS],
            maximum_concurrent_rpcs=most,
        )
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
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
