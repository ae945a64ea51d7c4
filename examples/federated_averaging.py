"""Fit the line y = 3x + 1 by federated averaging, on clients that each see one stretch of it.

Ends with: y = 3.00x + 1.00
"""

import keras
import numpy as np

import fedcontract as fc


def client_data(start):
    x = np.linspace(start, start + 0.5, 20, dtype=np.float32).reshape(-1, 1)
    return fc.simulation.batches({"x": x, "y": 3 * x + 1}, batch_size=5)


def model_fn():
    line = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="zeros")])
    column = fc.TensorType(np.float32, [None, 1])
    return fc.learning.models.from_keras_model(
        line, loss=keras.losses.MeanSquaredError(), input_spec={"x": column, "y": column}
    )


clients = [client_data(start) for start in (-1.0, -0.5, 0.0, 0.5)]
training = fc.learning.algorithms.build_weighted_fed_avg(
    model_fn, client_optimizer_fn=fc.learning.optimizers.build_sgdm(learning_rate=0.1)
)

state = training.initialize()
for round_number in range(1, 61):
    state, metrics = training.next(state, clients)
    if round_number % 10 == 0:
        print(f"round {round_number}: loss {metrics['client_work']['train']['loss']:.5f}")

slope, intercept = training.get_model_weights(state).trainable
print(f"y = {slope.item():.2f}x + {intercept.item():.2f}")
