"""The time of a whole step of DP-SGD, beside Opacus': sampling, gradients, clip, noise and update.

fedcontract trains one client with `simulation.train`, and a round's own cost is shared among its
steps. Opacus takes as many steps after each round, because a machine's speed drifts.
"""

import argparse
import copy
import os
import time
import warnings

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="*", default=["mlp", "cnn"])
parser.add_argument("--batch", type=int, default=256, help="expected examples (%(default)s)")
parser.add_argument("--steps", type=int, default=10, help="steps of each turn (%(default)s)")
parser.add_argument("--turns", type=int, default=7, help="timed turns of each (%(default)s)")
parser.add_argument("--threads", type=int, default=1, help="for PyTorch and NumPy (%(default)s)")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--processor-time", action="store_true", help="for a machine that is busy")
options = parser.parse_args()
clock = time.process_time if options.processor_time else time.perf_counter

# The libraries read these when they are imported.
os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(options.threads))
if options.device == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import numpy as np  # noqa: E402
import torch  # noqa: E402
from opacus import GradSampleModule  # noqa: E402
from opacus.grad_sample import GradSampleModuleFastGradientClipping  # noqa: E402
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping  # noqa: E402
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping  # noqa: E402
from torch import nn  # noqa: E402

import fedcontract as fc  # noqa: E402
from fedcontract.ir import discrete_gaussian  # noqa: E402

EXAMPLES, CLIP, NOISE_MULTIPLIER, LEARNING_RATE = 15_000, 1.0, 1.0, 0.1
SAMPLING_RATE = options.batch / EXAMPLES
MODELS = {
    "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)),
    "cnn": lambda: nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    ),
}


def with_opacus(module, x, y, *, ghost=False):
    """The data is on the device, and is sampled without a `DataLoader`, which would be slower."""
    module, loss = module.to(options.device), nn.CrossEntropyLoss()
    x, y = (torch.from_numpy(array).to(options.device) for array in (x, y))
    optimizer = (DPOptimizerFastGradientClipping if ghost else DPOptimizer)(
        torch.optim.SGD(module.parameters(), LEARNING_RATE),
        noise_multiplier=NOISE_MULTIPLIER,
        max_grad_norm=CLIP,
        expected_batch_size=options.batch,
    )
    if ghost:
        module = GradSampleModuleFastGradientClipping(module, max_grad_norm=CLIP)
        loss = DPLossFastGradientClipping(module, optimizer, loss)
    else:
        module = GradSampleModule(module)

    def take_steps():
        for _ in range(options.steps):
            drawn = torch.rand(len(x), device=options.device) < SAMPLING_RATE
            optimizer.zero_grad()
            loss(module(x[drawn]), y[drawn]).backward()
            optimizer.step()
        next(module.parameters()).sum().item()  # This waits for a GPU.

    return take_steps


def compare(name):
    random, module = np.random.default_rng(0), MODELS[name]()
    x, y = random.random((EXAMPLES, 1, 28, 28), np.float32), random.integers(10, size=EXAMPLES)
    process = fc.learning.algorithms.build_dp_sgd_fed_avg(
        fc.learning.models.from_torch_model(
            module, loss=nn.CrossEntropyLoss(), input_spec=(x[:1], y[:1])
        ),
        fc.learning.optimizers.build_sgdm(LEARNING_RATE),
        clip=CLIP,
        noise_multiplier=NOISE_MULTIPLIER,
        sampling_rate=SAMPLING_RATE,
        steps_per_round=options.steps,
        expected_batch_size=options.batch,
    )
    size = sum(weight.numel() for weight in module.parameters())
    others = {
        "Opacus": with_opacus(copy.deepcopy(module), x, y),
        "Opacus with ghost clipping": with_opacus(copy.deepcopy(module), x, y, ghost=True),
        "fedcontract's noise alone": lambda: [
            discrete_gaussian.sample(os.urandom(32), size) for _ in range(options.steps)
        ],
    }
    ends = [clock()]

    def after_round(*_):
        ends.append(clock())
        for take_steps in others.values():
            take_steps()
            ends.append(clock())

    fc.simulation.train(
        process, {"site": (x, y)}, rounds=1 + options.turns, callbacks=[after_round], progress=False
    )
    # The first turn holds tracing and compilation.
    seconds = np.diff(ends).reshape(1 + options.turns, -1)[1:].T / options.steps
    for entrant, times in zip(["fedcontract", *others], seconds, strict=True):
        ratios = times / seconds[1]
        print(
            f"{name}, {entrant}: {1000 * np.median(times):.1f} ms a step, "
            f"{np.median(ratios):.2f} times Opacus' ({ratios.min():.2f} to {ratios.max():.2f})"
        )


if options.device == "cuda" and not torch.cuda.is_available():
    parser.error("PyTorch sees no GPU")
if unknown := set(options.models) - MODELS.keys():
    parser.error(f"there is no model {min(unknown)}: choose among {', '.join(MODELS)}")
warnings.filterwarnings("ignore", "Full backward hook is firing")
for model in options.models:
    compare(model)
