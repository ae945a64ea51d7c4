"""A client that works on Flower's records."""

from __future__ import annotations

from fedcontract.flower.common.typing import (
    Code,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    GetParametersIns,
    GetParametersRes,
    GetPropertiesIns,
    GetPropertiesRes,
    Parameters,
    Status,
)


class Client:
    """Every method is optional. One that is left out answers with its NOT_IMPLEMENTED code."""

    def get_properties(self, ins: GetPropertiesIns) -> GetPropertiesRes:
        """What the client says about itself."""
        return GetPropertiesRes(_lacking("get_properties"), {})

    def get_parameters(self, ins: GetParametersIns) -> GetParametersRes:
        """The client's model."""
        return GetParametersRes(_lacking("get_parameters"), Parameters([], ""))

    def fit(self, ins: FitIns) -> FitRes:
        """Train a model on the client's data."""
        return FitRes(_lacking("fit"), Parameters([], ""), 0, {})

    def evaluate(self, ins: EvaluateIns) -> EvaluateRes:
        """Evaluate a model on the client's data."""
        return EvaluateRes(_lacking("evaluate"), 0.0, 0, {})

    def to_client(self) -> Client:
        """The client itself."""
        return self


def _lacking(method: str) -> Status:
    return Status(Code[f"{method.upper()}_NOT_IMPLEMENTED"], f"The client has no {method} method.")
