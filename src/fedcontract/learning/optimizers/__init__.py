"""Optimizers for clients and for the server."""

from fedcontract.learning.optimizers.base import (
    first_state,
    learning_rate,
    momentum,
    step,
    to_optimizer,
)
from fedcontract.learning.optimizers.builders import (
    build_adagrad,
    build_adam,
    build_adamw,
    build_rmsprop,
    build_sgdm,
    build_yogi,
)
from fedcontract.learning.optimizers.interface import Optimizer
from fedcontract.learning.optimizers.schedules import schedule_learning_rate

__all__ = [
    "Optimizer",
    "build_adagrad",
    "build_adam",
    "build_adamw",
    "build_rmsprop",
    "build_sgdm",
    "build_yogi",
    "first_state",
    "learning_rate",
    "momentum",
    "schedule_learning_rate",
    "step",
    "to_optimizer",
]
