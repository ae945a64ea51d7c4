"""Joining the user's Ray, or starting one that stays on this machine."""

from __future__ import annotations

import atexit
import contextlib
import gc
import logging
import os
import shutil
import site
import socket
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar

import attrs
import psutil
import ray
from ray._private import ray_constants, services
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from fedcontract.ir import forks

_EXIT_SECONDS = 10


@attrs.frozen
class Identity:
    """Identifies a process across machines, and tells it from a later one with the same id."""

    host: str
    pid: int
    started: float

    @classmethod
    def of(cls, pid: int) -> Identity:
        """The identity of a process on this machine."""
        return cls(socket.gethostname(), pid, psutil.Process(pid).create_time())

    def here(self) -> list[psutil.Process]:
        """The process and its descendants, if it still runs on this machine."""
        with contextlib.suppress(psutil.Error):
            if self == Identity.of(self.pid):
                return _with_descendants([psutil.Process(self.pid)])
        return []


class Connection:
    """One executor's use of Ray. The last to close shuts Ray down if an executor started it."""

    _lock: ClassVar[threading.Lock] = threading.Lock()
    _open: ClassVar[weakref.WeakSet[Connection]] = weakref.WeakSet()
    _began: ClassVar[tuple[str, str] | None] = None
    _pid: ClassVar[int | None] = None
    _processes: ClassVar[list[psutil.Process]] = []
    _variables: ClassVar[dict[str, str | None]] = {}

    def __init__(self) -> None:
        forks.check_runtime("ray")
        # Some of Ray's threads outlast its shutdown.
        Connection._pid = Connection._pid or os.getpid()
        forks.check_process(Connection._pid, "a connection to Ray")
        with self._lock:
            if not ray.is_initialized():
                self._begin()
            self._job = _current_job()
            self._open.add(self)
        # At its exit, a forked process would end this one's connection.
        forks.renew_in_child(self, lambda _: atexit.unregister(ray.shutdown))

    @property
    def is_live(self) -> bool:
        """Whether the same Ray still runs. A call to one that has ended would start another."""
        return self._job == _current_job()

    @property
    def is_own(self) -> bool:
        """Whether an executor started this Ray on this machine."""
        return self._job == self._began and bool(self._processes)

    @property
    def displaced_variables(self) -> Mapping[str, str | None]:
        """The user's values of the variables changed to start Ray, for its workers to restore."""
        return self._variables if self._job == self._began else {}

    def close(self) -> None:
        """Leave Ray, and wait for its processes to end if an executor started them."""
        with self._lock:
            self._open.discard(self)
            is_shared = any(other._job == self._job for other in self._open)
            if self.is_live and self._job == self._began and not is_shared:
                processes = _with_descendants(self._processes)
                ray.shutdown()
                end(processes)
                _forget_token()
                _collect_clients()

    @classmethod
    def _begin(cls) -> None:
        cls._processes, cls._variables = [], {}
        _forget_token()
        if address := os.environ.get("RAY_ADDRESS") or services.find_bootstrap_address(None):
            ray.init(address=address, logging_level=logging.WARNING)
        else:
            earlier = set(psutil.Process().children())
            with _loopback_settings() as cls._variables:
                ray.init(
                    address="local",
                    _node_ip_address="127.0.0.1",
                    include_dashboard=False,
                    resources={"TPU": 0},  # Counting them would ask a cloud's metadata service.
                    logging_level=logging.WARNING,
                )
            session = ray.get_runtime_context().gcs_address.rpartition(":")[2]
            cls._processes = [
                child
                for child in psutil.Process().children()
                if child not in earlier and _is_rays(child, session)
            ]
        cls._began = _current_job()
        _collect_clients()


def end(processes: list[psutil.Process]) -> None:
    """Kill the processes that still run, and wait until they are gone."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=_EXIT_SECONDS)


def set_variables(variables: Mapping[str, str | None]) -> None:
    """Set environment variables, and delete those whose value is None."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _forget_token() -> None:
    """Clear Ray's cached token, since each Ray that is started here has a new one."""
    AuthenticationTokenLoader.instance().reset_cache()


def _collect_clients() -> None:
    """Free the gRPC clients that Ray leaves in cycles. Freeing one in a forked process crashes."""
    gc.collect()


def _remove(folder: str, owner: int) -> None:
    if owner == os.getpid():
        shutil.rmtree(folder, ignore_errors=True)


def _current_job() -> tuple[str, str] | None:
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _is_rays(process: psutil.Process, port: str) -> bool:
    """Whether a child process is Ray's, which shows in the cluster's port in its command line."""
    try:
        return any(word.endswith((f":{port}", f"port={port}")) for word in process.cmdline())
    except psutil.Error:
        return False


def _with_descendants(processes: list[psutil.Process]) -> list[psutil.Process]:
    found = list(processes)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += process.children(recursive=True)
    return found


@contextlib.contextmanager
def _loopback_settings() -> Iterator[dict[str, str | None]]:
    """Within the block, a new Ray listens only on loopback and makes no outside calls."""
    # Ray probes the clouds' metadata addresses unless the home folder has this file.
    home = tempfile.mkdtemp(prefix="fedcontract-ray-")
    atexit.register(_remove, home, os.getpid())
    Path(home, "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
    homes = {"HOME": home, "USERPROFILE": home}
    settings = {
        **homes,
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    earlier, allows_cluster = dict(os.environ), ray_constants.ENABLE_RAY_CLUSTER
    try:
        os.environ.update(settings)
        ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read the last of these on its import.
        yield {name: earlier.get(name) for name in homes}
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = allows_cluster
        # Ray sets variables too as it starts, which a later Ray must not inherit.
        set_variables(dict.fromkeys(os.environ) | earlier)
