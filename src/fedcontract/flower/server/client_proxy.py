"""A client as a strategy sees it."""

from __future__ import annotations

import abc

from fedcontract.flower.common.typing import (
    DisconnectRes,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    GetParametersIns,
    GetParametersRes,
    GetPropertiesIns,
    GetPropertiesRes,
    Properties,
    ReconnectIns,
)


class ClientProxy(abc.ABC):
    """The server's handle to the client with the id `cid`. `group_id` is the round's number."""

    def __init__(self, cid: str) -> None:
        self.cid = cid
        self.properties: Properties = {}

    @abc.abstractmethod
    def get_properties(
        self, ins: GetPropertiesIns, timeout: float | None, group_id: int | None
    ) -> GetPropertiesRes:
        """Ask the client for its properties."""

    @abc.abstractmethod
    def get_parameters(
        self, ins: GetParametersIns, timeout: float | None, group_id: int | None
    ) -> GetParametersRes:
        """Ask the client for its model."""

    @abc.abstractmethod
    def fit(self, ins: FitIns, timeout: float | None, group_id: int | None) -> FitRes:
        """Have the client train a model."""

    @abc.abstractmethod
    def evaluate(
        self, ins: EvaluateIns, timeout: float | None, group_id: int | None
    ) -> EvaluateRes:
        """Have the client evaluate a model."""

    @abc.abstractmethod
    def reconnect(
        self, ins: ReconnectIns, timeout: float | None, group_id: int | None
    ) -> DisconnectRes:
        """Tell the client that the run is over."""
