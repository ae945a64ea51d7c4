"""The actors of one executor, kept in step with the cluster's nodes."""

from __future__ import annotations

import collections
import contextlib
import logging
import math
import os
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import attrs
import psutil
import ray
from ray.exceptions import ActorUnschedulableError, OutOfMemoryError, RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedcontract.executors.ray.actor import Actor
from fedcontract.executors.ray.budgets import Budgets, Layout, Resources
from fedcontract.executors.ray.connection import Connection, Identity, end
from fedcontract.executors.ray.errors import ATTEMPTS, LostError
from fedcontract.executors.workers.processes import repeatable_settings
from fedcontract.executors.workers.reloads import Reloads
from fedcontract.ir.failures import ComputationError
from fedcontract.types.source import explain

POLL_SECONDS = 0.5
_GRACE_SECONDS = 1.0
_TENSORFLOW_THREADS = "TF_NUM_INTRAOP_THREADS"
_NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}

_log = logging.getLogger("fedcontract")
_RemoteActor: Any = ray.remote(Actor)


@attrs.define(eq=False)
class Member:
    """An actor of the pool. `starting` is its first call, until that has been answered."""

    handle: Any
    node: str
    starting: Any
    identity: Identity | None = None
    is_lost: bool = False


class Pool:
    """A server, and as many workers as the budgets allow. One thread uses it at a time.

    Each actor is tied to a node and never restarted: Ray would wait for ever for room to do so.
    """

    def __init__(self, budgets: Budgets, start_timeout: float) -> None:
        self._budgets, self._start_timeout = budgets, start_timeout
        self._connection = Connection()
        self._server: Member | None = None
        self._workers: list[Member] = []
        self._failed_starts: dict[str, list[str]] = collections.defaultdict(list)
        self._paths = _current_paths()
        self._reloads = Reloads()
        self._next_resize = -math.inf
        self.is_closing = False
        try:
            self._layout()
        except BaseException:
            self._connection.close()
            raise

    @property
    def is_on_this_machine(self) -> bool:
        """Whether an executor started this Ray, so that it has no other machine."""
        return self._connection.is_own

    def check_open(self) -> None:
        """Raise unless the pool can still be used."""
        if self.is_closing:
            raise RuntimeError(explain("This RayFederatedExecutor is closed.", "Make a new one."))
        if not self._connection.is_live:
            problem = "Ray was shut down while this RayFederatedExecutor was open."
            raise RuntimeError(explain(problem, "Make a new one."))

    def ask_server(self, method: str, *arguments: Any) -> Any:
        """The result of a method of the server's actor, which is started if there is none."""
        self._update_paths()
        server = self._started_server()
        call = getattr(server.handle, method).remote(*arguments)
        with self.dropping_on_interrupt([server]):
            while not ray.wait([call], timeout=POLL_SECONDS)[0]:
                self.check_open()
        return self.answer(server, call)

    def answer(self, member: Member, call: Any) -> Any:
        """The result of a finished call. An actor that died is dropped, with a `LostError`."""
        try:
            return ray.get(call)
        except RayTaskError as error:
            is_ours = isinstance(error.cause, ComputationError | LostError | TypeError)
            problem = error.cause if is_ours else error
        except (RayActorError, ActorUnschedulableError, OutOfMemoryError) as error:
            self.drop(member)
            problem = LostError(str(error))
        raise problem

    def resize_if_due(self) -> bool:
        """Resize the pool if an actor was lost or some time has passed, and say whether it did."""
        self._update_paths()
        if is_due := time.monotonic() >= self._next_resize:
            self._resize()
        return is_due

    @property
    def size(self) -> int:
        """The number of workers, with those that are still starting."""
        return len(self._workers)

    def starting(self) -> list[Any]:
        """The first calls of the workers that have yet to answer."""
        return [worker.starting for worker in self._workers if worker.starting is not None]

    def ready_workers(self) -> list[Member]:
        """The workers that have started, oldest first. If there is none, this waits for one."""
        deadline, patience = time.monotonic() + self._start_timeout, 0.0
        while True:
            self._note_started(self._workers, patience)
            if ready := [worker for worker in self._workers if worker.starting is None]:
                return ready
            self._check_deadline(deadline, f"a client's {self._budgets.client}")
            self._resize()
            patience = POLL_SECONDS

    def drop_outdated(self) -> None:
        """End every actor if a module has been loaded again."""
        for member in self._members() if self._reloads.have_happened() else ():
            self.drop(member)

    def drop_the_dead(self) -> None:
        """Drop the workers that died while they were idle."""
        started = [worker for worker in self._workers if worker.starting is None]
        for worker, call in [(worker, worker.handle.ping.remote()) for worker in started]:
            with contextlib.suppress(LostError):
                self.answer(worker, call)

    @contextlib.contextmanager
    def dropping_on_interrupt(self, busy: Collection[Member]) -> Iterator[None]:
        """After Ctrl-C, end the busy actors: the next call must not wait for their work."""
        try:
            yield
        except KeyboardInterrupt:
            for member in list(busy):
                self.drop(member)
            raise

    def close(self) -> None:
        """End every actor, and wait until Ray has seen them die."""
        self.is_closing = True
        if self._connection.is_live:
            members = self._members()
            nearby = [process for x in members if x.identity for process in x.identity.here()]
            for member in members:
                self.drop(member)
            self._await_deaths(members)
            # Ray reports a death before the process has heard of it, and would call a kill a crash.
            end(psutil.wait_procs(nearby, timeout=_GRACE_SECONDS)[1])
        self._connection.close()

    def _await_deaths(self, members: list[Member]) -> None:
        deadline = time.monotonic() + self._start_timeout
        for member in members:
            with contextlib.suppress(ray.exceptions.RayError):
                while (left := deadline - time.monotonic()) > 0:
                    ray.get(member.handle.ping.remote(), timeout=left)

    def _members(self) -> list[Member]:
        return [*self._workers, *filter(None, [self._server])]

    def _resize(self) -> None:
        """Start workers where there is room, as on a new node, and drop those that have none."""
        layout = self._layout()
        if self._server is not None and self._server.node != layout.server:
            self.drop(self._server)  # Its node is gone, or is now the only one that fits a client.
        self._started_server()
        self._fit(layout, grow=True)
        self._next_resize = time.monotonic() + POLL_SECONDS

    def _layout(self) -> Layout:
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        broken = [node for node in nodes if len(self._failed_starts.get(node, ())) >= ATTEMPTS]
        usable = {node: total for node, total in nodes.items() if node not in broken}
        home = self._server.node if self._server else ray.get_runtime_context().get_node_id()
        try:
            return self._budgets.lay_out(usable, home)
        except ValueError:
            if not broken:
                raise
        reason = self._failed_starts[broken[0]][-1]
        self._failed_starts.clear()
        way_out = "Each node needs the driver's versions of Python, Ray and fedcontract."
        raise RuntimeError(explain(f"Ray's actors fail as they start: {reason}", way_out))

    def _fit(self, layout: Layout, *, grow: bool) -> None:
        room = collections.Counter(layout.workers)
        for worker in list(self._workers):
            room[worker.node] -= 1
            if room[worker.node] < 0:
                self.drop(worker)
        if grow:
            self._workers += [self._start(self._budgets.client, node) for node in room.elements()]

    def _started_server(self) -> Member:
        deadline = time.monotonic() + self._start_timeout
        while self._server is None or self._server.starting is not None:
            self._check_deadline(deadline, f"the server's {self._budgets.server}")
            if self._server is None:
                layout = self._layout()
                self._fit(layout, grow=False)
                self._server = self._start(self._budgets.server, layout.server)
            self._note_started([self._server], POLL_SECONDS)
        return self._server

    def _start(self, budget: Resources, node: str) -> Member:
        custom = dict(budget)
        handle = _RemoteActor.options(
            num_cpus=custom.pop("CPU", 0),
            num_gpus=custom.pop("GPU", 0),
            memory=custom.pop("memory", None),
            resources=custom,
            runtime_env={"env_vars": _settings(budget)},
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        ).remote()
        # TensorFlow takes all of every GPU that it sees, unless it is told otherwise.
        gpus = {"TF_FORCE_GPU_ALLOW_GROWTH": "true"} if "GPU" in budget else _NO_GPU
        variables = {**self._connection.displaced_variables, **gpus}
        return Member(handle, node, handle.configure.remote(*self._paths, variables))

    def _note_started(self, members: list[Member], patience: float) -> None:
        """Note which of these actors have started, and which have failed to."""
        calls = {member.starting: member for member in members if member.starting is not None}
        if not calls:
            return
        ray.wait(list(calls), timeout=patience)
        for call in ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]:
            member = calls[call]
            try:
                member.identity = self.answer(member, call)
            except LostError as error:
                _log.warning("A Ray actor failed to start on node %s: %s", member.node, error)
                self._failed_starts[member.node].append(str(error))
            else:
                member.starting = None
                self._failed_starts.pop(member.node, None)

    def _check_deadline(self, deadline: float, budget: str) -> None:
        self.check_open()
        if time.monotonic() > deadline:
            problem = f"No Ray actor with {budget} started in {self._start_timeout:g} seconds."
            way_out = "Close what holds the cluster's resources, or raise start_timeout."
            raise TimeoutError(explain(problem, way_out))

    def drop(self, member: Member) -> None:
        """End an actor, and take it out of the pool."""
        if member.is_lost:
            return
        member.is_lost, self._next_resize = True, -math.inf
        ray.kill(member.handle)
        if member is self._server:
            self._server = None
        else:
            self._workers.remove(member)

    def _update_paths(self) -> None:
        if (now := _current_paths()) != self._paths:
            self._paths = now
            for member in self._members():
                member.handle.configure.remote(*now, variables={})


def _current_paths() -> tuple[str, list[str]]:
    """The driver's working folder and import path."""
    return str(Path.cwd()), list(sys.path)


def _settings(budget: Resources) -> dict[str, str]:
    """The variables that an actor's process starts with."""
    settings = repeatable_settings(threads=max(1, int(budget.get("CPU", 1))))
    # A convolution's last bits depend on this number, which the local executor leaves alone.
    if _TENSORFLOW_THREADS not in os.environ:
        del settings[_TENSORFLOW_THREADS]
    return settings
