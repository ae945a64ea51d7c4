"""A function that makes a PyTorch optimizer becomes a rule that takes PyTorch's steps."""

import functools

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import StepLR

import fedcontract as fc

optimizers = fc.learning.optimizers
RNG = np.random.default_rng(0)
WEIGHTS = [RNG.normal(size=shape).astype(np.float32) for shape in [(3, 2), (3,), ()]]
# They shrink, so that amsgrad's peak differs from the second moment.
GRADIENTS = [[np.float32(RNG.normal(size=w.shape) / 2**n) for w in WEIGHTS] for n in range(6)]
ADAM_SETTINGS = [
    {},
    {"betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0},
    {"betas": (0.5, 0.6), "amsgrad": True},
    {"weight_decay": 0.3, "maximize": True},
    {"weight_decay": 0.3, "fused": True},
]
SETTINGS = [
    (SGD, {}),
    (SGD, {"weight_decay": 0.3, "dampening": 0.5}),
    (SGD, {"momentum": 0.9, "foreach": True}),
    (SGD, {"momentum": 0.9, "dampening": 0.4}),
    (SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.3, "maximize": True}),
    (SGD, {"lr": torch.tensor(0.2), "maximize": True}),
    (Adam, {"weight_decay": 0.3, "decoupled_weight_decay": True}),
    *((kind, settings) for kind in (Adam, AdamW) for settings in ADAM_SETTINGS),
]


def steps_of_torch(factory, weights=WEIGHTS, gradients=GRADIENTS, schedule=None):
    parameters = [torch.nn.Parameter(torch.tensor(w)) for w in weights]
    optimizer = factory(parameters)
    for count, step in enumerate(gradients):
        for parameter, gradient in zip(parameters, step, strict=True):
            parameter.grad = torch.tensor(gradient)
        if schedule:
            optimizer.param_groups[0]["lr"] = schedule(count)
        optimizer.step()
    return [parameter.detach().numpy() for parameter in parameters]


def our_steps(given, weights=WEIGHTS, gradients=GRADIENTS):
    optimizer, traced = optimizers.to_optimizer(given), fc.federated_computation(lambda x: x)

    @fc.federated_computation
    def run(weights, gradients):
        state = traced(optimizers.first_state(optimizer, weights))
        for step in gradients:
            state, weights = optimizers.step(optimizer, state, weights, step, 0)
        return weights

    return run(weights, gradients)


def assert_close(found, expected, tolerance=1e-5):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.float32(ours), theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("kind", "settings"), SETTINGS)
def test_the_steps_are_those_of_pytorch(kind, settings):
    factory = functools.partial(kind, **{"lr": 0.1} | settings)
    assert_close(our_steps(factory), steps_of_torch(factory))


@pytest.mark.parametrize(
    "factory",
    [
        Adam,
        lambda parameters: SGD(filter(lambda p: p.requires_grad, parameters), 0.1),
        lambda parameters: SGD([{"params": parameters, "lr": 0.3, "name": "all"}], lr=0.1),
    ],
)
def test_any_function_that_keeps_all_parameters_together_will_do(factory):
    assert_close(our_steps(factory), steps_of_torch(factory))


@pytest.mark.parametrize(
    "schedule", [lambda n: 0.2 * 0.5 ** (n // 2), lambda n: torch.cos(torch.as_tensor(n) / 5) / 5]
)
def test_a_schedule_sets_the_rate_as_a_scheduler_does(schedule):
    factory = functools.partial(AdamW, weight_decay=0.3)
    scheduled = optimizers.schedule_learning_rate(optimizers.to_optimizer(factory), schedule)
    assert_close(our_steps(scheduled), steps_of_torch(factory, schedule=schedule))


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        (np.float16, functools.partial(Adam, lr=0.1)),
        (ml_dtypes.bfloat16, functools.partial(Adam, lr=0.1)),
        (ml_dtypes.bfloat16, optimizers.build_adam(0.1, epsilon=1e-10)),
    ],
)
def test_narrow_weights_take_the_step_of_float32_ones(dtype, given):
    weights = [np.array([1, -0.5, 0.25], dtype)]
    gradients = [[np.array([1e-4, -2, 0], dtype)]] * 4
    wide = fc.arrays.map_structure(np.float32, (weights, gradients))
    (found,) = our_steps(given, weights, gradients)
    assert found.dtype == dtype
    assert_close([found], steps_of_torch(functools.partial(Adam, lr=0.1), *wide), 0.01)


