"""The building blocks of a learning algorithm. The ready-made ones are written with nothing else.

An `Algorithm` says what a client does and, if need be, what the server does. `build_process` puts
it into the round. `docs/guides/algorithms.md` has examples.
"""

from fedcontract.learning.blocks.algorithm import (
    Algorithm,
    ClientOutput,
    ClientWeighting,
    Server,
    ServerOutput,
    Update,
)
from fedcontract.learning.blocks.evaluation import build_evaluation
from fedcontract.learning.blocks.guards.statistics import measure_beside
from fedcontract.learning.blocks.local_layers import LocalLayers
from fedcontract.learning.blocks.round import build_process
from fedcontract.learning.blocks.tallies import Tally
from fedcontract.learning.blocks.training import (
    Client,
    RoundInfo,
    Trained,
    evaluate,
    mean_gradient,
    take_steps,
    train,
)
from fedcontract.learning.models.examples import example_gradient
from fedcontract.learning.models.loading import local_model
from fedcontract.learning.models.local import LocalModel

__all__ = [
    "Algorithm",
    "Client",
    "ClientOutput",
    "ClientWeighting",
    "LocalLayers",
    "LocalModel",
    "RoundInfo",
    "Server",
    "ServerOutput",
    "Tally",
    "Trained",
    "Update",
    "build_evaluation",
    "build_process",
    "evaluate",
    "example_gradient",
    "local_model",
    "mean_gradient",
    "measure_beside",
    "take_steps",
    "train",
]
