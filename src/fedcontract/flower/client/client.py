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
    """A client that takes and returns Flower's records.

    Every method is optional. One that is left out answers with its NOT_IMPLEMENTED code.
    """

    def get_properties(self, ins: GetPropertiesIns) -> GetPropertiesRes:
        """Return the properties that the client reports about itself."""
        return GetPropertiesRes(_not_implemented("get_properties"), {})

    def get_parameters(self, ins: GetParametersIns) -> GetParametersRes:
        """Return the client's model."""
        return GetParametersRes(_not_implemented("get_parameters"), Parameters([], ""))

    def fit(self, ins: FitIns) -> FitRes:
        """Train a model on the client's data."""
        return FitRes(_not_implemented("fit"), Parameters([], ""), 0, {})

    def evaluate(self, ins: EvaluateIns) -> EvaluateRes:
        """Evaluate a model on the client's data."""
        return EvaluateRes(_not_implemented("evaluate"), 0.0, 0, {})

    def to_client(self) -> Client:
        """The client itself."""
        return self


def _not_implemented(method: str) -> Status:
    return Status(Code[f"{method.upper()}_NOT_IMPLEMENTED"], f"The client has no {method} method.")
