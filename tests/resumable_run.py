"""A run with all that a checkpoint must hold. As a script: `resumable_run.py FOLDER ROUNDS`.

The checkpoints in `simulation/saved` come from it, so its process and data must stay as they are.
"""

import sys
from pathlib import Path

import numpy as np

import fedcontract as fc
from fedcontract.learning import templates

DATA = {
    f"client {index}": [np.float32([index, -batch]) for batch in range(1 + index % 3)]
    for index in range(12)
}


def build(*, private=True, size=2):
    """Moves a point towards the clients' data. Clients keep a count of their rounds.

    There is no model, so a process starts without TensorFlow, in a fraction of a second.
    """
    vector = fc.TensorType(np.float32, [size])
    weights = fc.federated_computation(
        lambda: fc.learning.ModelWeights([np.zeros(size, np.float32)], [])
    )
    weights_type = weights.type_signature.result
    start = fc.federated_computation(lambda: fc.federated_value({"label": "points"}, fc.SERVER))

    def on_client(weights, points, visits):
        pull = weights.trainable[0] - fc.sequence_sum(points) / fc.sequence_length(points)
        return templates.ClientResult([pull / (1 + visits)], 1.0), visits + 1

    members = weights_type, fc.SequenceType(vector), np.int32

    @fc.federated_computation(
        start.type_signature.result, *(fc.FederatedType(x, fc.CLIENTS) for x in members)
    )
    def work(state, weights, points, visits):
        result, visits = fc.federated_map(on_client, (weights, points, visits))
        return templates.ClientWorkOutput(state, result, state, client_states=visits)

    factory = fc.aggregators.DifferentiallyPrivateFactory.gaussian_adaptive(
        0.3 * private, 6, clipped_count_stddev=1.0
    )
    schedule = fc.learning.optimizers.build_adam(lambda number: 0.5 / (1 + number))
    return templates.compose_learning_process(
        weights,
        templates.build_broadcast_process(weights_type),
        templates.ClientWorkProcess(
            start, work, initialize_client_fn=fc.federated_computation(lambda: 0)
        ),
        factory.create(weights_type.trainable),
        templates.build_apply_optimizer_finalizer(schedule, weights_type),
        privacy=factory.privacy,
    )


def run(folder, rounds, process=None, **options):
    settings = {
        "sampling": "poisson",
        "clients_per_round": 6,
        "dropout_rate": 0.2,
        "noise_key": 1,
        "seed": 4,
    }
    return fc.simulation.train(
        process or build(),
        DATA,
        rounds=rounds,
        checkpoint_dir=folder,
        progress=False,
        **settings | options,
    )


if __name__ == "__main__":
    run(
        Path(sys.argv[1]),
        int(sys.argv[2]),
        callbacks=[lambda history: print(len(history), flush=True)],
    )
