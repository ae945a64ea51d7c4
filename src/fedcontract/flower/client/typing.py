"""Where Flower had the types of a client's functions before it had the package `clientapp`."""

from fedcontract.flower.clientapp.classic import ClientFn
from fedcontract.flower.clientapp.typing import ClientAppCallable, Mod

ClientFnExt = ClientFn

__all__ = ["ClientAppCallable", "ClientFn", "ClientFnExt", "Mod"]
