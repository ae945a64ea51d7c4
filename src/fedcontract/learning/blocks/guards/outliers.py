"""Finding the clients whose values are far larger than most, by sums alone and with no state."""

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
_TIMES_THE_MEDIAN = 64


def is_outlier(value: Any, num_batches: Any) -> Any:
    """At each client, whether its largest element is over 64 times the clients' median one.

    That must hold in all and for each batch too, since more batches rightly change more. Clients
    with only zeros have no say. The server learns only how many clients are at or below each power
    of two, so the median is rounded up to one. Clients hear the bound in a second exchange.
    """

    def vote(own: Any, batches: Any) -> tuple[Any, Any]:
        whole = norms.global_norm(own, np.inf)
        sizes = [whole, whole / arrays.cast(arrays.maximum(batches, 1), np.float32)]
        return sizes, [arrays.cast((x > 0) & (x <= _POWERS_OF_TWO), np.int32) for x in sizes]

    def bound(counts: Any) -> Any:
        is_past_half = counts >= arrays.max(counts) - counts
        return _TIMES_THE_MEDIAN * arrays.min(arrays.where(is_past_half, _POWERS_OF_TWO, np.inf))

    def exceeds(sizes: Any, limits: Any) -> Any:
        return (sizes[0] > limits[0]) & (sizes[1] > limits[1])

    sizes, votes = federated_map(vote, (value, num_batches))
    limits = federated_map(lambda counts: [bound(x) for x in counts], federated_sum(votes))
    return federated_map(exceeds, (sizes, federated_broadcast(limits)))
