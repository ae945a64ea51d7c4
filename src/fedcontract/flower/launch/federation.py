"""The nodes of a simulation: how many there are, what each may use, and where they run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from fedcontract.flower.app import UserConfig
from fedcontract.flower.common.config import flatten_dict
from fedcontract.flower.launch.overrides import overridden, read
from fedcontract.fusion.cores import usable_cores
from fedcontract.toml_files import refuse_unknown

NODES, BACKEND = "num-supernodes", "backend"
CPUS, GPUS = "client-resources-num-cpus", "client-resources-num-gpus"
# Flower's keys. It gives a node 2 CPUs, which halves the number that run at once.
_DEFAULTS: UserConfig = {
    NODES: 2,
    CPUS: 1,
    GPUS: 0,
    BACKEND: "",
    "init-args-num-cpus": 0,
    "init-args-num-gpus": 0,
    "init-args-logging-level": "WARNING",
    "init-args-log-to-driver": True,
    "verbose": False,
}
_TABLE = "[tool.flwr.federations]"


@attrs.frozen
class Federation:
    """The settings of a simulation, with resources and Ray's arguments as `run_simulation` has."""

    num_nodes: int
    backend_name: str | None
    client_resources: Mapping[str, float]
    init_args: Mapping[str, Any]
    is_verbose: bool

    @classmethod
    def of(
        cls,
        table: Mapping[str, Any],
        name: str | None = None,
        overrides: Iterable[str] = (),
        flags: UserConfig | None = None,
        ray_address: str | None = None,
    ) -> Federation:
        """Take a federation from the folder's table, then `--federation-config`, then flags."""
        given = _respelled(read(overrides)) | (flags or {})
        chosen: dict[str, Any] = overridden(_listed(table, name, NODES in given), given)
        if not isinstance(chosen[NODES], int) or chosen[NODES] < 1:
            raise ValueError(f"{NODES} must be a whole number from 1 up, but is {chosen[NODES]}.")
        for key, value in chosen.items():
            if key.endswith("pus") and not 0 <= value < math.inf:
                raise ValueError(f"{key} must be a number from 0 up, but is {value}.")
        if chosen[BACKEND] not in ("", "local", "ray"):
            raise ValueError(f"The backend must be local or ray, but is {chosen[BACKEND]!r:.100}.")
        if chosen[BACKEND] == "local" and (ray_address or chosen[GPUS]):
            raise ValueError("The local backend shares out no GPUs, and has no Ray address.")
        # A cluster knows its own size, and only Ray has a log to set up.
        keys = ("logging-level", "log-to-driver") if ray_address else ("num-cpus", "num-gpus")
        init_args = {key.replace("-", "_"): chosen[f"init-args-{key}"] for key in keys}
        init_args = {key: x for key, x in init_args.items() if x or ray_address}
        if ray_address:
            init_args["address"] = ray_address
        elif chosen[CPUS] > (cores := init_args.get("num_cpus") or usable_cores()):
            raise ValueError(
                f"Each node asks for {chosen[CPUS]:g} CPUs, and there are {cores:g}. "
                "Add --client-cpus 1 to run it here, or give a cluster's --ray-address."
            )
        resources = {"num_cpus": chosen[CPUS], "num_gpus": chosen[GPUS]}
        return cls(chosen[NODES], chosen[BACKEND] or None, resources, init_args, chosen["verbose"])


def _listed(table: Mapping[str, Any], name: str | None, has_nodes: bool) -> UserConfig:
    """The settings of the named federation in the older table, or of its default."""
    named = {key: value for key, value in table.items() if isinstance(value, dict)}
    chosen = str(table.get("default", "local")) if name is None else name
    if chosen == "local" and chosen not in named:  # Flower's own name for a simulation.
        return _DEFAULTS
    try:
        if not named:
            raise ValueError(f"There is no federation {chosen!r:.100}. Give --nodes in its place.")
        refuse_unknown([chosen], named, "federation")
        if "address" not in named[chosen]:
            options = {"options": named[chosen].get("options", {})}
            return overridden(_DEFAULTS, _respelled(flatten_dict(options)))
    except ValueError as error:
        raise ValueError(f"In {_TABLE} of pyproject.toml: {error}") from error
    if name is None and has_nodes:
        return _DEFAULTS
    raise ValueError(
        f"The federation {chosen} has an address, so its nodes are real sites. Run the app on them "
        "with `fedcontract flower serve`, or simulate it with --nodes and no federation's name."
    )


def _respelled(settings: UserConfig) -> UserConfig:
    """Settings by today's keys, from such older ones as `options.backend.init-args.num-cpus`."""

    def spelled(key: str) -> str:
        key = key.removeprefix("options.").removeprefix("backend.")
        return BACKEND if key == "name" else key.replace(".", "-").replace("_", "-")

    return {spelled(key): value for key, value in settings.items()}
