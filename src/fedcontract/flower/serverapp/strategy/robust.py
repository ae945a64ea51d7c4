"""What the strategies that a minority of nodes cannot steer have in common."""

from __future__ import annotations

from fedcontract.flower.aggregation.models import Model
from fedcontract.flower.aggregation.robust import orderable
from fedcontract.flower.app import RecordDict
from fedcontract.flower.serverapp.strategy.fedavg import FedAvg


class Robust(FedAvg):
    """Needs all the models of a round at once, and reads them a block at a time."""

    _keeps_models = True

    def _read_model(self, content: RecordDict) -> Model:
        return orderable(super()._read_model(content))
