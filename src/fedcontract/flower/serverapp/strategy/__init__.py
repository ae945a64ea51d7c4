"""The strategies of the Message API."""

from fedcontract.flower.missing import explain_missing
from fedcontract.flower.serverapp.strategy import strategy_utils
from fedcontract.flower.serverapp.strategy.bulyan import Bulyan
from fedcontract.flower.serverapp.strategy.dp_adaptive_clipping import (
    DifferentialPrivacyClientSideAdaptiveClipping,
    DifferentialPrivacyServerSideAdaptiveClipping,
)
from fedcontract.flower.serverapp.strategy.dp_fixed_clipping import (
    DifferentialPrivacyClientSideFixedClipping,
    DifferentialPrivacyServerSideFixedClipping,
)
from fedcontract.flower.serverapp.strategy.fedadagrad import FedAdagrad
from fedcontract.flower.serverapp.strategy.fedadam import FedAdam
from fedcontract.flower.serverapp.strategy.fedavg import FedAvg
from fedcontract.flower.serverapp.strategy.fedavgm import FedAvgM
from fedcontract.flower.serverapp.strategy.fedmedian import FedMedian
from fedcontract.flower.serverapp.strategy.fedopt import FedOpt
from fedcontract.flower.serverapp.strategy.fedprox import FedProx
from fedcontract.flower.serverapp.strategy.fedtrimmedavg import FedTrimmedAvg
from fedcontract.flower.serverapp.strategy.fedyogi import FedYogi
from fedcontract.flower.serverapp.strategy.krum import Krum
from fedcontract.flower.serverapp.strategy.multikrum import MultiKrum
from fedcontract.flower.serverapp.strategy.qfedavg import QFedAvg
from fedcontract.flower.serverapp.strategy.result import Result
from fedcontract.flower.serverapp.strategy.strategy import Strategy

__getattr__ = explain_missing(__name__)

__all__ = [
    "Bulyan",
    "DifferentialPrivacyClientSideAdaptiveClipping",
    "DifferentialPrivacyClientSideFixedClipping",
    "DifferentialPrivacyServerSideAdaptiveClipping",
    "DifferentialPrivacyServerSideFixedClipping",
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
    "MultiKrum",
    "QFedAvg",
    "Result",
    "Strategy",
    "strategy_utils",
]
