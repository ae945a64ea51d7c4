"""Choosing an executor from Flower's backend and resource arguments."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from fedcontract.executors.local import LocalExecutor
from fedcontract.executors.ray.budgets import Budgets
from fedcontract.executors.ray.executor import RayFederatedExecutor
from fedcontract.extras import require
from fedcontract.flower.common.logger import logger
from fedcontract.fusion.cores import usable_cores

_RESOURCE_NAMES = {"num_cpus": "CPU", "num-cpus": "CPU", "num_gpus": "GPU", "num-gpus": "GPU"}


@contextlib.contextmanager
def executor_for(
    backend_name: str | None,
    client_resources: Mapping[str, float] | None,
    ray_init_args: Mapping[str, Any] | None,
    keep_initialised: bool = False,
) -> Iterator[LocalExecutor | RayFederatedExecutor]:
    """Open a local executor, or Ray's if it is named or needed for a GPU or another machine."""
    given = {"num_cpus": 1, **(client_resources or {})}
    budgets = Budgets.of({_RESOURCE_NAMES.get(name, name): n for name, n in given.items()}, None)
    init_args = dict(ray_init_args or {})
    if backend_name is None:
        needs_ray = budgets.client.keys() != {"CPU"} or _has_address(init_args)
        backend_name = "ray" if needs_ray else "local"
    if backend_name not in ("local", "ray"):
        raise ValueError(f'backend_name must be "local" or "ray", but is {backend_name!r}.')
    with contextlib.ExitStack() as stack:
        executor: LocalExecutor | RayFederatedExecutor
        if backend_name == "local":
            executor = _on_this_machine(budgets, init_args, stack)
        else:
            executor = _on_ray(budgets, init_args, keep_initialised, stack)
        stack.callback(executor.close)
        yield executor


@contextlib.contextmanager
def default_variable(name: str, value: str) -> Iterator[None]:
    """Within the block, an environment variable has this value, unless the user has set it."""
    with contextlib.ExitStack() as stack:
        if name not in os.environ:
            os.environ[name] = value
            stack.callback(os.environ.pop, name, None)
        yield


def _has_address(init_args: Mapping[str, Any]) -> bool:
    return init_args.get("address") not in (None, "local")


def _on_this_machine(
    budgets: Budgets, init_args: Mapping[str, Any], stack: contextlib.ExitStack
) -> LocalExecutor:
    cores = init_args.get("num_cpus") or usable_cores()
    workers = budgets.lay_out({"here": {"CPU": cores}}).workers["here"]
    # A worker has one thread, unless this variable says otherwise when it starts.
    if (threads := int(budgets.client["CPU"])) > 1:
        stack.enter_context(default_variable("OMP_NUM_THREADS", str(threads)))
    return LocalExecutor(workers=workers)


def _on_ray(
    budgets: Budgets, init_args: Mapping[str, Any], keep: bool, stack: contextlib.ExitStack
) -> RayFederatedExecutor:
    try:
        ray = require("ray", "ray")
    except ImportError as error:
        raise ImportError(
            f"{error}\n  Without backend_name, an address in ray_init_args, or any resource but "
            "num_cpus, clients run in this machine's processes and need no Ray."
        ) from error.__cause__
    if not ray.is_initialized() and _has_address(init_args):
        ray.init(**init_args)
        if not keep:
            stack.callback(ray.shutdown)
    elif init_args and not ray.is_initialized():
        # The executor starts a Ray that stays on loopback and calls no one, which these could undo.
        logger.warning("ray_init_args has no address, so it is not used. Call ray.init yourself.")
    return RayFederatedExecutor(client_resources=budgets.client)
