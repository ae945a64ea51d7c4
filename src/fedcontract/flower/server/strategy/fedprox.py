"""FedProx."""

from __future__ import annotations

from typing import Any

from fedcontract.flower.common.typing import FitIns, Parameters
from fedcontract.flower.server.client_manager import ClientManager
from fedcontract.flower.server.client_proxy import ClientProxy
from fedcontract.flower.server.strategy.fedavg import FedAvg


class FedProx(FedAvg):
    """FedAvg with `proximal_mu` in each fit config (Li et al., 2020). Clients add the penalty."""

    def __init__(self, *, proximal_mu: float, **options: Any) -> None:
        super().__init__(**options)
        self.proximal_mu = proximal_mu

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        instructions = super().configure_fit(server_round, parameters, client_manager)
        for _, ins in instructions:
            ins.config["proximal_mu"] = self.proximal_mu
        return instructions
