"""FedAvg on PyTorch models, with many clients at once against one after another.

It uses the GPU if PyTorch sees one. The two ways take turns in one process. It also counts the ATen
calls that would each launch a kernel, since those are what a small model waits for on a GPU.
"""

import argparse
import contextlib
import pathlib
import sys
import time
from unittest import mock

import numpy as np
import torch
import torch_models
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import LANGUAGE_MODELS, WORKLOADS, named

import fedcontract as fc
from fedcontract.torch import devices

WITHOUT_KERNEL = ("aten.empty", "aten.new_empty", "aten._unsafe_view", "aten.lift_fresh")


class Launches(TorchDispatchMode):
    """Counts this thread's calls, but for views and allocations."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not (op.is_view or str(op).startswith(WITHOUT_KERNEL))
        return op(*args, **kwargs or {})


class OnThisThread(fc.framework.LocalExecutor):
    def _run_on_threads(self, work):
        return work.merge(chunk.run() for chunk in work.chunks())


@contextlib.contextmanager
def using(executor):
    context = fc.framework.ExecutionContext(executor)
    with contextlib.closing(executor), fc.framework.use_context(context):
        yield


def process_for(workload, clients):
    loss, spec = torch.nn.CrossEntropyLoss(), clients[0].element_spec
    return fc.learning.algorithms.build_weighted_fed_avg(
        fc.learning.models.from_torch_model(
            torch_models.build(workload), loss=loss, input_spec=spec
        ),
        fc.learning.optimizers.build_sgdm(workload.learning_rate),
    )


def launches(process, clients, vectorize: bool) -> int:
    """The calls in a round after the first. A CPU takes the steps that a GPU would."""
    state = process.initialize()
    with using(OnThisThread(vectorize=vectorize)):
        with mock.patch.object(devices, "is_accelerator", return_value=True):
            process.next(state, clients)
        with Launches() as counter:
            process.next(state, clients)
    return counter.count


def timed(process, clients, vectorize: bool) -> tuple[float, float, float]:
    """The seconds of a round, those of the processor, and the training loss."""
    state = process.initialize()
    with using(fc.framework.LocalExecutor(vectorize=vectorize)):
        wall, processor = time.perf_counter(), time.process_time()
        loss = process.next(state, clients).metrics["client_work"]["train"]["loss"]
        return time.perf_counter() - wall, time.process_time() - processor, loss


def row(workload, turns: int) -> str:
    examples = torch_models.clients(workload)[: workload.clients_per_round]
    clients = [fc.simulation.batches(own, workload.batch_size) for own in examples]
    process = process_for(workload, clients)
    rounds = [[timed(process, clients, way) for way in (False, True)] for _ in range(1 + turns)]
    wall, processor, loss = np.median(rounds[1:], axis=0).T
    if not np.isclose(*loss, rtol=1e-3):
        sys.exit(f"On {workload.name}, the losses differ, so the two did not do the same work.")
    process = process_for(workload, clients)
    calls = [f"{launches(process, clients, way):,}" for way in (False, True)]
    cells = [*calls, *(f"{seconds:.3f}" for seconds in (*wall, *processor))]
    return f"| `{workload.name}` | {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", help="a plain text, without which the language models are left out"
    )
    parser.add_argument("--workloads", nargs="*", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--turns", type=int, default=5, help="rounds to time (%(default)s)")
    options = parser.parse_args()
    if options.turns < 1:
        parser.error("--turns must be at least 1")
    if options.text and not pathlib.Path(options.text).is_file():
        parser.error(f"{options.text} is not a file")
    print(f"On {devices.device_name()}, one by one and then at once:\n")
    print("| Workload | Calls | at once | Seconds | at once | Processor seconds | at once |")
    print("| --- " * 7 + "|")
    for name in options.workloads:
        if options.text or name not in LANGUAGE_MODELS:
            print(row(named(name, options.text), options.turns), flush=True)
