"""A traced function gives what it gives in PyTorch at every size, or says why it cannot."""

import builtins
import copy
import math
import random

import numpy as np
import pytest
import torch
from engine.helpers import reloaded, saved
from torch import nn
from torch.nn import functional as F
from torch_leaves.leaves import ROWS, assert_close, rows, seeded, stored

import fedcontract as fc

TABLE = torch.arange(40.0).reshape(10, 4)
LINEAR = seeded(lambda: nn.Linear(4, 2))


def write_through_views(x):
    out = torch.zeros(len(x), 4)
    out[0] = x[-1]
    out.T[1].add_(x[:, 0])
    out[x > 1] = 7
    return out.unsqueeze_(0)


def with_autocast(x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return LINEAR(x).float()


def with_out(x):
    out = torch.empty_like(x)
    torch.div(x, 2, out=out)
    return out


def bags(x):
    indices = (x > 0).long().flatten()
    offsets = torch.arange(len(x)) * 3
    return [
        F.embedding_bag(indices, TABLE, offsets, mode=mode, padding_idx=padding)
        for mode in ("sum", "mean", "max")
        for padding in (None, 1, -9)
    ]


LIKE_EAGER = {
    "len": lambda x: x.view(len(x), 2, -1).sum(1) / len(x),
    "arithmetic on sizes": lambda x: x[: (len(x) + 1) // 2] * x.shape[0] ** -0.5 / x.numel(),
    "a size as a result": lambda x: (x.shape[0], torch.tensor(len(x), dtype=torch.float32)),
    "a branch on one row": lambda x: x * 2 if x.shape[0] == 1 else x,
    "a branch on a bound": lambda x: x / max(len(x), 5),
    "a comparison as a flag": lambda x: F.scaled_dot_product_attention(
        x, x, x, is_causal=len(x) > 1
    ),
    "squeeze": lambda x: x[:, :1].squeeze().ndim * x,
    "a short slice": lambda x: x[:5].sum(0) / len(x[:5]),
    "chunks": lambda x: sum(chunk.mean(0) for chunk in x.chunk(2)),
    "a mask": lambda x: (x[x > 0], torch.where(x > 0)[1], x[x[:, 0] > 9]),
    "a slice of a constant": lambda x: TABLE[: len(x)] + x,
    "values of constants": lambda x: x * float(TABLE.numpy().sum()) + TABLE.tolist()[1][1],
    "values that follow from constants": lambda x: x * (torch.ones(3) * 2).sum().item(),
    "a module made inside": lambda x: nn.LayerNorm(4)(copy.deepcopy(x)),
    "a distribution": lambda x: torch.distributions.Normal(x, 2.0).log_prob(x * x),
    "vmap": lambda x: torch.vmap(torch.dot)(x, x),
    "compile": lambda x: torch.compile(torch.sin, backend="eager")(x),
    "interpolation": lambda x: F.interpolate(x.T[None], scale_factor=2, mode="linear"),
    "views": write_through_views,
    "autocast": with_autocast,
    "out": with_out,
    "bags": bags,
}


@pytest.mark.parametrize("function", LIKE_EAGER.values(), ids=LIKE_EAGER)
def test_a_stored_function_gives_what_pytorch_gives_at_every_size(function):
    computation = stored(function)
    for count in (1, 2, 3, 9):
        assert_close(computation(rows(count)), function(torch.from_numpy(rows(count))))


def test_unknown_sizes_may_differ_or_be_equal():
    matrix = fc.TensorType(np.float32, [None, None])
    product = stored(lambda a, b: (a @ b, a.sum(0)[:1]), matrix, matrix)
    assert str(product.type_signature.result) == "<float32[?,?],float32[1]>"
    assert_close(product(rows(2, 5), rows(5, 3))[0], rows(2, 5) @ rows(5, 3))


def test_no_rows_are_a_size_too():
    assert_close(stored(lambda x: x.sum(0) + len(x))(rows(0)), np.zeros(4))


def test_types_are_inferred_and_bfloat16_stays(executor):
    halve = fc.torch.computation(lambda x: {"half": x / 2, "count": 3})
    result = halve(np.array([1, 3], "bfloat16"))
    assert result["half"].dtype == "bfloat16" and list(result["half"]) == [0.5, 1.5]
    assert result["count"].dtype == np.int32


REFUSED = {
    "cannot read a tensor's values": [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x.max().item(),
        lambda x: x.numpy(),
        lambda x: x.tolist(),
        lambda x: x * torch.equal(x, -x),
        lambda x: x * float(torch.rand(())),
    ],
    "unknown size is used as a Python number": [
        lambda x: sum(x[at] for at in range(len(x))),
        lambda x: x / math.sqrt(x.shape[0]),
    ],
    "loop over an axis of unknown size": [lambda x: sum(x), lambda x: x.split(2)[0]],
    "op as_strided is not in the list": [lambda x: x.as_strided([2], [1])],
    "would depend on the data": [lambda x: F.one_hot(x.argmax(1))],
    "torch.Generator of its own": [lambda x: torch.rand(4, generator=torch.Generator())],
    "writes to a tensor from outside": [lambda x: TABLE[0].add_(x[0])],
    "fc.torch.gradients": [lambda x: x.sum().backward()],
    "draws from np.random": [lambda x: x * np.random.rand()],
    "returns None": [lambda x: None],
}


@pytest.mark.parametrize(
    ("message", "function"), [(text, x) for text, functions in REFUSED.items() for x in functions]
)
def test_what_a_graph_cannot_hold_is_refused_with_the_users_line(message, function):
    with pytest.raises(TypeError, match=message) as caught:
        fc.torch.computation(function, ROWS)
    line = "" if message == "returns None" else f"{function.__code__.co_firstlineno} "
    assert f"{__file__}:{line}" in str(caught.value)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if len(x) == 3 else x,
        lambda x: x * len(x[2000:]),
        lambda x: F.interpolate(x[2000:].T[None].sum(2, keepdim=True), 1) * x[2000:].numel(),
    ],
)
def test_a_branch_that_no_sample_took_fails_when_it_is_reached(function):
    computation = fc.torch.computation(function, ROWS)
    assert_close(computation(rows(2)), function(torch.from_numpy(rows(2))))
    count = 3 if 3 in function.__code__.co_consts else 2001
    line = function.__code__.co_firstlineno
    with pytest.raises(fc.framework.ComputationError, match=rf"\[{count}, 4\]\.\n.*py:{line} "):
        computation(rows(count))


