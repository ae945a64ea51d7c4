"""Strategies: which clients take part in a round, and what is made of their results."""

from fedcontract.flower.missing import explain_missing
from fedcontract.flower.server.strategy import aggregate
from fedcontract.flower.server.strategy.fedavg import FedAvg
from fedcontract.flower.server.strategy.fedopt import FedAdagrad, FedAdam, FedAvgM, FedOpt, FedYogi
from fedcontract.flower.server.strategy.fedprox import FedProx
from fedcontract.flower.server.strategy.robust import FedMedian, FedTrimmedAvg, Krum
from fedcontract.flower.server.strategy.strategy import Strategy

__all__ = [
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedMedian",
    "FedOpt",
    "FedProx",
    "FedTrimmedAvg",
    "FedYogi",
    "Krum",
    "Strategy",
    "aggregate",
]

__getattr__ = explain_missing(__name__)
