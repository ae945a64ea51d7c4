"""Learning processes, and the parts that they are composed of."""

from fedcontract.learning.blocks.finalizer import build_apply_optimizer_finalizer
from fedcontract.learning.blocks.parts import (
    ClientResult,
    ClientWorkOutput,
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
)
from fedcontract.learning.blocks.process import (
    LearningAlgorithmState,
    LearningProcess,
    LearningProcessOutput,
    LearningProcessOutputWithClients,
)
from fedcontract.learning.blocks.round import build_broadcast_process
from fedcontract.learning.templates.composer import (
    build_model_delta_client_work,
    compose_learning_process,
)

__all__ = [
    "ClientResult",
    "ClientWorkOutput",
    "ClientWorkProcess",
    "DistributionProcess",
    "FinalizerProcess",
    "LearningAlgorithmState",
    "LearningProcess",
    "LearningProcessOutput",
    "LearningProcessOutputWithClients",
    "build_apply_optimizer_finalizer",
    "build_broadcast_process",
    "build_model_delta_client_work",
    "compose_learning_process",
]
