"""Learning processes, and the parts that they are composed of."""

from fedcontract.learning.templates.composer import LearningAlgorithmState, compose_learning_process
from fedcontract.learning.templates.model_delta import build_model_delta_client_work
from fedcontract.learning.templates.parts import (
    ClientResult,
    ClientWorkOutput,
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
)
from fedcontract.learning.templates.process import (
    LearningProcess,
    LearningProcessOutput,
    LearningProcessOutputWithClients,
)
from fedcontract.learning.templates.server_side import (
    build_apply_optimizer_finalizer,
    build_broadcast_process,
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
