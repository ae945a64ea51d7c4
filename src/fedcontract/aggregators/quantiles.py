"""Following a quantile of the clients' numbers from round to round (Andrew et al., 2021)."""

from __future__ import annotations

from typing import Any

from fedcontract import arrays


def updated_estimate(
    estimate: Any, fraction_below: Any, target_quantile: float, learning_rate: float
) -> Any:
    """The next estimate, given the fraction of clients whose number was at most this one."""
    return estimate * arrays.exp(learning_rate * (target_quantile - fraction_below))
