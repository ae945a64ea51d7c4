"""What to say when a program asks for a name of Flower's that is not offered here."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable
from typing import NoReturn

_WORKFLOWS = (
    "is not offered, nor are Flower's other workflows. Use ServerApp(server_fn=...) for a classic "
    "strategy, or call start() on one of fedcontract.flower.serverapp.strategy in @app.main()"
)
_SECURE_AGGREGATION = (
    "is not offered. fedcontract.aggregators has secure aggregation, for fedcontract.learning"
)
_MESSAGE_API_ONLY = (
    "is not offered for the classic API. Use the Message API's {} in "
    "fedcontract.flower.serverapp.strategy"
)
# By how the names begin.
_REASONS = {
    ("workflow", "DefaultWorkflow", "LegacyContext"): _WORKFLOWS,
    ("SecAgg", "secagg", "secure_aggregation"): _SECURE_AGGREGATION,
    ("Driver",): "is not offered. Use Grid, which is its present name",
    ("FedXgb",): "is not offered, nor are the other strategies for XGBoost. Subclass Strategy",
    ("FaultTolerantFedAvg", "FedAvgAndroid"): "is not offered. Write it as a subclass of FedAvg",
    ("Bulyan", "QFedAvg"): _MESSAGE_API_ONLY.format("class of that name"),
    ("DPFedAvg", "DifferentialPrivacy"): _MESSAGE_API_ONLY.format("DifferentialPrivacy wrappers"),
}


def explain_missing(module: str) -> Callable[[str], NoReturn]:
    """Make a module's `__getattr__`, which explains why one of Flower's names is missing."""

    def missing(name: str) -> NoReturn:
        reason = next((x for starts, x in _REASONS.items() if name.startswith(starts)), None)
        if reason is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        # `from module import name` would put a message of its own in an AttributeError's place.
        caller = sys._getframe(1)
        is_import = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM"
        raise (ImportError if is_import else AttributeError)(f"{module}.{name} {reason}.")

    return missing
