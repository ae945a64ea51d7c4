"""A simulation of an app's folder."""

from __future__ import annotations

import functools
import platform
from collections.abc import Callable, Collection
from pathlib import Path

from fedcontract.flower.app import UserConfig
from fedcontract.flower.clientapp import ClientApp
from fedcontract.flower.launch.federation import Federation
from fedcontract.flower.launch.folder import AppFolder
from fedcontract.flower.server import ServerApp
from fedcontract.flower.simulation.app import simulate
from fedcontract.flower.simulation.backends import default_variable

# OpenMP reads this when the app imports its framework. The server's idle threads would otherwise
# spin on the cores that the nodes need.
_NO_SPINNING = "OMP_WAIT_POLICY", "PASSIVE"


def simulate_folder(
    folder: AppFolder,
    run_config: UserConfig,
    federation: Federation,
    checkpoint_dir: Path | None = None,
    allow_changes: Collection[str] = (),
) -> None:
    """Run an app on virtual nodes. Afterwards `import flwr` means what it did before."""

    def load_server_app() -> ServerApp:
        app = folder.load_server_app()
        folder.load_client_app()  # A fault in it is then one error, and not one for each node.
        return app

    load_client_app: Callable[[], ClientApp] = folder.load_client_app
    if "address" in federation.init_args:
        load_client_app = functools.partial(_from_copy, folder, folder.code_digest())
    with folder.imported(), default_variable(*_NO_SPINNING):
        simulate(
            load_server_app,
            load_client_app,
            federation.num_nodes,
            run_config=run_config,
            backend_name=federation.backend_name,
            client_resources=federation.client_resources,
            ray_init_args=federation.init_args,
            checkpoint_dir=checkpoint_dir,
            allow_changes=allow_changes,
            warm_up=True,
        )


def _from_copy(folder: AppFolder, code: str) -> ClientApp:
    """The `ClientApp` on a cluster's machine, whose copy of the folder must have the same code."""
    if not _has_code(folder.path, code):
        fault = "has other code in" if folder.path.is_dir() else "does not have"
        raise ImportError(
            f"The machine {platform.node()} {fault} {folder.path}. Each machine of a Ray cluster "
            "needs the app's folder at that path: share it, or copy it there."
        )
    return folder.load_client_app()


@functools.cache
def _has_code(path: Path, code: str) -> bool:
    return path.is_dir() and AppFolder.read(path).code_digest() == code
