"""Whether a run may carry on from a checkpoint, and with which state."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedcontract.executors.arguments import result_of
from fedcontract.fingerprints.functions import is_plain, plain
from fedcontract.fingerprints.settings import (
    Difference,
    Settings,
    differences,
    digest,
    is_same,
    listed,
)
from fedcontract.learning.templates import LearningProcess
from fedcontract.simulation.checkpoints import Snapshot
from fedcontract.simulation.entries import arrays_by_path
from fedcontract.simulation.storage import CheckpointError
from fedcontract.types import containers
from fedcontract.types.algebra import Type
from fedcontract.types.parts import in_containers
from fedcontract.types.source import explain

# The arguments of `train` that a checkpoint remembers, and that a run may change on purpose.
CHANGEABLE = (
    "process",
    "client_data",
    "clients_per_round",
    "sampling",
    "sampling_rate",
    "seed",
    "batch_size",
    "epochs",
    "shuffle",
    "dropout_rate",
    "evaluation",
    "evaluation_data",
    "central_evaluation",
    "delta",
)
_STATE = "process.state"
# What an upgrade of each may change for the same script: the code, and the library's own tuning.
_BOUND_TO = {
    "release.library": re.compile(r"\.code$|aggregator\.|^noise_key\."),
    "release.dependencies": re.compile(r"\.code$"),
}
_FIRST_WEIGHTS = "initial_state.weights"

_log = logging.getLogger("fedcontract")


def checked_changes(given: str | Collection[str], changeable: Sequence[str]) -> Collection[str]:
    """The names in the argument `allow_changes`, which must all be `changeable`."""
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Collection) or any(name not in changeable for name in names):
        way_out = f"Give a list of names from {', '.join(changeable)}."
        raise ValueError(explain(f"allow_changes is {given!r:.200}.", way_out))
    return names


def state_settings(process: LearningProcess, state: Any, weights: Any) -> Settings:
    """The scalars in a first state that are not the model's, such as the server's rate."""
    (state_type,) = process.state_type.children()
    weights_type = process.get_model_weights.type_signature.result

    def numbers(state: Any) -> Settings:
        arrays = arrays_by_path(state_type, state, _STATE)
        return {path: plain(x[()]) for path, x in arrays if x.shape == () and is_plain(x[()])}

    found, own = numbers(state), [x for _, x in arrays_by_path(weights_type, weights, "")]
    if all(x.shape for x in own):
        return found
    # The model's own numbers are those that change when it is given other weights.
    others = (x if x.shape or not is_plain(x[()]) else (x == 0).astype(x.dtype) for x in own)
    changed = numbers(process.set_model_weights(state, in_containers(weights_type, others)))
    return {path: x for path, x in found.items() if is_same(x, changed[path])}


def first_weights_settings(weights: Any) -> Settings:
    """A digest of the given first weights. They may be random, so a difference only warns."""
    return {_FIRST_WEIGHTS: digest(np.asarray(x).tobytes() for x in containers.flatten(weights))}


def carry_on(
    folder: Path, saved: Snapshot, state_type: Type, settings: Settings, allowed: Collection[str]
) -> tuple[Any, Settings]:
    """The state to resume from, and the saved settings to keep.

    It raises if the checkpoint's settings differ from these, in any but the `allowed` arguments.
    """
    arrays = dict(arrays_by_path(state_type, saved.state, _STATE))
    now = {path: plain(arrays[path][()]) for path in settings if path in arrays}
    before = {**sampler_settings(saved.sampler), **saved.settings}
    if not saved.settings:
        before |= {path: x for path, x in now.items() if _is_declared(path, settings)}
    # An `initial_state` may be the very state that was saved.
    kept = {x: before[x] for x in now if x in before and is_same(now[x], settings[x])}
    found = differences(before, settings | kept)
    rounds = before.get("rounds"), settings["rounds"]
    _check(folder, saved, [x for x in found if not x.counts_rounds(*rounds)], allowed)
    # A rate lives in the state, so the new one is put there. What the run has adapted stays.
    for path, first, wanted in found if "process" in allowed else ():
        if path in now and is_same(now[path], first):
            arrays[path] = arrays[path].dtype.type(wanted)
    return in_containers(state_type, map(result_of, arrays.values())), kept


def refusal(
    folder: Path, refused: Sequence[Difference], allowed: Collection[str], how: str | None
) -> CheckpointError:
    """The error for a folder that holds another run. `how` says how to allow that, if one can."""
    message = (
        f"{folder} holds another run.{listed(refused)}\nUse the same settings, or another folder."
    )
    if how is None:
        return CheckpointError(message)
    names = sorted({*allowed, *(difference.argument for difference in refused)})
    way_out = f"To carry on with these settings on purpose, {how} allow_changes={names}."
    return CheckpointError(f"{message} {way_out}", names)


def _check(
    folder: Path, saved: Snapshot, found: list[Difference], allowed: Collection[str]
) -> None:
    upgraded = [_BOUND_TO[x.path] for x in found if x.path in _BOUND_TO]
    found = [x for x in found if x.path not in _BOUND_TO and x.argument not in allowed]
    doubtful = [x for x in found if any(pattern.search(x.path) for pattern in upgraded)]
    refused = [x for x in found if x not in doubtful and x.path != _FIRST_WEIGHTS]
    # That the code differs is no news beside a setting that does.
    named = {x.argument for x in refused if not x.path.endswith(".code")}
    refused = [x for x in refused if not (x.path.endswith(".code") and x.argument in named)]
    if refused:
        can_be_allowed = all(x.argument in CHANGEABLE for x in refused)
        raise refusal(folder, refused, allowed, "pass" if can_be_allowed else None)
    warn = functools.partial(_log.warning, "The run in %s %s", folder)
    if not saved.settings:
        warn("comes from a release that recorded few settings, so few were compared.")
    if doubtful:
        shown = listed([x for x in doubtful if not x.path.endswith(".code")])
        warn(f"predates an upgrade, so its code cannot be compared.{shown}")
    if any(difference.path == _FIRST_WEIGHTS for difference in found):
        warn("began with other weights than initial_state has, and goes on from its own.")


def _is_declared(path: str, settings: Settings) -> bool:
    """Whether a number of the state is an argument of the builder, which no round changes."""
    for stored, declared in (("client_work", ""), ("finalizer.optimizer", ".server_optimizer")):
        if path.startswith(prefix := f"{_STATE}.{stored}."):
            return f"process{declared}.{path.removeprefix(prefix)}" in settings
    return False


def sampler_settings(description: Mapping[str, Any]) -> Settings:
    """A sampler's description, with each entry under the argument that it comes from."""
    return {"client_data.ids" if key == "client_ids" else key: x for key, x in description.items()}
