"""The strategies of the Message API."""

from fedcontract.flower.missing import explain_missing
from fedcontract.flower.serverapp.strategy.result import Result
from fedcontract.flower.serverapp.strategy.strategy import Strategy

__getattr__ = explain_missing(__name__)

__all__ = [
    "Result",
    "Strategy",
]
