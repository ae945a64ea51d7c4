"""Flower's two APIs: `import fedcontract.flower as fl`. See `docs/guides/flower.md`."""

from fedcontract.flower import app, client, clientapp, common, server, serverapp, simulation
from fedcontract.flower.missing import explain_missing
from fedcontract.flower.paths import add_paths
from fedcontract.version import __version__ as __version__

__all__ = ["app", "client", "clientapp", "common", "server", "serverapp", "simulation"]

__getattr__ = explain_missing(__name__)
add_paths()
