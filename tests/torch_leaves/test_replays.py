"""A replay of recorded kernels must agree with our interpreter on any graph, and on other data."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch_leaves import mutations
from torch_leaves.leaves import ROWS, rows

import fedcontract as fc
from fedcontract.ir.failures import LeafError
from fedcontract.torch import graph_pb2 as pb
from fedcontract.torch.fused import caller
from fedcontract.torch.leaf import TorchLeaf
from fedcontract.torch.replay import fitness
from fedcontract.torch.stored import ops

WEIGHT = fc.TensorType(np.float32, [4, 4])


def step(x, weight):
    hidden = F.dropout(F.layer_norm(F.gelu(F.linear(x, weight)), [4]), 0.5)
    hidden = torch.where(hidden > 0, hidden / 2, -hidden).view(-1, 4)
    labels = x.argmax(1)
    loss = F.cross_entropy(hidden, labels) + hidden.softmax(1).mul(3).mean()
    return loss, fc.torch.gradients(loss, [weight]), (labels == 1).to(torch.float32).sum()


def attend(x, weight):
    hidden = F.embedding(x.argmax(1), weight).unflatten(1, (2, 2)).permute(0, 2, 1).contiguous()
    hidden = F.group_norm(F.conv1d(hidden, weight.view(4, 2, 2), padding=1), 2)
    hidden = F.scaled_dot_product_attention(hidden, hidden[:, :2], hidden[:, 2:])
    loss = (hidden.reshape(x.shape[0] * 3, 4) @ weight.transpose(0, 1)).mean()
    return loss, fc.torch.gradients(loss, [weight])


def outcome(call, count, seed):
    """The bits of the results, or None. Each seed has data of its own."""
    given = [np.cos(rows(count) * seed), np.sin(rows(4) + seed)]
    inputs = list(map(torch.tensor, given))
    try:
        results = call(inputs, np.int64(seed))
    except LeafError:
        results = None
    assert [x.tolist() for x in inputs] == [x.tolist() for x in given]
    return results and [(x.dtype, x.shape, x.numpy().tobytes()) for x in results]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("function", [step, attend])
def test_a_mutated_graph_gives_the_same_bits_or_is_not_replayed(monkeypatch, function):
    replayed = [name for name in mutations.OPS if ops.family_of(name) in fitness.FAMILIES]
    monkeypatch.setattr(mutations, "OPS", replayed)
    monkeypatch.setattr(caller, "USES_BEFORE_RECORDING", 0)
    first = fc.torch.computation(function, ROWS, WEIGHT).body
    choices, compared = random.Random(0), 0
    for _ in range(300):
        payload = pb.Payload.FromString(first.payload)
        mutations.mutate(payload, choices)
        leaf = TorchLeaf(first.name, first.type_signature, payload.SerializeToString())
        try:
            leaf.verify()
        except (TypeError, ValueError):
            continue
        call = caller.Caller(leaf)
        count = choices.choice((3, 3, 1, 0))
        outcome(call, count, 7)
        if found := outcome(call, count, 8):
            assert found == outcome(leaf.call, count, 8), payload
            compared += 1
    assert compared > 50
