"""Statistics of the sites' pooled rows, computed without pooling them."""

from fedcontract.analytics.study import Study

__all__ = ["Study"]
