"""PyTorch leaves in a file: audited, refused if they are bad, and still run by later releases."""

import contextlib
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from engine.helpers import edited, mapped, saved
from torch_leaves import mutations
from torch_leaves.leaves import ROWS, assert_close, rows

import fedcontract as fc
from fedcontract.audit import Policy, PolicyError, admit
from fedcontract.framework import ComputationError, FormatError, deserialize_computation
from fedcontract.torch import graph_pb2 as pb
from fedcontract.torch.stored import listed, ops

SAVED = Path(__file__).parent / "saved" / "v1" / "step.pb"


def changed(computation, change):
    """A computation's file after `change(payload)` of its one leaf."""

    def edit(module):
        (leaf,) = (x.leaf for x in module.functions if x.leaf.payload)
        payload = pb.Payload.FromString(leaf.payload)
        change(payload)
        leaf.payload = payload.SerializeToString()

    return edited(computation, edit)


@pytest.fixture(scope="module")
def simple():
    """Its nodes are a constant, `add.Tensor` and `sum.dim_IntList`."""
    flags = torch.tensor([True, False, True, True])
    return fc.torch.computation(lambda x: (x + flags).sum(0), ROWS)


def test_a_file_of_format_1_runs_with_neither_tensorflow_nor_a_tracer():
    """It holds `mutations.step`, and was written under PyTorch 2.13."""
    script = (
        "import pathlib, sys, numpy as np, fedcontract as fc\n"
        "step = fc.audit.admit(fc.audit.Policy.open(), pathlib.Path(sys.argv[1]).read_bytes())\n"
        "for count in (1, 3):\n"
        "    print(*step(np.arange(4 * count, dtype='f4').reshape(count, 4), 5)[0])\n"
        "assert not {'tensorflow', 'keras', 'fedcontract.torch.tracer'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, SAVED], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    for count, line in zip((1, 3), done.stdout.splitlines(), strict=True):
        x = torch.arange(4.0 * count).reshape(count, 4)
        weights = torch.tensor(mutations.WEIGHTS, requires_grad=True)
        loss = torch.tanh(x @ weights / 10).sum() * (2 if count == 1 else 1 / count)
        assert_close(np.array(line.split(), np.float32), torch.autograd.grad(loss, weights))


def test_every_listed_name_has_an_op():
    def has_op(family):
        overloads = getattr(torch.ops.aten, family).overloads()
        return any(ops.find(f"{family}.{x}".removesuffix(".default")) for x in overloads)

    assert [family for family in sorted(listed.PURE) if not has_op(family)] == []


def test_the_audit_sees_each_op(simple):
    names = ("add", "fc.constant", "sum")
    assert simple.body.ops() == {f"torch:{name}": "pure" for name in names}
    assert_close(
        admit(Policy.open(extra_ops=[]), saved(mapped(simple)))([rows(2)])[0], simple(rows(2))
    )


@pytest.mark.parametrize(
    ("op", "reach"),
    [
        ("from_file", "files"),
        ("_print", "process"),
        ("empty.memory_format", "memory"),
        ("as_strided", "memory"),
        ("resize_", "memory"),
        ("add.out", "unknown"),
        ("add.t", "unknown"),
        ("add", "unknown"),
        ("__class__", "unknown"),
    ],
)
def test_an_op_outside_the_list_is_refused_whatever_the_policy(simple, op, reach):
    file = changed(mapped(simple), lambda x: setattr(x.graphs[0].nodes[2], "op", op))
    assert f"torch:{op}" in str(report := fc.audit.report(file)) and reach in str(report)
    with pytest.raises(PolicyError, match=f"torch:{op}"):
        admit(Policy.open(extra_ops=[]), file)
    with pytest.raises(PolicyError, match="not in the list of PyTorch's pure ops"):
        admit(Policy.open(extra_ops=["*"]), file)


def node(payload, at):
    return payload.graphs[0].nodes[at]


def item(payload, at, argument):
    return node(payload, at).arguments[argument].items[0]


DAMAGE = {
    "has no graph": lambda x: x.ClearField("graphs"),
    "9 graphs": lambda x: x.graphs.extend([x.graphs[0]] * 8),
    "no constant number 1": lambda x: setattr(item(x, 0, 0), "integer", 1),
    "neither 0 nor 1": lambda x: setattr(x.constants[0], "data", b"\1\2\1\0"),
    "has 4 bytes": lambda x: x.constants[0].shape.append(2**60),
    "but got 'object'": lambda x: setattr(x.constants[0], "dtype", "object"),
    r"takes Tensor as other, but got Ref\(value=2": lambda x: setattr(item(x, 1, 1), "value", 2),
    "takes Tensor as other, but got 'x'": lambda x: setattr(item(x, 1, 1), "text", "x"),
    "no argument 'out'": lambda x: node(x, 1).arguments.add(name="out"),
    "lacks its argument other": lambda x: node(x, 1).arguments.pop(),
    "argument twice": lambda x: node(x, 1).arguments.append(node(x, 1).arguments[0]),
    "outputs of one op": lambda x: setattr(node(x, 1), "outputs", 2**32 - 1),
    "has 1 outputs, not 2": lambda x: setattr(node(x, 2), "outputs", 2),
    "cannot take its arguments": lambda x: setattr(item(x, 2, 1), "integer", 5),
    r"its graph gives <float32\[4,4\]>": lambda x: x.graphs[0].results.__setitem__(0, 2),
    "not one of its tensors": lambda x: x.graphs[0].results.__setitem__(0, 9),
    "gives 10,001 tensors": lambda x: x.graphs[0].results.extend([0] * 10_000),
    "one sample for each": lambda x: x.graphs[0].sample_sizes.append(1),
}


@pytest.mark.parametrize(("message", "change"), DAMAGE.items(), ids=DAMAGE)
def test_a_bad_graph_is_a_format_error(simple, message, change):
    with pytest.raises(FormatError, match=message):
        deserialize_computation(changed(simple, change))


def test_loading_allocates_no_tensor(simple):
    vast = changed(simple, lambda x: x.graphs[0].sample_sizes.__setitem__(0, 2**50))
    assert_close(deserialize_computation(vast)(rows(2)), simple(rows(2)))
    pieces = fc.torch.computation(lambda x: x.T.unbind()[0].sum(), ROWS)

    def along_the_rows(payload):
        node(payload, 1).arguments.add(name="dim").items.add(integer=1)
        payload.graphs[0].sample_sizes[0] = 2**50

    with pytest.raises(FormatError, match="at most 10,000 pieces"):
        deserialize_computation(changed(pieces, along_the_rows))


def test_loading_takes_no_step_for_each_feature_or_shift():
    def wide(payload):
        item(payload, 0, 0).integer = 2**40

    def bilinear(x):
        return torch.bilinear(x, x, torch.ones(3, 4, 4), None).sum(1)

    computation = fc.torch.computation(bilinear, ROWS)
    assert_close(computation(rows(2)), bilinear(torch.from_numpy(rows(2))))
    assert (
        deserialize_computation(changed(computation, wide)).body.payload != computation.body.payload
    )
    with pytest.raises(ValueError, match="at most 32 shifts"):
        fc.torch.computation(lambda x: x.roll([1] * 33, [0] * 33), ROWS)


def test_a_result_is_checked_at_the_sizes_that_a_reader_did_not_try():
    def whole(payload):
        payload.graphs[0].results[0] = 0

    first = fc.torch.computation(lambda x: x.new_zeros(4, 4), ROWS)
    with pytest.raises(ComputationError, match=r"gave float32\[9,4\] in place of float32\[4,4\]"):
        deserialize_computation(changed(first, whole))(rows(9))


def ones(*shapes):
    return [torch.ones(shape) for shape in shapes]


# Each is sound at the sizes of the first sample, and would reach past a tensor's end at those here.
TRUSTING = {
    "lstm": lambda x: torch.lstm(
        x[None, None, :, 0],
        ones((1, 1, 2), (1, 1, 2)),
        ones((8, 4), (8, 2)),
        False,
        1,
        0,
        *[False] * 3,
    )[0],
    "max_pool2d": lambda x: torch.max_pool2d(x[None], 2, 1, 1, 3).sum(),
    "binary_cross_entropy": lambda x: torch._C._nn.binary_cross_entropy(x[:, 0] * 0, torch.ones(4)),
    "scaled_dot_product_attention": lambda x: torch.nn.functional.scaled_dot_product_attention(
        *ones((1, 1, 4, 4), (1, 1, 4, 4)), x[None, None]
    ),
}


@pytest.mark.parametrize(("op", "function"), TRUSTING.items(), ids=TRUSTING)
def test_a_kernel_that_trusts_its_sizes_is_checked_before_each_call(op, function):
    computation = fc.torch.computation(function, ROWS)
    assert_close(computation(rows(4)), function(torch.from_numpy(rows(4))))
    with pytest.raises(ComputationError, match=f"{op}: It needs"):
        computation(rows(2))


def test_saved_indices_cannot_be_changed_behind_autograds_back():
    def forged(x):
        pooled, indices = torch.nn.functional.max_pool1d(x, 2, return_indices=True)
        indices.data.fill_(10**9)
        return fc.torch.gradients(pooled.sum(), [x]), indices

    with pytest.raises(ComputationError, match="modified by an inplace operation"):
        fc.torch.computation(forged, ROWS)(rows(2))


def test_memory_that_nothing_wrote_is_zero():
    unset = fc.torch.computation(lambda x: (torch.empty(9), x.new_empty(9), torch.Tensor(9)), ROWS)
    assert_close(unset(rows(2)), [np.zeros(9)] * 3)
    assert not any("empty" in name for name in unset.body.ops())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_mutated_file_loads_or_raises_a_format_error():
    choices, loaded = random.Random(0), 0
    for computation in mutations.seeds():
        for _ in range(150):
            file = changed(computation, lambda payload: mutations.mutate(payload, choices))
            with contextlib.suppress(FormatError):
                fc.audit.report(file)
                deserialize_computation(file)
                loaded += 1
    assert 30 < loaded < 270


def test_a_reader_does_not_divide_the_least_integer_by_minus_one():
    def between_literals(payload):
        item(payload, 0, 0).integer, item(payload, 0, 1).integer = -(2**63), -1

    halve = fc.torch.computation(lambda x: x.div(2, rounding_mode="trunc"), np.int64)
    with pytest.raises(FormatError, match="a quotient that fits"):
        deserialize_computation(changed(halve, between_literals))
