"""FedAvg in fedcontract: `python fedcontract_api.py {torch|keras} WORKLOAD [TEXT]`.

`keras` serves the everyday models. The small ones run in Keras through `tff_api.py`.
"""

import functools
import sys

import numpy as np
from workloads import Examples, named, report, time_rounds

import fedcontract as fc

framework, workload = sys.argv[1], named(*sys.argv[2:])


def train(build, wrap, loss, clients: list[Examples]):
    """The seconds of each round, and a model with the last weights."""
    datasets = [fc.simulation.batches(client, workload.batch_size) for client in clients]
    spec = tuple(fc.TensorType(part.dtype, [None, *part.shape[1:]]) for part in clients[0])
    process = fc.learning.algorithms.build_weighted_fed_avg(
        lambda: wrap(build(), loss=loss, input_spec=spec),
        fc.learning.optimizers.build_sgdm(workload.learning_rate),
    )
    state = process.initialize()

    def run_round(cohort: list[int]) -> None:
        nonlocal state
        state = process.next(state, [datasets[client] for client in cohort]).state

    seconds, model = time_rounds(workload, run_round), build()
    process.get_model_weights(state).assign_weights_to(model)
    return seconds, model


def with_torch() -> tuple[list[float], float]:
    import torch
    import torch_models

    seconds, model = train(
        functools.partial(torch_models.build, workload),
        fc.learning.models.from_torch_model,
        torch.nn.CrossEntropyLoss(),
        torch_models.clients(workload),
    )
    return seconds, torch_models.test_loss(workload, model)


def with_keras() -> tuple[list[float], float]:
    import keras_twins

    # Its process must end before Keras loads, or the two together would set the peak of memory.
    weights = keras_twins.first_weights(workload)
    import keras

    seconds, model = train(
        functools.partial(keras_twins.build, workload, keras, weights),
        fc.learning.models.from_keras_model,
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        workload.clients(),
    )
    return seconds, workload.loss_of(lambda x: np.asarray(model(x)))


seconds, test_loss = {"torch": with_torch, "keras": with_keras}[framework]()
report(f"fedcontract {framework}", workload, seconds, test_loss)