def test_an_optimizer_of_your_own_may_be_written_in_pytorch_and_scheduled():
    class Signed(optimizers.Optimizer):
        def initialize(self, specs):
            return {"learning_rate": 0.0}

        def next(self, state, weights, gradients):
            pairs = zip(weights, gradients, strict=True)
            return state, [w - state["learning_rate"] * torch.sign(g) for w, g in pairs]

    scheduled = optimizers.schedule_learning_rate(Signed(), lambda n: 0.5 if n < 1 else 0.25)
    assert our_steps(scheduled, [np.float32(1)], [[np.float32(3)]] * 3) == [0]


def test_algorithms_can_read_the_rate_and_the_momentum():
    def sgd(**settings):
        return optimizers.to_optimizer(functools.partial(SGD, lr=0.5, **settings))

    assert optimizers.learning_rate(sgd(), 0) == 0.5
    assert optimizers.momentum(sgd(momentum=0.25)) == 0.25
    for name in ("nesterov", "dampening", "maximize", "weight_decay"):
        with pytest.raises(TypeError, match="needs SGD"):
            optimizers.momentum(sgd(momentum=0.25, **{name: True}))
    with pytest.raises(TypeError, match="needs plain SGD"):
        optimizers.learning_rate(sgd(maximize=True), 0)


OTHERS = [torch.nn.Parameter(torch.zeros(1))]


def after(change):
    def factory(parameters):
        optimizer = SGD(parameters)
        change(optimizer, parameters)
        return optimizer

    return factory


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (SGD(OTHERS), "SGD is bound to one module's parameters"),
        (lambda: Adam(OTHERS), "Adam is bound to one module's parameters"),
        (lambda _: SGD(OTHERS), "other parameters"),
        (lambda ps: SGD([p for p in ps if p.ndim > 1]), "other parameters"),
        (lambda ps: SGD([p for p in ps if p.numel() < 5]), "other parameters"),
        (lambda ps: SGD(ps[:2]), r"other parameters(.|\n)*ps\[:2\]"),
        (lambda ps: SGD([{"params": ps[:1]}, {"params": ps[1:]}]), "2 parameter groups"),
        (lambda ps: SGD(ps, lr=1 / len(ps)), "settings that change"),
        (torch.optim.RMSprop, "RMSprop is not supported"),
        (type("SGD", (SGD,), {}), r"\.SGD is not supported"),
        (functools.partial(SGD, differentiable=True), "differentiable=True"),
        (functools.partial(SGD, lr=-1), "Invalid learning rate"),
        (lambda ps: StepLR(SGD(ps), 1), "a scheduler"),
        (after(lambda optimizer, _: StepLR(optimizer, 1)), "a scheduler"),
        (after(lambda optimizer, _: optimizer.register_step_pre_hook(print)), "hooks"),
        (after(lambda _, ps: ps[0].register_hook(torch.sign)), "hooks"),
        (after(lambda _, ps: ps[0].requires_grad_(False)), "other parameters"),
        (after(lambda optimizer, ps: optimizer.state[ps[0]].update(step=3)), "earlier steps"),
        (optimizers.build_adam, "must make a PyTorch optimizer"),
        (lambda round_number: 0.1, "It returned a float"),
    ],
)
def test_what_is_not_translated_is_refused_by_name(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        our_steps(given)


def test_a_schedule_in_pytorch_also_runs_outside_a_computation():
    sgd = optimizers.build_sgdm(lambda n: torch.tensor(0.5) ** n)
    assert sgd.next(sgd.initialize(np.ones(1)), np.ones(1), np.ones(1))[1] == 0
