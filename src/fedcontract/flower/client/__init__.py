"""Clients, and running one on its own machine."""

from fedcontract.flower.client.app import start_client, start_numpy_client
from fedcontract.flower.client.client import Client
from fedcontract.flower.client.client_app import ClientApp, ClientFn
from fedcontract.flower.client.numpy_client import NumPyClient
from fedcontract.flower.missing import explain_missing

__all__ = ["Client", "ClientApp", "ClientFn", "NumPyClient", "start_client", "start_numpy_client"]

__getattr__ = explain_missing(__name__)
