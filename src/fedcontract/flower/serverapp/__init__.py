"""The server's half of an app for Flower's Message API."""

from fedcontract.flower.grid import Grid
from fedcontract.flower.privacy.accounting import (
    GaussianPrivacyEvent,
    NeighboringRelation,
    PrivacyAccountant,
    PrivacyConfig,
    PrivacySpent,
    RdpAccountant,
    SamplingMethod,
)
from fedcontract.flower.server.server_app import ServerApp
from fedcontract.flower.serverapp import exception, strategy

__all__ = [
    "GaussianPrivacyEvent",
    "Grid",
    "NeighboringRelation",
    "PrivacyAccountant",
    "PrivacyConfig",
    "PrivacySpent",
    "RdpAccountant",
    "SamplingMethod",
    "ServerApp",
    "exception",
    "strategy",
]
