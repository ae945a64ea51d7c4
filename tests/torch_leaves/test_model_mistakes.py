"""What would not train as in a plain loop is refused, and the module is left as it was."""

import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch_leaves.plain_fed_avg import Apply

import fedcontract as fc

LOSS = nn.CrossEntropyLoss()
X, Y = fc.TensorType(torch.float32, [None, 2]), fc.TensorType(torch.int64, [None])
calls = 0


def build(module, loss=LOSS, input_spec=(X, Y), **options):
    model = fc.learning.models.from_torch_model(module, loss=loss, input_spec=input_spec, **options)
    return fc.learning.algorithms.build_fed_sgd(model)


class Stateful(nn.Linear):
    def __init__(self, change):
        super().__init__(2, 2)
        self.change, self.steps, self.hidden, self.is_first = change, 0, None, True
        self.history, self.schedule = [], types.SimpleNamespace(heat=1.0)
        self.rng = np.random.default_rng(0)
        self.plain = torch.zeros(())
        self.register_buffer("low", torch.full((2,), torch.inf))

    def forward(self, x):
        self.change(self, x)
        return super().forward(x)


def count(self, x):
    self.steps += 1


def carry(self, x):
    self.hidden = x.sum() if self.hidden is None else self.hidden + x.sum()


def once(self, x):
    if self.is_first:
        self.is_first = False
        x.mul_(2)


def cool(self, x):
    self.schedule.heat *= 0.9


def count_globally(self, x):
    global calls
    calls += 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (count, r"keeps Stateful\.steps from one batch to the next"),
        (carry, r"keeps Stateful\.hidden "),
        (once, r"keeps Stateful\.is_first "),
        (cool, r"keeps Stateful\.schedule\.heat "),
        (lambda self, x: random.random() < 1e-9 and x.zero_(), "draws from Python's random"),
        (lambda self, x: self.rng.random() < 1e-9 and x.zero_(), r"draws from Stateful\.rng"),
        (count_globally, "keeps calls "),
        (lambda self, x: self.history.append(x), r"keeps Stateful\.history\[0\] "),
        (lambda self, x: self.plain.add_(1), "register_buffer"),
        (lambda self, x: self.weight.data.clamp_(-0.1, 0.1), "changes its parameter weight"),
        (lambda self, x: setattr(self, "low", x), r"low, which is float32\[2\], with float32\[\?"),
        (lambda self, x: self.low.copy_(x.amin(0)), "changes low, which is not finite"),
        (lambda self, x: x.sum() > 0 and None, "branch"),
    ],
)
def test_state_that_a_round_cannot_carry(change, message):
    module = Stateful(change)
    weight = module.weight.clone()
    with pytest.raises(TypeError, match=message):
        build(module)
    assert (module.steps, module.hidden, module.is_first, module.history) == (0, None, True, [])
    assert (module.schedule.heat, module.plain, calls) == (1, 0, 0)
    assert torch.equal(module.weight, weight) and module.low.isinf().all()


def test_a_loss_that_counts_its_calls():
    step = 0

    def warming_up(output, y):
        nonlocal step
        step += 1
        return LOSS(output, y) * min(1, step / 10)

    with pytest.raises(TypeError, match="keeps step from one batch"):
        build(nn.Linear(2, 2), warming_up)


def hooked():
    module = nn.Linear(2, 2)
    module.bias.register_hook(torch.sign)
    return module


class Thawing(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.bias.requires_grad = False

    def train(self, mode=True):
        return super().train(mode).requires_grad_(mode)


def test_a_module_that_needs_one_size_of_batch_is_told_to_declare_it():
    module = Apply(lambda self, x: self.line(x) + torch.zeros(32, 2), line=nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="needs one size, declare it in input_spec"):
        build(module)
    build(module, input_spec=((torch.float32, [32, 2]), (torch.int64, [32])))


def in_the_same_memory():
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    module[1].weight = nn.Parameter(module[0].weight.T)
    return module


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (lambda: nn.Linear, "Expected a torch.nn.Module"),
        (lambda: nn.DataParallel(nn.Linear(2, 2)), "Pass the plain module"),
        (lambda: nn.Linear(2, 2).requires_grad_(False), "depends on no parameter"),
        (lambda: nn.Linear(2, 2, device="meta"), "weight has no values yet"),
        (lambda: nn.Linear(2, 2).double(), r"(?s)float64.*input_spec"),
        (lambda: nn.Bilinear(2, 2, 2), r"takes \['input1', 'input2'\]"),
        (Thawing, "unfreezes its parameter bias"),
        (hooked, "bias has a hook on its gradient"),
        (in_the_same_memory, r"0\.weight and 1\.weight are two parameters in the same memory"),
        (
            lambda: Apply(
                lambda self, x: self.words(x[:, 0].long()), words=nn.Embedding(2, 2, max_norm=1)
            ),
            "max_norm|embedding_renorm",
        ),
    ],
)
def test_a_module_that_cannot_be_trained(module, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(module())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": nn.CrossEntropyLoss}, "with the parentheses"),
        ({"loss": lambda output, y: None}, "as the loss but got NoneType"),
        ({"loss": nn.MSELoss(), "input_spec": (X, (float, [None]))}, "with every label"),
        ({"input_spec": (X, X, Y)}, r"as in \(\(x1, x2\), y\)"),
        ({"input_spec": (float, Y)}, "a row for each example"),
        ({"metrics": ["f1"]}, "Expected 'accuracy' or a function"),
        ({"metrics": [lambda output, y: output]}, "has no name"),
        ({"metrics": {"loss": LOSS}}, "is counted for you"),
        ({"metrics": {"one": lambda output, y: 1.0}}, "'one' returns float"),
        ({"loss": lambda output, y: output.sum(), "metrics": "accuracy"}, "Cannot tell what"),
    ],
)
def test_a_mistake_in_the_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(nn.Linear(2, 1), **options)


@pytest.mark.parametrize("model_fn", [nn.Linear(2, 2), lambda: nn.Linear(2, 2)])
def test_a_bare_module_is_told_what_it_needs(model_fn):
    with pytest.raises(TypeError, match=r"from_torch_model\(module, loss="):
        fc.learning.algorithms.build_fed_sgd(model_fn)
