"""Running contracts across real machines: a server, and clients that can audit and refuse them."""

from fedcontract.extras import require as _require

_require("grpc", "deploy")
_require("cryptography", "deploy")

# ruff: noqa: E402
from fedcontract.deploy.authority import Authority
from fedcontract.deploy.budgets import BudgetStatus, budget_status
from fedcontract.deploy.client import run_client, server_status
from fedcontract.deploy.credentials import Credentials
from fedcontract.deploy.data_files import DataFile
from fedcontract.deploy.protocol import Limits
from fedcontract.deploy.server import Server
from fedcontract.deploy.status import Status
from fedcontract.executors.remote import QuorumError

__all__ = [
    "Authority",
    "BudgetStatus",
    "Credentials",
    "DataFile",
    "Limits",
    "QuorumError",
    "Server",
    "Status",
    "budget_status",
    "run_client",
    "server_status",
]
