"""Finding the clients whose values are far longer than most, by sums alone and with no state."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators import norms
from fedcontract.tracing.intrinsics import (
    federated_broadcast,
    federated_map,
    federated_sum,
)

_POWERS_OF_TWO = np.exp2(np.arange(-64, 64, dtype=np.float32))
_TIMES_THE_MEDIAN = 16


def is_outlier(value: Any) -> Any:
    """At each client, whether its largest element is over 16 times the clients' median one.

    Clients with only zeros have no say. The median is rounded up to a power of two, since the
    server learns only how many are at or below each. Clients hear the bound in a second exchange.
    """

    def vote(own: Any) -> tuple[Any, Any]:
        norm = norms.global_norm(own, np.inf)
        return norm, arrays.cast((norm > 0) & (norm <= _POWERS_OF_TWO), np.int32)

    def bound(counts: Any) -> Any:
        is_past_half = counts >= arrays.max(counts) - counts
        return _TIMES_THE_MEDIAN * arrays.min(arrays.where(is_past_half, _POWERS_OF_TWO, np.inf))

    norm, votes = federated_map(vote, value)
    limit = federated_broadcast(federated_map(bound, federated_sum(votes)))
    return federated_map(lambda norm, limit: norm > limit, (norm, limit))
