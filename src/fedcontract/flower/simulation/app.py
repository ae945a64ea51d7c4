"""A run on virtual clients."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from fedcontract.executors.lending import LendsWorkers
from fedcontract.flower.clientapp import ClientApp
from fedcontract.flower.clientapp.classic import ClientFn, takes_cid
from fedcontract.flower.common.logger import showing_progress
from fedcontract.flower.common.typing import Config
from fedcontract.flower.server.client_manager import ClientManager
from fedcontract.flower.server.history import History
from fedcontract.flower.server.registration import registering
from fedcontract.flower.server.server import Server, assemble, run
from fedcontract.flower.server.server_app import ServerApp, run_app
from fedcontract.flower.server.server_config import ServerConfig
from fedcontract.flower.server.strategy import Strategy
from fedcontract.flower.simulation.backends import executor_for
from fedcontract.flower.simulation.virtual import VirtualFleet


def start_simulation(
    *,
    client_fn: ClientFn,
    num_clients: int,
    clients_ids: None = None,
    client_resources: Mapping[str, float] | None = None,
    server: Server | None = None,
    config: ServerConfig | None = None,
    strategy: Strategy | None = None,
    client_manager: ClientManager | None = None,
    ray_init_args: Mapping[str, Any] | None = None,
    keep_initialised: bool | None = False,
    actor_type: None = None,
    actor_kwargs: Mapping[str, Any] | None = None,
    actor_scheduling: str = "DEFAULT",
    backend_name: str | None = None,
) -> History:
    """Run the rounds on `num_clients` clients, which `client_fn` makes as they are needed.

    As many run at once as `client_resources` allows, by default one for each core. They run in this
    machine's processes, or on Ray if `backend_name` is `"ray"`, if they need anything but
    `num_cpus`, or if `ray_init_args` has an address.
    """
    if clients_ids is not None:
        raise ValueError("clients_ids is not offered. Clients are numbered from 0 to num_clients.")
    if actor_type is not None or actor_kwargs or actor_scheduling != "DEFAULT":
        raise ValueError("Ray's actors cannot be customised. Do their set-up in client_fn.")
    takes_cid(client_fn)
    app = ClientApp(client_fn)
    server, config = assemble(server, config, strategy, client_manager)
    backend = executor_for(backend_name, client_resources, ray_init_args, bool(keep_initialised))
    # Here, Flower gives the numbers in a `node_config` as text.
    opening = _fleet_on(backend, lambda: app, _checked(num_clients), {}, str)
    with opening as fleet, registering(fleet, server.client_manager()):
        return run(server, config, fleet)


def run_simulation(
    server_app: ServerApp,
    client_app: ClientApp,
    num_supernodes: int,
    backend_name: str | None = None,
    backend_config: Mapping[str, Any] | None = None,
    enable_tf_gpu_growth: bool = False,
    verbose_logging: bool = False,
    *,
    run_config: Config | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    allow_changes: Collection[str] = (),
) -> History | None:
    """Run a `ServerApp` and a `ClientApp` on virtual nodes. A classic app returns its `History`.

    `run_config` is put in each `Context`. Of `backend_config`, only `"client_resources"` and
    `"init_args"` are read. With a `checkpoint_dir`, each round is saved, and a run carries on from
    the last one there if its settings are the same, but for those named in `allow_changes`.
    """
    if enable_tf_gpu_growth:
        raise ValueError("enable_tf_gpu_growth is not offered. Set TF_FORCE_GPU_ALLOW_GROWTH=true.")
    if not isinstance(client_app, ClientApp):
        raise TypeError(f"Expected a ClientApp but got {type(client_app).__name__}.")
    options = _underscored(backend_config)
    return simulate(
        lambda: server_app,
        lambda: client_app,
        num_supernodes,
        run_config=run_config,
        backend_name=backend_name,
        client_resources=options.get("client_resources"),
        ray_init_args=_underscored(options.get("init_args")),
        checkpoint_dir=checkpoint_dir,
        allow_changes=allow_changes,
    )


def simulate(
    load_server_app: Callable[[], ServerApp],
    load_client_app: Callable[[], ClientApp],
    num_nodes: int,
    *,
    run_config: Config | None = None,
    backend_name: str | None = None,
    client_resources: Mapping[str, float] | None = None,
    ray_init_args: Mapping[str, Any] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    allow_changes: Collection[str] = (),
    warm_up: bool = False,
) -> History | None:
    """Like `run_simulation`, but each worker calls `load_client_app` for itself.

    With `warm_up`, the workers do so while this process loads the server's app.
    """
    shared = dict(run_config or {})
    backend = executor_for(backend_name, client_resources, ray_init_args)
    with _fleet_on(backend, load_client_app, _checked(num_nodes), shared, int) as fleet:
        if warm_up:
            fleet.warm_up()
        resuming: Any = {"checkpoint_dir": checkpoint_dir, "allow_changes": allow_changes}
        return run_app(load_server_app(), fleet, shared, **resuming)


@contextlib.contextmanager
def _fleet_on(
    backend: contextlib.AbstractContextManager[LendsWorkers],
    load_app: Callable[[], ClientApp],
    count: int,
    run_config: Config,
    number_type: type[int | str],
) -> Iterator[VirtualFleet]:
    with showing_progress(), backend as executor:
        fleet = VirtualFleet(executor, load_app, count, run_config, number_type)
        with contextlib.closing(fleet):
            yield fleet


def _underscored(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Flower reads a hyphen in the name of an option as an underscore."""
    return {name.replace("-", "_"): value for name, value in (options or {}).items()}


def _checked(count: int) -> int:
    if operator.index(count) < 1:
        raise ValueError(f"A simulation needs at least 1 client, but has {count}.")
    return operator.index(count)
