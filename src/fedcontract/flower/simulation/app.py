"""A run on virtual clients."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Mapping
from typing import Any

from fedcontract.flower.client.client_app import ClientApp, ClientFn, takes_cid
from fedcontract.flower.common.context import Context
from fedcontract.flower.common.logger import showing_progress
from fedcontract.flower.common.typing import Config
from fedcontract.flower.server.client_manager import ClientManager
from fedcontract.flower.server.history import History
from fedcontract.flower.server.registration import registering
from fedcontract.flower.server.server import Server, assemble, run
from fedcontract.flower.server.server_app import ServerApp, ServerAppComponents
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
    count, parts = _checked(num_clients), assemble(server, config, strategy, client_manager)
    backend = executor_for(backend_name, client_resources, ray_init_args, bool(keep_initialised))
    with showing_progress(), backend as executor:
        # Here, Flower gives the numbers in a `node_config` as text.
        return _simulate(*parts, VirtualFleet(executor, lambda: app, count, {}, str))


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
) -> History:
    """Run a `ServerApp` and a `ClientApp` on virtual clients, as `start_simulation` does.

    `run_config` is put in each `Context`. Of `backend_config`, only `"client_resources"` and
    `"init_args"` are read.
    """
    if enable_tf_gpu_growth:
        raise ValueError("enable_tf_gpu_growth is not offered. Set TF_FORCE_GPU_ALLOW_GROWTH=true.")
    if client_app.client_fn is None:
        raise ValueError("The ClientApp has no client_fn.")
    count, shared, options = _checked(num_supernodes), dict(run_config or {}), backend_config or {}
    made = server_app.server_fn(Context(run_config=dict(shared)))
    if not isinstance(made, ServerAppComponents):
        raise TypeError(f"Expected ServerAppComponents from server_fn but got {made!r:.100}.")
    parts = assemble(made.server, made.config, made.strategy, made.client_manager)
    backend = executor_for(backend_name, options.get("client_resources"), options.get("init_args"))
    with showing_progress(), backend as executor:
        return _simulate(*parts, VirtualFleet(executor, lambda: client_app, count, shared))


def _simulate(server: Server, config: ServerConfig, fleet: VirtualFleet) -> History:
    with contextlib.closing(fleet), registering(fleet, server.client_manager()):
        return run(server, config, fleet)


def _checked(count: int) -> int:
    if operator.index(count) < 1:
        raise ValueError(f"A simulation needs at least 1 client, but has {count}.")
    return operator.index(count)
