"""Statistics of the sites' pooled rows, computed without pooling them."""

from fedcontract.analytics.counts import crosstab, histogram
from fedcontract.analytics.descriptions import describe
from fedcontract.analytics.gathering import WithheldError
from fedcontract.analytics.hazards import CoxResults, cox
from fedcontract.analytics.newton import FitError
from fedcontract.analytics.regression import GLMResults, glm
from fedcontract.analytics.scaling import scales
from fedcontract.analytics.study import Study
from fedcontract.analytics.survival import SurvivalCurves, kaplan_meier

__all__ = [
    "CoxResults",
    "FitError",
    "GLMResults",
    "Study",
    "SurvivalCurves",
    "WithheldError",
    "cox",
    "crosstab",
    "describe",
    "glm",
    "histogram",
    "kaplan_meier",
    "scales",
]
