"""Flower's classic API: `import fedcontract.flower as fl`. See `docs/guides/flower.md`."""

from fedcontract.flower import client, common, server, simulation
from fedcontract.flower.missing import add_message_api_modules, explain_missing
from fedcontract.version import __version__ as __version__

__all__ = ["client", "common", "server", "simulation"]

__getattr__ = explain_missing(__name__)
add_message_api_modules(__name__)
