"""A native pass runs in PyTorch's C++ interpreter, which must agree with ours on any graph."""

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
from fedcontract.torch.fused import native
from fedcontract.torch.leaf import TorchLeaf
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


def outcome(call, count):
    inputs = [torch.tensor(rows(count)), torch.tensor(rows(4))]
    try:
        results = [(x.dtype, x.shape, x.numpy().tobytes()) for x in call(inputs, np.int64(7))]
    except LeafError as error:
        results = str(error)
    assert [x.tolist() for x in inputs] == [rows(count).tolist(), rows(4).tolist()]
    return results


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("function", [step, attend])
def test_a_mutated_graph_gives_the_same_bits_or_the_same_error(monkeypatch, function):
    native_ops = [name for name in mutations.OPS if ops.family_of(name) in native._FAMILIES]
    monkeypatch.setattr(mutations, "OPS", native_ops)
    first = fc.torch.computation(function, ROWS, WEIGHT).body
    choices, compared = random.Random(0), 0
    for _ in range(600):
        payload = pb.Payload.FromString(first.payload)
        mutations.mutate(payload, choices)
        leaf = TorchLeaf(first.name, first.type_signature, payload.SerializeToString())
        try:
            leaf.verify()
        except (TypeError, ValueError):
            continue
        call = native.Caller(leaf)
        for count in (3, 1, 0):
            # The first call at each shape is our interpreter's.
            assert outcome(call, count) == outcome(call, count), payload
        compared += any(call._passes.values())
    assert compared > 50
