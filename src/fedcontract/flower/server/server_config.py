"""The settings of a run."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass

from fedcontract.simulation.settings.resuming import checked_changes

_CHANGEABLE = (
    "strategy",
    "on_fit_config_fn",
    "on_evaluate_config_fn",
    "num_clients",
    "client_fn",
    "run_config",
)


@dataclass
class ServerConfig:
    """How many rounds to run, and how many seconds a client has for each call.

    With a `checkpoint_dir`, each round is saved, and a run carries on from the last one there if
    its settings are the same, but for those named in `allow_changes`. With `stop_if_all_fail`, a
    run raises if every client of a round raises, is late or is gone, and at its end if failures
    have kept every round from changing the model.
    """

    num_rounds: int = 1
    round_timeout: float | None = None
    _: KW_ONLY
    checkpoint_dir: str | os.PathLike[str] | None = None
    allow_changes: Collection[str] = ()
    stop_if_all_fail: bool = True

    def __post_init__(self) -> None:
        if not hasattr(self.num_rounds, "__index__") or self.num_rounds < 0:
            raise ValueError(f"num_rounds must be an int, 0 or more, but is {self.num_rounds!r}.")
        self.allow_changes = checked_changes(self.allow_changes, _CHANGEABLE)
        if self.round_timeout is not None and not self.round_timeout > 0:
            raise ValueError(f"round_timeout must be above 0 or None, but is {self.round_timeout}.")
