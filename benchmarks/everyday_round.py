"""Time FedAvg on one everyday model: `python everyday_round.py WORKLOAD WAY TEXT`.

Each way trains the module in place, from the same weights and over the same batches. So all end at
the same test loss, unless the model has dropout.
"""

import copy
import itertools
import json
import pathlib
import statistics
import sys
import time

import numpy as np
import torch
from everyday_models import WORKLOADS, Workload
from torch.nn.functional import cross_entropy
from workloads import TIMED_ROUNDS, Examples, peak_mib, time_rounds


def in_fedcontract(
    workload: Workload, module: torch.nn.Module, examples: list[Examples]
) -> list[float]:
    import fedcontract as fc

    clients = [fc.simulation.batches(client, workload.batch_size) for client in examples]
    spec = tuple(fc.TensorType(part.dtype, [None, *part.shape[1:]]) for part in examples[0])
    process = fc.learning.algorithms.build_weighted_fed_avg(
        lambda: fc.learning.models.from_torch_model(
            workload.torch_model(), loss=torch.nn.CrossEntropyLoss(), input_spec=spec
        ),
        fc.learning.optimizers.build_sgdm(workload.learning_rate),
    )
    state = process.initialize()

    def run_round(cohort: list[int]) -> None:
        nonlocal state
        state = process.next(state, [clients[client] for client in cohort]).state

    seconds = time_rounds(workload, run_round)
    process.get_model_weights(state).assign_weights_to(module)
    return seconds


def in_pfl(workload: Workload, module: torch.nn.Module, examples: list[Examples]) -> list[float]:
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.aggregate.weighting import WeightByDatapoints
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    clients = [[torch.from_numpy(part) for part in client] for client in examples]
    order = itertools.chain.from_iterable(map(workload.cohort, itertools.count()))
    module.loss = lambda x, y: cross_entropy(module.train()(x), y)
    module.metrics = lambda *batch: {}
    ends = [time.perf_counter()]

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            ends.append(time.perf_counter())
            return False, Metrics()

    data = FederatedDataset(lambda client: Dataset(clients[client]), lambda: next(order))
    FederatedAveraging().run(
        NNAlgorithmParams(1 + TIMED_ROUNDS, 10**6, workload.clients_per_round, 0),
        SimulatedBackend(data, None, postprocessors=[WeightByDatapoints()]),
        PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), 1.0)),
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=workload.learning_rate,
            local_batch_size=workload.batch_size,
        ),
        NNEvalHyperParams(None),
        callbacks=[Clock()],
        send_metrics_to_platform=False,
    )
    return np.diff(ends).tolist()


def in_a_loop(workload: Workload, module: torch.nn.Module, examples: list[Examples]) -> list[float]:
    """Plain PyTorch on one thread, with no metrics and no checks."""
    torch.set_num_threads(1)
    local = copy.deepcopy(module)
    optimizer = torch.optim.SGD(local.parameters(), workload.learning_rate)

    def run_round(cohort: list[int]) -> None:
        mean = [torch.zeros_like(weight) for weight in module.parameters()]
        count = sum(len(examples[client][1]) for client in cohort)
        for client in cohort:
            local.load_state_dict(module.state_dict())
            xs, ys = (torch.from_numpy(x).split(workload.batch_size) for x in examples[client])
            for x, y in zip(xs, ys, strict=True):
                optimizer.zero_grad()
                cross_entropy(local(x), y).backward()
                optimizer.step()
            for total, weight in zip(mean, local.parameters(), strict=True):
                total.add_(weight.detach(), alpha=len(examples[client][1]) / count)
        module.load_state_dict(dict(zip(module.state_dict(), mean, strict=True)))

    return time_rounds(workload, run_round)


WAYS = {"fedcontract": in_fedcontract, "pfl": in_pfl, "loop": in_a_loop}


def main(workload: Workload, way: str, text: pathlib.Path) -> None:
    module = workload.torch_model()
    seconds = WAYS[way](workload, module, workload.clients(text))
    ((x, y),) = workload.examples(np.random.default_rng(1), [500], text)
    with torch.no_grad():
        loss = cross_entropy(module.eval()(torch.from_numpy(x)), torch.from_numpy(y))
    result = {
        "library": way,
        "workload": workload.model,
        "first_round_s": round(seconds[0], 3),
        "round_s": round(statistics.median(seconds[1:]), 4),
        "peak_mib": peak_mib(),
        "test_loss": round(float(loss), 4),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(WORKLOADS[sys.argv[1]], sys.argv[2], pathlib.Path(sys.argv[3]))
