"""Flower's two APIs: `import fedcontract.flower as fl`. See `docs/guides/flower.md`."""

from fedcontract.flower import app, client, clientapp, common, server, simulation
from fedcontract.flower.missing import add_missing_module, explain_missing
from fedcontract.version import __version__ as __version__

__all__ = ["app", "client", "clientapp", "common", "server", "simulation"]

__getattr__ = explain_missing(__name__)
add_missing_module(f"{__name__}.server.workflow")
