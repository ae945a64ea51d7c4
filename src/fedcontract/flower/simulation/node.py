"""What a worker does for one call of a virtual node."""

from __future__ import annotations

import gc
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from fedcontract.executors.workers.worker import is_worker
from fedcontract.flower.app import Context
from fedcontract.flower.client.node import answer
from fedcontract.flower.clientapp import ClientApp
from fedcontract.flower.common.typing import Config
from fedcontract.flower.failures import ClientFailure, LoadError
from fedcontract.flower.simulation import parcels
from fedcontract.flower.simulation.parcels import Label
from fedcontract.flower.wire.state import decode_state, encode_state
from fedcontract.safe_files import DiskError
from fedcontract.simulation.history import Failure

# An import makes hundreds of thousands of objects, and next to no garbage.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


class Task(NamedTuple):
    """A call as a worker gets it. `context` has the ids and the `node_config` of its `Context`."""

    node: str
    method: str
    server_round: int
    timeout: float | None
    context: dict[str, Any]
    folder: str
    envelope: Label
    state: Label


def run(
    load_app: Callable[[], ClientApp], run_config: Config, task: Task | None
) -> tuple[Label, Label] | Failure | DiskError | None:
    """The node's reply and its new state, or its failure. Without a task, it only loads the app."""
    try:
        if task is None:
            _warm_up(load_app)
            return None
        return _answer(_loaded(load_app), run_config, task)
    except DiskError as error:  # It ends the run: leaving the node out would give another model.
        return error
    except BaseException as error:  # Such as `SystemExit`. A worker gets no Ctrl-C.
        return task and ClientFailure.of(task.node, task.server_round, error).record


def _loaded(load_app: Callable[[], ClientApp]) -> ClientApp:
    try:
        return load_app()
    except Exception as error:
        raise LoadError(f"{type(error).__name__}: {error}") from error


def _warm_up(load_app: Callable[[], ClientApp]) -> None:
    """Import the app. Its framework's objects stay for good, so no later collection visits them."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        load_app()
    finally:
        gc.set_threshold(*thresholds)
    if is_worker():  # Any other process is the user's.
        gc.collect()
        gc.freeze()


def _answer(app: ClientApp, run_config: Config, task: Task) -> tuple[Label, Label]:
    started, state = time.monotonic(), decode_state(parcels.fetched(task.folder, task.state))
    context = Context(**task.context, state=state, run_config=dict(run_config))
    instruction = parcels.fetched(task.folder, task.envelope)
    reply = answer(app, task.method, instruction, context, task.server_round)
    if (seconds := time.monotonic() - started) > (timeout := task.timeout or math.inf):
        raise TimeoutError(f"It took {seconds:.1f} s, and the timeout is {timeout:g} s.")
    new_state = encode_state(context.state, "context.state")
    return parcels.sent(task.folder, reply), parcels.sent(task.folder, new_state)
