"""The baseline of plain PyTorch on one thread: `python hand_looped.py WORKLOAD [TEXT]`.

It computes no metrics and checks nothing.
"""

import copy
import sys

import torch
import torch_models
from workloads import named, report, time_rounds

torch.set_num_threads(1)
workload = named(*sys.argv[1:])
clients, model = torch_models.clients(workload), torch_models.build(workload)
local = copy.deepcopy(model)
optimizer = torch.optim.SGD(local.parameters(), workload.learning_rate)


def run_round(cohort: list[int]) -> None:
    mean = [torch.zeros_like(weight) for weight in model.parameters()]
    count = sum(len(clients[client][1]) for client in cohort)
    for client in cohort:
        local.load_state_dict(model.state_dict())
        xs, ys = (torch.from_numpy(part).split(workload.batch_size) for part in clients[client])
        for x, y in zip(xs, ys, strict=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(local(x), y).backward()
            optimizer.step()
        for total, weight in zip(mean, local.parameters(), strict=True):
            total.add_(weight.detach(), alpha=len(clients[client][1]) / count)
    model.load_state_dict(dict(zip(model.state_dict(), mean, strict=True)))


seconds = time_rounds(workload, run_round)
report("hand-looped", workload, seconds, torch_models.test_loss(workload, model))
