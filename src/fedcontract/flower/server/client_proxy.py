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
    """Stands for the client with the id `cid`. `group_id` is the number of the round."""

    def __init__(self, cid: str) -> None:
        self.cid = cid
        self.properties: Properties = {}

    @abc.abstractmethod
    def get_properties(
        self, ins: GetPropertiesIns, timeout: float | None, group_id: int | None
    ) -> GetPropertiesRes:
        """What the client says about itself."""

    @abc.abstractmethod
    def get_parameters(
        self, ins: GetParametersIns, timeout: float | None, group_id: int | None
    ) -> GetParametersRes:
        """The client's model."""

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