def test_a_size_that_the_function_refuses_gives_its_own_error():
    normalize = stored(lambda x: F.batch_norm(x, None, None, training=True))
    with pytest.raises(fc.framework.ComputationError, match="more than 1 value per channel"):
        normalize(rows(1))


def test_a_size_at_which_the_result_has_another_rank_is_an_error():
    with pytest.raises(fc.framework.ComputationError, match=r"returns float32 for them"):
        stored(lambda x: x[:, 0].squeeze())(rows(1))


def test_a_fault_at_every_size_but_one_is_raised_at_once():
    with pytest.raises(RuntimeError, match="invalid for input"):
        fc.torch.computation(lambda x: x.view(4), ROWS)


def test_a_failure_names_the_op_and_its_line(executor):
    @fc.torch.computation(fc.TensorType(np.int64, [None]))
    def look_up(ids):
        return F.embedding(ids, TABLE)

    with pytest.raises(fc.framework.ComputationError, match=r"(?s)embedding: .*F\.embedding\(ids"):
        look_up([10])


def test_a_tensor_that_outlives_its_trace_is_refused():
    kept = []
    fc.torch.computation(lambda x: kept.extend((x, len(x))) or x, ROWS)
    with pytest.raises(RuntimeError, match="used outside it"):
        kept[0] + 1
    with pytest.raises(TypeError, match="used in another"):
        fc.torch.computation(lambda x: x + kept[0], ROWS)
    with pytest.raises(TypeError, match="size from an earlier trace"):
        fc.torch.computation(lambda x: x + kept[1], ROWS)


def test_what_is_closed_over_is_captured_at_definition():
    scale = torch.ones(4)
    scaled = fc.torch.computation(lambda x: x * scale, ROWS)
    scale *= 2
    assert_close(stored(lambda x: scaled(x))(rows(2)), rows(2))


@pytest.mark.parametrize("load", [lambda x: x, reloaded])
def test_a_computation_can_be_called_inside_another(load):
    def inner(x):
        return x.mul_(3 if len(x) == 1 else len(x) ** 0.5)

    called = load(fc.torch.computation(inner, ROWS))
    outer = stored(lambda x: (called(x) + x, fc.torch.gradients(called(x).sum(), [x])[0]))
    for count, factor in ((1, 3), (4, 2)):
        assert_close(outer(rows(count)), (rows(count) * (factor + 1), np.full((count, 4), factor)))


def test_the_array_functions_work_on_tensors():
    def clipped(x):
        size = fc.arrays.sqrt(fc.arrays.sum(x * x))
        return fc.arrays.require(size < 100, fc.arrays.maximum(x, 0) / size, "It is too large.")

    computation = stored(clipped)
    assert_close(computation(rows(3)), clipped(rows(3)))
    with pytest.raises(fc.framework.ComputationError, match="It is too large"):
        computation(rows(3) * 1000)


def test_tracing_is_repeatable_and_leaves_the_process_as_it_was(capfd):
    def noisy(x):
        return F.dropout(LINEAR(x)).std(0).squeeze().sum() + torch.randn(())

    before = torch.get_rng_state(), random.getstate(), builtins.len
    first, second = (saved(fc.torch.computation(noisy, ROWS)) for _ in range(2))
    assert first == second and b".py" not in first
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (random.getstate(), builtins.len) and not torch.compiler.is_compiling()
    assert capfd.readouterr() == ("", "")


def test_parts_that_lead_to_no_result_are_unread():
    leaf = fc.torch.computation(lambda a, b, c: (b.exp(), c.mul_(2))[0], ROWS, ROWS, ROWS).body
    assert leaf.unread_parts() == [0, 2]
