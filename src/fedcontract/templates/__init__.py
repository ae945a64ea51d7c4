"""Processes: pairs of computations, `initialize` and `next`, that are checked to fit each other."""

from fedcontract.templates.estimation import EstimationProcess
from fedcontract.templates.processes import (
    AggregationProcess,
    IterativeProcess,
    MeasuredProcess,
    MeasuredProcessOutput,
)

__all__ = [
    "AggregationProcess",
    "EstimationProcess",
    "IterativeProcess",
    "MeasuredProcess",
    "MeasuredProcessOutput",
]
