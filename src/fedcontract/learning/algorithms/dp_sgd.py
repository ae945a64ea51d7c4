"""FedAvg whose clients train by DP-SGD: Abadi et al., arXiv 1607.00133."""

from __future__ import annotations

import math
from typing import Any

from fedcontract.learning import blocks, optimizers
from fedcontract.learning.blocks import Client, ClientOutput, ClientWeighting, Update
from fedcontract.learning.templates import LearningProcess
from fedcontract.tracing.intrinsics import sequence_record_sum


def build_dp_sgd_fed_avg(
    model_fn: Any,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    *,
    clip: float,
    noise_multiplier: float,
    sampling_rate: float,
    steps_per_round: int,
    expected_batch_size: float,
    **options: Any,
) -> LearningProcess:
    """FedAvg with a guarantee for each example. A client's data is a sequence of single examples.

    In each step, a client draws each example with the chance `sampling_rate`, clips its gradient,
    and adds noise to the sum. It divides by `expected_batch_size`, because the true number is
    private. Nothing else reads the examples, so `audit.report(process.next)` proves an epsilon.
    """
    for name, value in {"clip": clip, "expected_batch_size": expected_batch_size}.items():
        if value is None or not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, but is {value!r}.")
    model, optimizer = blocks.local_model(model_fn), optimizers.to_optimizer(client_optimizer_fn)
    gradient_of = blocks.example_gradient(model)
    mechanism = {"clip": clip, "noise_multiplier": noise_multiplier, "sampling_rate": sampling_rate}

    def client_step(client: Client) -> ClientOutput:
        def noisy_gradient(weights: Any) -> Any:
            total = sequence_record_sum(client.data, lambda x: gradient_of(weights, x), **mechanism)
            return total / float(expected_batch_size)

        trained = blocks.take_steps(model, optimizer, client, steps_per_round, noisy_gradient)
        return ClientOutput(Update.between(before=client.weights, after=trained.weights), trained)

    settings = mechanism | {
        "client_optimizer": optimizer,
        "steps_per_round": steps_per_round,
        "expected_batch_size": expected_batch_size,
    }
    options.setdefault("client_weighting", ClientWeighting.UNIFORM)  # No examples are counted.
    return blocks.build_process(
        blocks.Algorithm("DP-SGD", model, client_step, on_examples=True, settings=settings),
        server_optimizer_fn,
        **options,
    )
