"""The server's half of an app, of either API."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

from fedcontract.flower.app import Context
from fedcontract.flower.app.constant import SERVER_NODE_ID
from fedcontract.flower.app.lifespan import Lifespan, within
from fedcontract.flower.checkpoints.folder import RunFolder
from fedcontract.flower.common.logger import showing_progress
from fedcontract.flower.common.typing import Config
from fedcontract.flower.fleet import Fleet
from fedcontract.flower.fleet_grid import FleetGrid
from fedcontract.flower.grid import Grid
from fedcontract.flower.server.client_manager import ClientManager
from fedcontract.flower.server.history import History
from fedcontract.flower.server.registration import registering
from fedcontract.flower.server.server import Server, assemble, run
from fedcontract.flower.server.server_config import ServerConfig
from fedcontract.flower.server.strategy import Strategy

_Main = TypeVar("_Main", bound=Callable[[Grid, Context], object])
_Lifespan = TypeVar("_Lifespan", bound=Lifespan)


@dataclass
class ServerAppComponents:
    """What a `server_fn` returns. Each part has the default that it has in `start_server`."""

    server: Server | None = None
    config: ServerConfig | None = None
    strategy: Strategy | None = None
    client_manager: ClientManager | None = None


class ServerApp:
    """Runs the function that `main` registers, or else the classic rounds.

    The classic rounds are described by a `server_fn`, or by the parts that one would return.
    """

    def __init__(
        self,
        server: Server | None = None,
        config: ServerConfig | None = None,
        strategy: Strategy | None = None,
        client_manager: ClientManager | None = None,
        server_fn: Callable[[Context], ServerAppComponents] | None = None,
    ) -> None:
        given = ServerAppComponents(server, config, strategy, client_manager)
        has_parts = given != ServerAppComponents()
        if server_fn is not None and has_parts:
            raise ValueError("Give a ServerApp either a server_fn or its parts, and not both.")
        self.server_fn = server_fn or (lambda context: given)
        self._is_classic = has_parts or server_fn is not None
        self._main: Callable[[Grid, Context], object] | None = None
        self._lifespan: Lifespan | None = None

    def __call__(self, grid: Grid, context: Context) -> History | None:
        """Run the app. The classic rounds return their `History`."""
        with within(self._lifespan, context):
            if self._main is None:
                return self._run_classic(grid, context)
            self._main(grid, context)
        return None

    def main(self) -> Callable[[_Main], _Main]:
        """A decorator that registers the app's function of `(grid, context)`."""

        def register(function: _Main) -> _Main:
            if self._is_classic:
                raise ValueError("A ServerApp with a server_fn or a strategy can have no main.")
            self._main = function
            return function

        return register

    def lifespan(self) -> Callable[[_Lifespan], _Lifespan]:
        """A decorator that registers a generator of `(context)`, which yields once for the run."""

        def register(function: _Lifespan) -> _Lifespan:
            self._lifespan = function
            return function

        return register

    def _run_classic(self, grid: Grid, context: Context) -> History:
        if not isinstance(grid, FleetGrid):
            raise TypeError("A ServerApp without a main function needs the grid of a real run.")
        made = self.server_fn(context)
        if not isinstance(made, ServerAppComponents):
            raise TypeError(f"Expected ServerAppComponents from server_fn but got {made!r:.100}.")
        server, config = assemble(made.server, made.config, made.strategy, made.client_manager)
        del made
        if grid.checkpoint_dir is not None:
            config = dataclasses.replace(config, checkpoint_dir=grid.checkpoint_dir)
        if grid.allow_changes:
            changes = [*config.allow_changes, *grid.allow_changes]
            config = dataclasses.replace(config, allow_changes=changes)
        with registering(grid.fleet, server.client_manager()):
            return run(server, config, grid.fleet)


def run_app(
    server_app: ServerApp,
    fleet: Fleet,
    run_config: Config,
    *,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    allow_changes: Collection[str] = (),
) -> History | None:
    """Run a `ServerApp` on a fleet's nodes."""
    if not isinstance(server_app, ServerApp):
        raise TypeError(f"Expected a ServerApp but got {type(server_app).__name__}.")
    context = Context(fleet.run_id, SERVER_NODE_ID, {}, run_config=dict(run_config))
    grid = FleetGrid(fleet, checkpoint_dir, allow_changes)
    if server_app._main is not None and checkpoint_dir is not None:
        grid.checkpoints = RunFolder(checkpoint_dir, fleet, context, allow_changes)
    saving = grid.checkpoints.opened() if grid.checkpoints else contextlib.nullcontext()
    with showing_progress(), saving, grid.training.watched():
        history = server_app(grid, context)
        grid.note_unpulled()
    return history
