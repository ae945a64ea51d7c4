"""A plain function that uses PyTorch becomes a PyTorch leaf."""

import numpy as np
import pytest
import torch

import fedcontract as fc

VECTORS = fc.FederatedType(fc.TensorType(np.float32, [2]), fc.CLIENTS)
CLIENTS = [[1.0, -2.0], [3.0, 4.0]]
SCALE = torch.tensor([2.0, 3.0])
LAYER = torch.nn.Linear(2, 1)


def mapped(function):
    return fc.federated_computation(lambda x: fc.federated_map(function, x), VECTORS)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.sin(x),
        lambda x: torch.stack([x, x + 1]).sum(dim=0),
        lambda x: torch.as_tensor(x).relu(),
        lambda x: x.clamp(min=0).to(torch.float64),
        lambda x: SCALE * x + x * SCALE,
        lambda x: LAYER(x),
    ],
)
def test_it_gives_what_pytorch_gives(function):
    expected = [function(torch.tensor(x)).detach().numpy() for x in CLIENTS]
    np.testing.assert_allclose(mapped(function)(CLIENTS), expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("function", [lambda x: x + torch.randn(2), lambda _: torch.rand(2)])
def test_each_client_draws_numbers_of_its_own(function):
    first, second = mapped(function)([[0, 0]] * 2)
    assert (first != second).all()


@pytest.mark.parametrize(
    ("draw", "source"),
    [
        (lambda: torch.rand(()).item(), "PyTorch's global generator"),
        (lambda: torch.rand(2).numpy(), "PyTorch's global generator"),
        (np.random.rand, "np.random"),
    ],
)
def test_a_draw_that_would_become_a_constant_is_refused(draw, source):
    with pytest.raises(TypeError, match=f"draws from {source}"):
        mapped(lambda x: x + draw())
    with pytest.raises(TypeError, match=f"draws from {source}"):
        fc.federated_computation(
            lambda shift, x: fc.federated_map(lambda y: y + shift + draw(), x), np.float32, VECTORS
        )


def test_a_captured_value_may_meet_a_tensor():
    @fc.federated_computation(fc.TensorType(np.float32, [2]), VECTORS)
    def shifted(shift, vectors):
        return fc.federated_map(lambda x: x * SCALE + shift, vectors)

    assert shifted([1, 1], CLIENTS)[0].tolist() == [3, -5]


def test_a_branch_on_data_is_refused_with_its_line():
    with pytest.raises(TypeError, match=r"x if torch\.sum\(x\) > 0"):
        mapped(lambda x: x if torch.sum(x) > 0 else -x)


def test_an_op_on_a_placed_value_gets_advice():
    with pytest.raises(TypeError, match=r"in torch\.computation and apply it with federated_map"):
        fc.federated_computation(lambda x: torch.sin(x), VECTORS)
