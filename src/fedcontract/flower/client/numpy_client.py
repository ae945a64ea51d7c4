"""A client that works on lists of arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedcontract.flower.client.client import Client
from fedcontract.flower.common.parameter import ndarrays_to_parameters, parameters_to_ndarrays
from fedcontract.flower.common.typing import (
    Code,
    Config,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    GetParametersIns,
    GetParametersRes,
    GetPropertiesIns,
    GetPropertiesRes,
    Metrics,
    NDArrays,
    Parameters,
    Properties,
    Status,
)


class NumPyClient:
    """A client that takes and returns lists of NumPy arrays.

    Every method is optional. One that is left out answers with its NOT_IMPLEMENTED code.
    """

    def get_properties(self, config: Config) -> Properties:
        """Return the properties that the client reports about itself."""
        return {}

    def get_parameters(self, config: Config) -> NDArrays:
        """Return the arrays of the client's model."""
        return []

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Metrics]:
        """Train a model. Returns its new arrays, the number of examples, and metrics."""
        return [], 0, {}

    def evaluate(self, parameters: NDArrays, config: Config) -> tuple[float, int, Metrics]:
        """Evaluate a model. Returns its mean loss, the number of examples, and metrics."""
        return 0.0, 0, {}

    def to_client(self) -> Client:
        """Wrap this client in a `Client`, which works on records."""
        return _Adapter(self)


class _Adapter(Client):
    def __init__(self, numpy_client: NumPyClient) -> None:
        self.numpy_client = numpy_client

    def get_properties(self, ins: GetPropertiesIns) -> GetPropertiesRes:
        if self._lacks("get_properties"):
            return super().get_properties(ins)
        return GetPropertiesRes(_ok(), self.numpy_client.get_properties(ins.config))

    def get_parameters(self, ins: GetParametersIns) -> GetParametersRes:
        if self._lacks("get_parameters"):
            return super().get_parameters(ins)
        return GetParametersRes(_ok(), _model(self.numpy_client.get_parameters(ins.config)))

    def fit(self, ins: FitIns) -> FitRes:
        if self._lacks("fit"):
            return super().fit(ins)
        result = self.numpy_client.fit(parameters_to_ndarrays(ins.parameters), ins.config)
        arrays, count, metrics = _three_values(result, "fit", "arrays")
        return FitRes(_ok(), _model(arrays), count, metrics)

    def evaluate(self, ins: EvaluateIns) -> EvaluateRes:
        if self._lacks("evaluate"):
            return super().evaluate(ins)
        result = self.numpy_client.evaluate(parameters_to_ndarrays(ins.parameters), ins.config)
        return EvaluateRes(_ok(), *_three_values(result, "evaluate", "loss"))

    def _lacks(self, method: str) -> bool:
        function = getattr(getattr(self.numpy_client, method), "__func__", None)
        return function is getattr(NumPyClient, method)


def _ok() -> Status:
    return Status(Code.OK, "Success")


def _three_values(result: Any, method: str, first: str) -> tuple[Any, Any, Any]:
    match result:
        case (value, count, metrics):
            return value, count, metrics
    raise TypeError(
        f"Expected {method} to return ({first}, num_examples, metrics) but got {result!r:.100}."
    )


def _model(arrays: Any) -> Parameters:
    # Each of these can be iterated, and would pass for a model of its rows or keys.
    if arrays is None or isinstance(arrays, np.ndarray | Mapping | str | bytes):
        raise TypeError(f"Expected a list of arrays as the model but got {type(arrays).__name__}.")
    return ndarrays_to_parameters(arrays)
