"""What an aggregator protects, which the rest of a round must not give away."""

from __future__ import annotations

import attrs

from fedcontract.aggregators.building import intrinsics_in, is_secure
from fedcontract.aggregators.mechanism import GaussianMechanism
from fedcontract.templates.processes import AggregationProcess


@attrs.frozen(kw_only=True)
class Guards:
    """Whether the updates get noise, and whether they go through secure sums."""

    is_private: bool = False
    is_secure: bool = False

    @classmethod
    def of(cls, aggregation: AggregationProcess, privacy: GaussianMechanism | None) -> Guards:
        """What an aggregator claims or has in its IR, so that a user's wrapper hides neither."""
        has_noise = "federated_noise" in intrinsics_in(aggregation.next)
        return cls(is_private=privacy is not None or has_noise, is_secure=is_secure(aggregation))
