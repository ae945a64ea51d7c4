"""What to say when a program asks for a name of Flower's that is not offered here."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn

MESSAGE_API = (
    "is part of Flower's message API, which is not offered. "
    "Use the classic API of the packages client, common and server"
)
_OF_THE_MESSAGE_API = (
    "DEFAULT_TTL Driver Error Grid LegacyContext Message MessageType MessageTypeLegacy Metadata "
    "app clientapp mod serverapp workflow"
)
_MESSAGE_API_MODULES = "app clientapp client.mod server.workflow serverapp serverapp.strategy"
_STRATEGIES = (
    "Bulyan FaultTolerantFedAvg FedAvgAndroid FedXgbBagging FedXgbCyclic FedXgbNnAvg QFedAvg"
)
_REASONS = {
    **dict.fromkeys(_OF_THE_MESSAGE_API.split(), MESSAGE_API),
    **dict.fromkeys(_STRATEGIES.split(), "is not offered. Write it as a subclass of FedAvg"),
}
_PRIVACY = "is not offered. fedcontract.learning has private training, with its accounting"


def explain_missing(module: str, *, is_message_api: bool = False) -> Callable[[str], NoReturn]:
    """Make a module's `__getattr__`, which explains why one of Flower's names is missing."""

    def missing(name: str) -> NoReturn:
        reason = _REASONS.get(name, MESSAGE_API if is_message_api else None)
        if name.startswith(("DPFedAvg", "DifferentialPrivacy")):
            reason = _PRIVACY
        if reason is None or name.startswith("__"):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        # `from module import name` would put a message of its own in an AttributeError's place.
        caller = sys._getframe(1)
        is_import = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM"
        raise (ImportError if is_import else AttributeError)(f"{module}.{name} {reason}.")

    return missing


def add_message_api_modules(package: str) -> None:
    """Register empty modules under Flower's names, so that importing from one says why it fails."""
    for name in (f"{package}.{module}" for module in _MESSAGE_API_MODULES.split()):
        sys.modules[name] = module = ModuleType(name)
        vars(module)["__getattr__"] = explain_missing(name, is_message_api=True)
