"""Running contracts across real machines: a server, and clients that can audit and refuse them."""

from fedcontract.extras import require as _require

_require("grpc", "deploy")
_require("cryptography", "deploy")

# ruff: noqa: E402
from fedcontract.deploy.authority import Authority
from fedcontract.deploy.client import run_client, server_status
from fedcontract.deploy.credentials import Credentials
from fedcontract.deploy.federation import Federation, connect
from fedcontract.deploy.participation.budgets import BudgetStatus, budget_status
from fedcontract.deploy.protocol import Limits
from fedcontract.deploy.server import Server
from fedcontract.deploy.serving.site_pool import LimitReached
from fedcontract.deploy.serving.study_record import StudyStopped
from fedcontract.deploy.site.approvals import Approvals
from fedcontract.deploy.site.running import run_site
from fedcontract.deploy.site_data.data_files import DataFile
from fedcontract.deploy.status import Status
from fedcontract.deploy.studies.client import Studies, StudyFailed, SubmittedStudy
from fedcontract.executors.remote import QuorumError

__all__ = [
    "Approvals",
    "Authority",
    "BudgetStatus",
    "Credentials",
    "DataFile",
    "Federation",
    "LimitReached",
    "Limits",
    "QuorumError",
    "Server",
    "Status",
    "Studies",
    "StudyFailed",
    "StudyStopped",
    "SubmittedStudy",
    "budget_status",
    "connect",
    "run_client",
    "run_site",
    "server_status",
]
