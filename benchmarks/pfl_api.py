"""FedAvg in pfl, on PyTorch: `python pfl_api.py WORKLOAD [TEXT]`."""

import sys
import time

import numpy as np
import torch
import torch_models
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from workloads import TIMED_ROUNDS, named, report

workload, rounds = named(*sys.argv[1:]), 1 + TIMED_ROUNDS
# On a GPU, pfl is at its fastest if all clients' data is there from the start.
device = "cuda" if torch.cuda.is_available() else "cpu"
clients = [[torch.from_numpy(x).to(device) for x in own] for own in torch_models.clients(workload)]
sampled = iter([client for number in range(rounds + 1) for client in workload.cohort(number)])
population = FederatedDataset(lambda client: Dataset(clients[client]), lambda: next(sampled))
model = torch_models.build(workload)
model.metrics = lambda *batch: {}


class Stopwatch(TrainingProcessCallback):
    def __init__(self):
        self.laps = [time.perf_counter()]

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        getattr(torch, device).synchronize()
        self.laps.append(time.perf_counter())
        return False, Metrics()


wrapped = PyTorchModel(model, torch.optim.SGD, torch.optim.SGD(model.parameters(), 1.0))
stopwatch = Stopwatch()
FederatedAveraging().run(
    NNAlgorithmParams(rounds, 10**6, workload.clients_per_round, 0),
    SimulatedBackend(population, None, postprocessors=[WeightByDatapoints()]),
    wrapped,
    NNTrainHyperParams(
        local_num_epochs=1,
        local_learning_rate=workload.learning_rate,
        local_batch_size=workload.batch_size,
    ),
    NNEvalHyperParams(None),
    callbacks=[stopwatch],
    send_metrics_to_platform=False,
)
seconds = np.diff(stopwatch.laps).tolist()
report("pfl", workload, seconds, torch_models.test_loss(workload, model.cpu()))
