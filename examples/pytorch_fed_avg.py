"""Train a PyTorch model by federated averaging, with the library's robust aggregator.

Eight clients each hold one sector of the plane, and learn together which points lie in a circle.

Ends with: the model is right on over 95% of new points: True
"""

import numpy as np
import torch

import fedcontract as fc


def build_model():
    return torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))


def weights_of(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def model_with(weights):
    model = build_model()
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    return model


WEIGHTS = fc.to_type(
    {name: fc.TensorType(x.dtype, x.shape) for name, x in weights_of(build_model()).items()}
)
DATA = fc.SequenceType((fc.TensorType(np.float32, [None, 2]), fc.TensorType(np.int64, [None])))


@fc.python_computation(result=WEIGHTS)
def initial_weights():
    return weights_of(build_model())


@fc.python_computation(WEIGHTS, DATA, result=(WEIGHTS, np.float32, np.float32))
def train_locally(weights, batches):
    model, total_loss, examples = model_with(weights), 0.0, 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for x, y in batches:
        loss = torch.nn.functional.cross_entropy(model(torch.from_numpy(x)), torch.from_numpy(y))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total_loss, examples = total_loss + loss.item() * len(y), examples + len(y)
    delta = {name: trained - weights[name] for name, trained in weights_of(model).items()}
    return delta, total_loss / examples, examples


aggregator = fc.learning.robust_aggregator().create(WEIGHTS, fc.TensorType(np.float32))


@fc.federated_computation
def initialize():
    return fc.federated_zip(
        (fc.federated_eval(initial_weights, fc.SERVER), aggregator.initialize())
    )


@fc.federated_computation(initialize.type_signature.result, fc.FederatedType(DATA, fc.CLIENTS))
def next_round(state, data):
    weights, aggregator_state = state
    deltas, losses, sizes = fc.federated_map(train_locally, (fc.federated_broadcast(weights), data))
    mean = aggregator.next(aggregator_state, deltas, sizes)
    weights = fc.federated_map(lambda old, delta: old + delta, (weights, mean.result))
    return fc.federated_zip((weights, mean.state)), fc.federated_mean(losses, sizes)


def points(seed, count, first_angle, last_angle):
    random = np.random.default_rng(seed)
    radius, angle = random.uniform(0, 2, count), random.uniform(first_angle, last_angle, count)
    x = np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1)
    return x.astype(np.float32), (radius < 1).astype(np.int64)


edges = np.linspace(0, 2 * np.pi, 9)
clients = [fc.simulation.batches(points(n, 80, *edges[n : n + 2]), 20) for n in range(8)]

context = fc.backends.native.create_local_execution_context(seed=0)
with fc.framework.use_context(context):
    state = initialize()
    for round_number in range(1, 61):
        state, loss = next_round(state, clients)
        if round_number % 10 == 0:
            print(f"round {round_number}: loss {loss:.3f}")
context.executor.close()

x, y = points(8, 1000, 0, 2 * np.pi)
accuracy = np.mean(model_with(state[0])(torch.from_numpy(x)).argmax(1).numpy() == y)
print(f"accuracy {accuracy:.3f}")
print(f"the model is right on over 95% of new points: {accuracy > 0.95}")
