"""Statistics of the sites' pooled rows, computed without pooling them."""

from fedcontract.analytics.counts import crosstab, histogram
from fedcontract.analytics.descriptions import describe
from fedcontract.analytics.scaling import scales
from fedcontract.analytics.study import Study

__all__ = ["Study", "crosstab", "describe", "histogram", "scales"]
