"""What a worker does for one call of a virtual node."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.flower.app import Context
from fedcontract.flower.blobs import DiskError
from fedcontract.flower.client.node import answer
from fedcontract.flower.clientapp import ClientApp
from fedcontract.flower.common.typing import Config
from fedcontract.flower.failures import ClientFailure, LoadError
from fedcontract.flower.simulation import parcels
from fedcontract.flower.wire.state import decode_state, encode_state
from fedcontract.python.decorator import python_computation
from fedcontract.types.algebra import StructType, TensorType

# A task or its outcome: JSON that labels some envelopes, and their strings that are in no file.
PACKAGE = StructType([TensorType(np.str_), TensorType(np.str_, [None])])
# A task with this method only loads the app.
WARM_UP = "warm_up"


def leaf_of(load_app: Callable[[], ClientApp], run_config: Config) -> Any:
    """The Python leaf that runs a task on the app that `load_app` gives in the worker."""

    def virtual_node(order: bytes, inline: Sequence[bytes]) -> tuple[bytes, list[bytes]]:
        task, strings = json.loads(order), list[bytes]()
        task["context"]["run_config"] = dict(run_config)
        try:
            outcome = _run(load_app, task, inline, strings)
        except DiskError as error:  # Leaving the node out would give another model.
            return json.dumps({"disk_error": str(error)}).encode(), []
        except BaseException as error:  # Such as `SystemExit`. A worker gets no Ctrl-C.
            record = ClientFailure.of(task["node"], task["round"], error).record
            return json.dumps({"failure": attrs.asdict(record)}).encode(), []
        return json.dumps(outcome).encode(), strings

    return python_computation(virtual_node, PACKAGE, result=PACKAGE, name="flower.virtual_node")


def _run(
    load_app: Callable[[], ClientApp],
    task: dict[str, Any],
    inline: Sequence[bytes],
    strings: list[bytes],
) -> dict[str, Any]:
    try:
        app = load_app()
    except Exception as error:
        raise LoadError(f"{type(error).__name__}: {error}") from error
    if task["method"] == WARM_UP:
        return {}
    folder, started = task["folder"], time.monotonic()
    state, instruction = (parcels.fetched(folder, task[x], inline) for x in ("state", "envelope"))
    context = Context(**task["context"], state=decode_state(state))
    reply = answer(app, task["method"], instruction, context, task["round"])
    if (seconds := time.monotonic() - started) > (timeout := task["timeout"] or math.inf):
        raise TimeoutError(f"It took {seconds:.1f} s, and the timeout is {timeout:g} s.")
    state = encode_state(context.state, "context.state")
    return {
        "envelope": parcels.sent(folder, reply, strings),
        "state": parcels.sent(folder, state, strings),
    }
