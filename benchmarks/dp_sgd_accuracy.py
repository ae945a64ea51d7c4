"""The accuracy of DP-SGD on Fashion-MNIST: four sites, beside Opacus on the pooled images.

Both sides have the same network, first weights, sampling rate, clip, steps and noise multiplier,
and so the same epsilon by the same accountant. The folder holds the data set's four IDX files.
"""

import argparse
import time

import numpy as np
import torch
from torch import nn

import fedcontract as fc

SITES, ROUNDS, STEPS_PER_ROUND = 4, 50, 5
STEPS = ROUNDS * STEPS_PER_ROUND
SAMPLING_RATE, CLIP, LEARNING_RATE, DELTA = 0.02, 1.0, 2.0, 1e-5


def network():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


def train_pooled(module, x, y, noise_multiplier, seed):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    x, y, wrapped = torch.from_numpy(x), torch.from_numpy(y), GradSampleModule(module)
    optimizer = DPOptimizer(
        torch.optim.SGD(module.parameters(), LEARNING_RATE),
        noise_multiplier=noise_multiplier,
        max_grad_norm=CLIP,
        expected_batch_size=SAMPLING_RATE * len(x),
    )
    for _ in range(STEPS):
        drawn = torch.rand(len(x)) < SAMPLING_RATE
        optimizer.zero_grad()
        nn.functional.cross_entropy(wrapped(x[drawn]), y[drawn]).backward()
        optimizer.step()
    return fc.audit.epsilon_of({(SAMPLING_RATE, noise_multiplier): STEPS}, DELTA)


def train_at_sites(module, x, y, noise_multiplier, seed):
    sites = {f"site {at}": (x[at::SITES], y[at::SITES]) for at in range(SITES)}
    process = fc.learning.algorithms.build_dp_sgd_fed_avg(
        fc.learning.models.from_torch_model(
            module, loss=nn.CrossEntropyLoss(), input_spec=(x[:1], y[:1])
        ),
        fc.learning.optimizers.build_sgdm(LEARNING_RATE),
        clip=CLIP,
        noise_multiplier=noise_multiplier,
        sampling_rate=SAMPLING_RATE,
        steps_per_round=STEPS_PER_ROUND,
        expected_batch_size=SAMPLING_RATE * len(x) / SITES,
    )
    history = fc.simulation.train(
        process, sites, rounds=ROUNDS, delta=DELTA, seed=seed, progress=False
    )
    history.weights.assign_weights_to(module)
    return history[-1].metrics["epsilon"]


def prepared(images, labels):
    return images[:, None].astype(np.float32) / 127.5 - 1, labels.astype(np.int64)


SIDES = {"opacus": train_pooled, "fedcontract": train_at_sites}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
parser.add_argument("--epsilons", nargs="+", type=float, default=[1, 3, 8])
parser.add_argument("--seeds", nargs="+", type=int, default=[0])
options = parser.parse_args()

train, test = (prepared(*x) for x in fc.simulation.datasets.load_idx(options.folder))
for epsilon in options.epsilons:
    multiplier = fc.audit.noise_multiplier_of(
        epsilon, DELTA, count=STEPS, sampling_rate=SAMPLING_RATE
    )
    for side in options.sides:
        for seed in options.seeds:
            torch.manual_seed(seed)
            module, started = network(), time.process_time()
            spent = SIDES[side](module, *train, multiplier, seed)
            with torch.no_grad():
                accuracy = np.mean(module(torch.from_numpy(test[0])).argmax(1).numpy() == test[1])
            print(
                f"{side}, seed {seed}: noise multiplier {multiplier:.3f}, epsilon {spent:.3f}, "
                f"accuracy {accuracy:.1%}, {time.process_time() - started:.0f} s of processor time",
                flush=True,
            )
