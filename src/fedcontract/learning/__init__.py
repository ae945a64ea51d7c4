"""Federated learning: models, optimizers and algorithms, written with the public intrinsics."""

from fedcontract.compat.missing import explain_missing
from fedcontract.learning import algorithms, blocks, metrics, models, optimizers, templates, trees
from fedcontract.learning.accounting import PrivacyAccountant, noise_multiplier_for
from fedcontract.learning.blocks import ClientWeighting
from fedcontract.learning.client_states import ClientStates
from fedcontract.learning.models import BatchOutput, ModelWeights, from_keras_model
from fedcontract.learning.older_builders import (
    build_federated_averaging_process,
    build_federated_evaluation,
)
from fedcontract.learning.ready_made import (
    compression_aggregator,
    dp_aggregator,
    robust_aggregator,
    secure_aggregator,
)

Model = models.VariableModel

__all__ = [
    "BatchOutput",
    "ClientStates",
    "ClientWeighting",
    "Model",
    "ModelWeights",
    "PrivacyAccountant",
    "algorithms",
    "blocks",
    "build_federated_averaging_process",
    "build_federated_evaluation",
    "compression_aggregator",
    "dp_aggregator",
    "from_keras_model",
    "metrics",
    "models",
    "noise_multiplier_for",
    "optimizers",
    "robust_aggregator",
    "secure_aggregator",
    "templates",
    "trees",
]

__getattr__ = explain_missing(__name__)
