"""The server, its strategies, and what it knows of its clients."""

from fedcontract.flower.failures import ClientFailure
from fedcontract.flower.grid import Grid
from fedcontract.flower.missing import explain_missing
from fedcontract.flower.server import strategy
from fedcontract.flower.server.app import start_server
from fedcontract.flower.server.client_manager import ClientManager, SimpleClientManager
from fedcontract.flower.server.client_proxy import ClientProxy
from fedcontract.flower.server.criterion import Criterion
from fedcontract.flower.server.history import History
from fedcontract.flower.server.server import Server
from fedcontract.flower.server.server_app import ServerApp, ServerAppComponents
from fedcontract.flower.server.server_config import ServerConfig

__all__ = [
    "ClientFailure",
    "ClientManager",
    "ClientProxy",
    "Criterion",
    "Grid",
    "History",
    "Server",
    "ServerApp",
    "ServerAppComponents",
    "ServerConfig",
    "SimpleClientManager",
    "start_server",
    "strategy",
]

__getattr__ = explain_missing(__name__)
