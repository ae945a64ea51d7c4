"""Where Flower had `ClientApp` before it had the package `clientapp`."""

from fedcontract.flower.clientapp import ClientApp
from fedcontract.flower.clientapp.classic import ClientFn, takes_cid

__all__ = ["ClientApp", "ClientFn", "takes_cid"]
