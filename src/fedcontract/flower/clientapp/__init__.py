"""The app that runs on each node, and its mods."""

from fedcontract.flower.clientapp import mod, typing
from fedcontract.flower.clientapp.client_app import ClientApp

__all__ = ["ClientApp", "mod", "typing"]
