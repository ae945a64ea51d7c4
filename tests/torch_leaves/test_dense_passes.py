"""A dense pass runs in PyTorch's C++ interpreter, which must agree with ours on any graph."""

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
from fedcontract.torch.fused import dense
from fedcontract.torch.leaf import TorchLeaf
from fedcontract.torch.stored import ops

WEIGHT = fc.TensorType(np.float32, [4, 4])


def step(x, weight):
    hidden = F.dropout(F.layer_norm(F.gelu(F.linear(x, weight)), [4]), 0.5)
    hidden = torch.where(hidden > 0, hidden / 2, -hidden).view(-1, 4)
    labels = x.argmax(1)
    loss = F.cross_entropy(hidden, labels) + hidden.softmax(1).mul(3).mean()
    return loss, fc.torch.gradients(loss, [weight]), (labels == 1).to(torch.float32).sum()


def outcome(call, count):
    inputs = [torch.tensor(rows(count)), torch.tensor(rows(4))]
    try:
        results = [(x.dtype, x.shape, x.numpy().tobytes()) for x in call(inputs, np.int64(7))]
    except LeafError as error:
        results = str(error)
    assert [x.tolist() for x in inputs] == [rows(count).tolist(), rows(4).tolist()]
    return results


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_mutated_graph_gives_the_same_bits_or_the_same_error(monkeypatch):
    dense_ops = [name for name in mutations.OPS if ops.family_of(name) in dense._FAMILIES]
    monkeypatch.setattr(mutations, "OPS", dense_ops)
    first, choices, compared = fc.torch.computation(step, ROWS, WEIGHT).body, random.Random(0), 0
    for _ in range(600):
        payload = pb.Payload.FromString(first.payload)
        mutations.mutate(payload, choices)
        leaf = TorchLeaf(first.name, first.type_signature, payload.SerializeToString())
        try:
            leaf.verify()
        except (TypeError, ValueError):
            continue
        if (call := dense.caller_of(leaf)) != leaf.call:
            compared += 1
            for count in (3, 1, 0):
                assert outcome(call, count) == outcome(leaf.call, count), payload
    assert compared > 50
