"""Stopping a run that no longer improves."""

from __future__ import annotations

import math
from typing import Literal

import attrs

from fedcontract.simulation.history import History


@attrs.frozen
class EarlyStopping:
    """Stop once `patience` measurements of `metric` fail to beat its best by `min_delta`.

    `mode` says whether lower or higher is better. The rule reads only the history, so it also works
    in a resumed run.
    """

    metric: str
    patience: int = attrs.field(default=5, validator=attrs.validators.ge(1))
    mode: Literal["min", "max"] = attrs.field(
        default="min", validator=attrs.validators.in_(("min", "max"))
    )
    min_delta: float = attrs.field(default=0.0, validator=attrs.validators.ge(0))

    def reason(self, history: History) -> str | None:
        """Why the run should stop now, or None."""
        best, waited = math.inf, 0
        for value in history.series(self.metric).values():
            score = value if self.mode == "min" else -value
            best, waited = (score, 0) if score < best - self.min_delta else (best, waited + 1)
        if waited < self.patience:
            return None
        return f"{self.metric} did not improve in its last {waited} measurements"
