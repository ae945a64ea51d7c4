"""Clients, and running one on its own machine."""

from fedcontract.flower.client import mod as mod
from fedcontract.flower.client.app import start_client, start_numpy_client
from fedcontract.flower.client.client import Client
from fedcontract.flower.client.numpy_client import NumPyClient
from fedcontract.flower.client.typing import ClientFn, ClientFnExt
from fedcontract.flower.clientapp import ClientApp
from fedcontract.flower.missing import explain_missing

__all__ = [
    "Client",
    "ClientApp",
    "ClientFn",
    "ClientFnExt",
    "NumPyClient",
    "start_client",
    "start_numpy_client",
]

__getattr__ = explain_missing(__name__)
