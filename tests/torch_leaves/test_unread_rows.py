"""Tracing leaves out the rows that nothing reads, and the results stay those of the function."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import fedcontract as fc
from fedcontract.torch.running import draws

SQUARE = fc.TensorType(np.float64, [4, 4])
# Each keeps the shape [batch, 4, 4], so that mixing up two axes goes unnoticed by any check.
LAYERS = [
    lambda x, w: F.linear(x, w, w[0]),
    lambda x, w: F.linear(x, w, w),
    lambda x, w: F.dropout(F.linear(x, w).relu(), 0.3),
    lambda x, w: F.dropout(x, 0.3),
    lambda x, w: F.layer_norm(x, [4], w[1]),
    lambda x, w: F.layer_norm(x, [4, 4]),
    lambda x, w: x + F.gelu(F.linear(x, w)),
    lambda x, w: x * w - w[:, :1] / 2,
    lambda x, w: x * x.shape[0] + x.shape[1],
    lambda x, w: x - x.mean(1, keepdim=True),
    lambda x, w: x + x[:, 1, None],
    lambda x, w: x.transpose(1, 2),
    lambda x, w: x.permute(1, 2, 0).tanh().permute(-1, 1, 0),
    lambda x, w: F.linear(x.reshape(-1, 4), w).view(x.shape[0], 4, 4),
    lambda x, w: F.linear(x.transpose(0, 1).reshape(-1, 4), w).view(4, -1, 4).transpose(0, 1),
    lambda x, w: x.reshape(x.shape[0], 16).sigmoid().reshape(x.shape[0], 4, 4),
    lambda x, w: F.linear(x, w).relu_(),
    lambda x, w: F.scaled_dot_product_attention(x, x, x),
    lambda x, w: F.scaled_dot_product_attention(F.linear(x, w), x, x, w),
    lambda x, w: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    lambda x, w: F.scaled_dot_product_attention(x, x, x, dropout_p=0.3),
    lambda x, w: torch.stack([x[:, at] * at for at in (2, 0, -1, 1)], 1),
]


@pytest.mark.parametrize("seed", range(4))
def test_random_networks_give_what_pytorch_gives(seed):
    choices, rng = random.Random(seed), np.random.default_rng(seed)
    for _ in range(8):
        picks, axis, index = (
            choices.choices(LAYERS, k=4),
            choices.randint(1, 2),
            choices.randint(-2, 1),
        )

        def loss_of(x, w, picks=picks, axis=axis, index=index):
            for layer in (*picks, LAYERS[0]):
                x = layer(x, w)
            return x.select(axis, index).square().sum()

        @fc.torch.computation(fc.TensorType(np.float64, [None, 4, 4]), SQUARE, np.int64)
        def traced(x, w, seed, loss_of=loss_of):
            fc.torch.manual_seed(seed)
            return (loss := loss_of(x, w)), fc.torch.gradients(loss, [x, w])

        for rows in (1, 4):
            given = rng.normal(size=(rows, 4, 4)), rng.normal(size=(4, 4))
            tensors = [torch.tensor(x, requires_grad=True) for x in given]
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(draws.generator_for(5, torch.device("cpu")).get_state())
                loss = loss_of(*tensors)
            found, slopes = traced(*given, 5)
            np.testing.assert_allclose(found, loss.item(), rtol=1e-9)
            for slope, expected in zip(slopes, torch.autograd.grad(loss, tensors), strict=True):
                np.testing.assert_allclose(slope, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_classifier_runs_its_last_feed_forward_block_for_one_position(dropout):
    layer = nn.TransformerEncoderLayer(8, 2, 256, dropout, batch_first=True).requires_grad_(False)
    classify = fc.torch.computation(
        lambda x: layer(x)[:, 0], fc.TensorType(np.float32, [None, 16, 8])
    )
    batch = torch.randn(3, 16, 8)
    with FlopCounterMode(display=False) as plain:
        layer(batch)
    with FlopCounterMode(display=False) as ours:
        classify.body.call([batch], np.int64(0))
    assert 0 < ours.get_total_flops() < plain.get_total_flops() / 4


def test_the_last_position_of_a_sequence_of_unknown_length():
    last = fc.torch.computation(
        lambda x, w: F.linear(x, w)[:, -1], fc.TensorType(np.float64, [None, None, 4]), SQUARE
    )
    for length in (1, 3, 12):
        x = np.arange(8.0 * length).reshape(2, length, 4)
        np.testing.assert_array_equal(last(x, np.eye(4)), x[:, -1])


@pytest.mark.parametrize("before", [lambda x: x, lambda x: (x.tanh().detach() + x).transpose(2, 3)])
def test_the_gradient_of_a_pooled_feature_map_can_be_viewed_flat(before):
    @fc.torch.computation(fc.TensorType(np.float32, [None, 3, 2, 2]))
    def saliency(x):
        (slope,) = fc.torch.gradients((before(x).mean((2, 3)) * torch.arange(3)).sum(), [x])
        return slope.view(-1, 12)

    expected = [np.repeat([0, 0.25, 0.5], 4)] * 2
    np.testing.assert_array_equal(saliency(np.ones((2, 3, 2, 2), np.float32)), expected)
