"""Train a PyTorch model by federated averaging, with the library's robust aggregator.

Eight clients each hold one sector of the plane, and learn together which points lie in a circle.

Ends with: the model is right on over 95% of new points: True
"""

import math

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedcontract as fc


def points(count, first_angle, last_angle):
    radius, angle = 2 * torch.rand(count), torch.empty(count).uniform_(first_angle, last_angle)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], 1), (radius < 1).long()


torch.manual_seed(0)
sector = math.tau / 8
clients = {
    f"sector-{n}": TensorDataset(*points(80, n * sector, (n + 1) * sector)) for n in range(8)
}
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
batch = fc.TensorType(np.float32, [None, 2]), fc.TensorType(np.int64, [None])

process = fc.learning.algorithms.build_weighted_fed_avg(
    lambda: fc.learning.models.from_torch_model(
        model, loss=nn.CrossEntropyLoss(), input_spec=batch
    ),
    lambda parameters: torch.optim.SGD(parameters, lr=0.2),
    model_aggregator=fc.learning.robust_aggregator(),
)
history = fc.simulation.train(process, clients, rounds=60, batch_size=20)
for number in range(10, 61, 10):
    print(f"round {number}: loss {history.series('train/loss')[number]:.3f}")

history.weights.assign_weights_to(model)
x, y = points(1000, 0, math.tau)
accuracy = (model(x).argmax(1) == y).float().mean().item()
print(f"accuracy {accuracy:.3f}")
print(f"the model is right on over 95% of new points: {accuracy > 0.95}")
