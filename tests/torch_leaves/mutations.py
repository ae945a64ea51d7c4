"""PyTorch leaves to start from, and changes that keep their structure. `fuzz/` uses them too."""

import numpy as np
import torch
from torch.nn import functional as F

import fedcontract as fc
from fedcontract.torch import graph_pb2 as pb
from fedcontract.torch.stored import listed, ops
from fedcontract.torch.tensors import DTYPES

WEIGHTS = [0.5, -1.0, 0.25, 2.0]
NUMBERS = [0, 1, 2, 3, -1, -2, 64, 2**15, 2**31, 2**40, 2**63 - 1, -(2**63)]
OPS = sorted(
    name
    for packet in (*listed.PURE, *(f"{family}_" for family in listed.PURE))
    for overload in getattr(getattr(torch.ops.aten, packet, None), "overloads", list)()
    if ops.find(name := f"{packet}.{overload}".removesuffix(".default"))
)


def step(x, seed):
    """It has a constant, a branch on a size, gradients, a write, a mask and a seed."""
    weights = torch.tensor(WEIGHTS)
    loss = torch.tanh(x @ weights / 10).sum() * (2 if len(x) == 1 else 1 / len(x))
    (slope,) = fc.torch.gradients(loss, [weights])
    fc.torch.manual_seed(seed)
    with torch.no_grad():
        weights -= F.dropout(slope, 0.5)
    return slope, weights, x[x > 0].to(torch.float64)


def layers(images, labels):
    hidden = F.conv2d(images, torch.ones(2, 1, 3, 3), padding=1)
    hidden = F.batch_norm(hidden, torch.zeros(2), torch.ones(2), training=True).relu_()
    hidden = F.interpolate(F.max_pool2d(hidden, 2), scale_factor=2.0).flatten(2)
    hidden = F.scaled_dot_product_attention(*hidden.chunk(2, 2), hidden[..., :8], dropout_p=0.1)
    weights = [torch.ones(6, 8), torch.ones(6, 2)]
    hidden, _ = torch.gru(
        hidden, torch.zeros(1, len(images), 2), weights, False, 1, 0, True, False, True
    )
    loss = F.cross_entropy(torch.einsum("bij->bj", hidden), labels)
    return fc.torch.gradients(loss, [images])


def seeds():
    images, labels = fc.TensorType(np.float32, [None, 1, 4, 4]), fc.TensorType(np.int64, [None])
    return [
        fc.torch.computation(step, fc.TensorType(np.float32, [None, 4]), np.int64),
        fc.torch.computation(layers, images, labels),
    ]


def mutate(payload, choices):
    """Change one op, argument or sample of a payload, mostly in a way that its schema allows."""
    graphs = [graph for graph in payload.graphs if graph.nodes]
    if not graphs:
        return
    graph = choices.choice(graphs)
    at = choices.randrange(len(graph.nodes))
    node, chance = graph.nodes[at], choices.random()
    items = [item for argument in node.arguments for item in argument.items]
    values = 2 + sum(earlier.outputs for earlier in graph.nodes[:at])
    if chance < 0.1 and graph.sample_sizes:
        graph.sample_sizes[choices.randrange(len(graph.sample_sizes))] = abs(
            choices.choice(NUMBERS)
        )
    elif chance < 0.5 or not items:
        op = ops.find(node.op if chance < 0.2 else choices.choice(OPS))
        if op is not None:
            node.CopyFrom(_node_of(op, node.outputs, values, choices))
    else:
        item = choices.choice(items)
        kind = item.WhichOneof("item") if chance < 0.9 else choices.choice(list(_KINDS.values()))
        item.CopyFrom(_item_of(kind, values, choices))


_KINDS = {
    "TensorType": "value",
    "IntType": "integer",
    "SymIntType": "integer",
    "FloatType": "real",
    "NumberType": "real",
    "BoolType": "flag",
    "StringType": "text",
    "ScalarTypeType": "dtype",
}


def _node_of(op, outputs, values, choices):
    node = pb.Node(op=op.name, outputs=outputs)
    for name, parameter in op.parameters.items():
        if name in ops.SUPPLIED or (name in op.defaults and choices.random() < 0.6):
            continue
        wanted, is_list = parameter.real_type, False
        while wanted.kind() in ("OptionalType", "ListType"):
            wanted, is_list = wanted.getElementType(), is_list or wanted.kind() == "ListType"
        count = choices.randrange(4) if is_list else 1
        items = [_item_of(_KINDS.get(wanted.kind()), values, choices) for _ in range(count)]
        node.arguments.add(name=name, items=items, is_list=is_list)
    return node


def _item_of(kind, values, choices):
    options = {
        "value": range(min(values, 2**32)),
        "integer": NUMBERS + NUMBERS[:6] * 2,
        "real": [0.0, 0.5, -1.0, 2.0, 1e30, float("nan")],
        "flag": [False, True],
        "text": ["", "sum", "mean", "same", "floor", "reflect", "circular", "ij,jk", "i...->"],
        "dtype": list(DTYPES),
    }
    return pb.Item(**{kind: choices.choice(options[kind])}) if kind in options else pb.Item()
