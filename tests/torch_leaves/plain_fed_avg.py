"""FedAvg as a loop of plain PyTorch, and a comparison of fedcontract's with it."""

import copy

import torch

import fedcontract as fc

RATE, ROUNDS = 1 / 16, 2  # An optimizer holds its rate as a float32.


def call(module, x):
    if isinstance(x, dict):
        return module(**x)
    return module(*x) if isinstance(x, tuple) else module(x)


def tensors_of(module):
    return dict(module.named_parameters()) | dict(module.named_buffers())


def optimizer_of(parameters, kind=torch.optim.SGD, **settings):
    return kind(parameters, RATE, **settings)


def plain_fed_avg(module, loss, clients, *, prepare=lambda module: module.train(), **sgd):
    """A trained copy of a module, and the last round's loss. It uses nothing of fedcontract."""
    server = copy.deepcopy(module)
    sizes = [sum(len(y) for _, y in batches) for batches in clients]
    for _ in range(ROUNDS):
        trained, total = [], 0.0
        for batches in clients:
            local = copy.deepcopy(server)
            prepare(local)
            optimizer = optimizer_of(local.parameters(), **sgd)
            for x, y in batches:
                optimizer.zero_grad()
                value = loss(call(local, x), y)
                value.backward()
                optimizer.step()
                total += value.item() * len(y)
            trained.append(tensors_of(local))
        with torch.no_grad():
            for name, own in tensors_of(server).items():
                pairs = zip(trained, sizes, strict=True)
                change = sum((x[name].double() - own.double()) * n for x, n in pairs) / sum(sizes)
                if change.any():
                    own.copy_(own + (change if own.is_floating_point() else change.round()))
    return server, total / sum(sizes)


def clients_of(make_batch, sizes=((4, 4, 1), (3, 2))):
    """Clients with batches of the given sizes. `make_batch(rows)` draws one."""
    torch.manual_seed(1)
    return [[make_batch(rows) for rows in client] for client in sizes]


def wrapped(module, loss, clients, **options):
    options.setdefault("input_spec", clients[0][0])
    return fc.learning.models.from_torch_model(module, loss=loss, **options)


def fed_avg(model, clients, **sgd):
    """The weights after fedcontract's FedAvg, and the last round's metrics."""
    process = fc.learning.algorithms.build_weighted_fed_avg(
        model, lambda parameters: optimizer_of(parameters, **sgd)
    )
    state = process.initialize()
    for _ in range(ROUNDS):
        state, metrics = process.next(state, clients)
    return process.get_model_weights(state), metrics["client_work"]["train"]


def largest_difference(first, second):
    pairs = zip(tensors_of(first).values(), tensors_of(second).values(), strict=True)
    return max((a.double() - b.double()).abs().max().item() for a, b in pairs if a.numel())


def assert_as_plain(module, loss, clients, *, model=None, tolerance=2e-6, sgd=None, **plain):
    """Check that two rounds give the plain loop's weights and loss. Return the trained module."""
    expected, expected_loss = plain_fed_avg(module, loss, clients, **plain, **sgd or {})
    found = copy.deepcopy(module)
    weights, metrics = fed_avg(model or wrapped(module, loss, clients), clients, **sgd or {})
    assert largest_difference(module, found) == 0
    weights.assign_weights_to(found)
    difference = largest_difference(found, expected)
    moved = max(
        (a - b).abs().max().item()
        for a, b in zip(module.parameters(), expected.parameters(), strict=True)
    )
    print(f"largest difference {difference:.1e}, largest step {moved:.1e}")
    assert difference <= tolerance < moved / 10
    assert abs(metrics["loss"] - expected_loss) <= 1e-5 * max(1, expected_loss)
    return found


class Apply(torch.nn.Module):
    """A module that calls `function(self, *inputs)`, with the given modules and parameters."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)
