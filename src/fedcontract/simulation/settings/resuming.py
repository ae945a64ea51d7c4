"""Whether a run may carry on from a checkpoint, and with which state."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import attrs

from fedcontract.learning.templates import LearningProcess
from fedcontract.simulation.checkpoints import Snapshot, arrays_by_path
from fedcontract.simulation.settings import Difference, Settings, differences, is_same, listed
from fedcontract.simulation.settings.functions import plain
from fedcontract.simulation.storage import CheckpointError
from fedcontract.types.algebra import Type
from fedcontract.types.parts import in_containers
from fedcontract.types.source import explain
from fedcontract.types.values import to_result

# The arguments of `train` that a checkpoint remembers, and that a run may change on purpose.
CHANGEABLE = (
    "process",
    "client_data",
    "clients_per_round",
    "sampling",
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
# Another release may compile the same script to other code, and tune its aggregators anew.
_BOUND_TO_RELEASE = re.compile(r"^release$|\.code$|aggregator\.")

_log = logging.getLogger("fedcontract")


def checked_changes(given: str | Collection[str]) -> frozenset[str]:
    """The argument `allow_changes`, as a set of known names."""
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, Collection) or any(name not in CHANGEABLE for name in names):
        way_out = f"Give a list of names from {', '.join(CHANGEABLE)}."
        raise ValueError(explain(f"allow_changes is {given!r:.200}.", way_out))
    return frozenset(names)


def state_settings(process: LearningProcess, state: Any, weights: Any) -> Settings:
    """A first state's single numbers, such as a seed and the server's rate, less the model's."""
    (state_type,) = process.state_type.children()
    weights_type = process.get_model_weights.type_signature.result
    own = [x for _, x in arrays_by_path(weights_type, weights, "") if x.shape == ()]
    return {
        path: plain(x[()])
        for path, x in arrays_by_path(state_type, state, _STATE)
        if x.shape == () and x.dtype.kind in "biuf"
        if not any(x.dtype == weight.dtype and x == weight for weight in own)
    }


@attrs.frozen(eq=False)
class Resumption:
    """A run's settings beside a checkpoint's. `allowed` are the arguments that may differ."""

    folder: Path
    saved: Snapshot
    state_type: Type
    settings: Settings
    allowed: frozenset[str]

    def state(self) -> Any:
        """The state to carry on from. Raises a `CheckpointError` if it is another run's."""
        arrays = dict(arrays_by_path(self.state_type, self.saved.state, _STATE))
        now = {path: plain(arrays[path][()]) for path in self.settings if path in arrays}
        before = {**sampler_settings(self.saved.sampler), **self.saved.settings}
        if not self.saved.settings:
            before |= {path: x for path, x in now.items() if self._is_declared(path)}
        found = [
            difference
            for difference in differences(before, self.settings)
            # An `initial_state` may be the very state that was saved.
            if not (difference.path in now and is_same(now[difference.path], difference.current))
        ]
        self._check(found)
        found = [difference for difference in found if difference.argument in self.allowed]
        # A rate lives in the state, so the new one is put there. What the run has adapted stays.
        for path, first, wanted in found:
            if path in now and is_same(now[path], first):
                arrays[path] = arrays[path].dtype.type(wanted)
        return in_containers(self.state_type, map(to_result, arrays.values()))

    def _check(self, found: list[Difference]) -> None:
        is_upgrade = self.saved.settings.get("release") != self.settings["release"]
        doubtful = [x for x in found if is_upgrade and _BOUND_TO_RELEASE.search(x.path)]
        refused = [x for x in found if x not in doubtful and x.argument not in self.allowed]
        # That the code differs is no news beside a setting that does.
        named = {x.argument for x in refused if not x.path.endswith(".code")}
        refused = [x for x in refused if not (x.path.endswith(".code") and x.argument in named)]
        if refused:
            raise CheckpointError(
                f"{self.folder} holds another run.{listed(refused)}\n"
                f"Use the same settings, or another folder.{self._way_on(refused)}"
            )
        if not self.saved.settings:
            _log.warning(
                "%s comes from a release that recorded few settings. This run carries on from it "
                "as if the process and the data were the same.",
                self.folder,
            )
        elif any(x.path != "release" for x in doubtful):
            _log.warning(
                "%s was written with other versions of fedcontract or its dependencies. Its "
                "settings are this run's, but its code cannot be compared.",
                self.folder,
            )

    def _way_on(self, refused: list[Difference]) -> str:
        names = self.allowed | {difference.argument for difference in refused}
        if not names.issubset(CHANGEABLE):
            return ""
        return f" To carry on with these settings on purpose, pass allow_changes={sorted(names)}."

    def _is_declared(self, path: str) -> bool:
        """Whether a number of the state is an argument of the builder, which no round changes."""
        for stored, declared in (("client_work", ""), ("finalizer.optimizer", ".server_optimizer")):
            if path.startswith(prefix := f"{_STATE}.{stored}."):
                return f"process{declared}.{path.removeprefix(prefix)}" in self.settings
        return False


def sampler_settings(description: Mapping[str, Any]) -> Settings:
    """A sampler's description, with each entry under the argument that it comes from."""
    return {"client_data.ids" if key == "client_ids" else key: x for key, x in description.items()}
