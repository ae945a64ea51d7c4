"""What a GPU needs of its own. Without one, a CPU takes the same steps."""

import re

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch_leaves import test_architectures as architectures
from torch_leaves import test_vectorized as vectorized
from torch_leaves.plain_fed_avg import clients_of, wrapped
from torch_leaves.test_vectorized import one_thread, running  # noqa: F401

import fedcontract as fc
from fedcontract.torch import devices
from fedcontract.torch.running import bounds

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")
algorithms, optimizers = fc.learning.algorithms, fc.learning.optimizers
TABLE, INDICES = fc.TensorType(np.float32, [3, 2]), fc.TensorType(np.int64, [2])


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    monkeypatch.setattr(devices, "is_accelerator", lambda: True)
    # TensorFloat-32 would round a convolution by more than these tests allow.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def written(method):
    return lambda table, at: getattr(table.clone(), method)(0, at, table[:2])


def with_pairs(method, *rest):
    return lambda table, at: getattr(table, method)(0, at.expand(2, 2), *(x(table) for x in rest))


LOOKUPS = {
    "bernoulli": lambda table, at: torch.bernoulli(at / 2) * 0,
    "binary_cross_entropy": lambda table, at: F.binary_cross_entropy(at / 2, table[0] / 2),
    "cross_entropy": lambda table, at: F.cross_entropy(table.t(), at, ignore_index=-3),
    "div": lambda table, at: torch.div(7, at + 1, rounding_mode="trunc"),
    "embedding": lambda table, at: F.embedding(at, table),
    "floor_divide": lambda table, at: 7 // (at + 1),
    "gather": with_pairs("gather"),
    "index": lambda table, at: table.t()[:, at],
    "index_add": written("index_add_"),
    "index_copy": written("index_copy_"),
    "index_fill": lambda table, at: table.index_fill(0, at, 1),
    "index_put": lambda table, at: table.index_put([at], table[0]),
    "index_select": lambda table, at: table.index_select(0, at),
    "masked_scatter": lambda table, at: table[0].masked_scatter(at >= 0, table[0, :1]),
    "multi_margin_loss": lambda table, at: F.multi_margin_loss(table.t(), at),
    "multinomial": lambda table, at: torch.multinomial(at.float(), 1) * 0,
    "nll_loss": lambda table, at: F.nll_loss(table[None], at[None], reduction="none"),
    "one_hot": lambda table, at: F.one_hot(at, 3),
    "poisson": lambda table, at: torch.poisson(at.float()) * 0,
    "remainder": lambda table, at: at[:1] % (at + 1),
    "scatter_add": with_pairs("scatter_add", lambda table: table[:2]),
    "take": lambda table, at: table[:, 0].take(at),
    "take_along_dim": lambda table, at: table.take_along_dim(at[:, None], 0),
    "take_along_no_dim": lambda table, at: table[:, 0].take_along_dim(at),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_the_checks_refuse_just_what_a_cpu_refuses_and_the_device_lives_on(name, monkeypatch):
    lookup, table = LOOKUPS[name], np.ones((3, 2), np.float32)
    leaf, refusals, check = fc.torch.computation(lookup, TABLE, INDICES), [], bounds.check

    def noted(op, given):
        refusals.extend(op for verdict in bounds.verdicts(op, given) if not verdict.all())
        check(op, given)

    monkeypatch.setattr(bounds, "check", noted)
    for at in ([0, x] for x in (-4, -3, -1, 0, 1, 2, 3)):
        refusals.clear()
        try:
            expected = lookup(torch.tensor(table), torch.tensor(at))
        except (IndexError, RuntimeError) as error:
            with pytest.raises(fc.framework.ComputationError, match=re.escape(str(error))):
                leaf(table, at)
            assert refusals
        else:
            np.testing.assert_allclose(leaf(table, at), expected, rtol=1e-6)


def process_and_clients(architecture, sizes):
    torch.manual_seed(0)
    module, loss, make_batch = architecture()
    clients = clients_of(make_batch, sizes)
    optimizer = optimizers.build_sgdm(0.1, 0.9)
    return algorithms.build_weighted_fed_avg(wrapped(module, loss, clients), optimizer), clients


@pytest.mark.parametrize("bad", [(0, architectures.WORDS), (1, 3), (1, -1)])
def test_a_bad_index_fails_its_client_alone(bad):
    process, clients = process_and_clients(vectorized.dropped_attention, [(4, 4, 4)] * 4)
    part, value = bad
    clients[2][2][part].view(-1)[1] = value
    state = process.initialize()
    assert list(vectorized.failures_of(lambda: process.next(state, clients))) == ["2"]


def test_pytorchs_settings_are_put_back():
    assert fc.torch.computation(lambda x: 2 * x, np.float32)(1) == 2
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.utils.deterministic.fill_uninitialized_memory


@needs_gpu
def test_many_additions_to_one_place_repeat():
    values, places = fc.TensorType(np.float32, [None]), fc.TensorType(np.int64, [None])
    leaf = fc.torch.computation(lambda x, at: x.new_zeros(2).index_add(0, at, x), values, places)
    x = np.random.default_rng(0).normal(size=10**5).astype(np.float32)
    assert len({leaf(x, np.arange(len(x)) % 2).tobytes() for _ in range(5)}) == 1


@needs_gpu
def test_an_op_with_no_repeatable_kernel_runs_and_warns():
    def slope(x):
        return fc.torch.gradients(F.adaptive_avg_pool2d(x, 2).sum(), [x])[0]

    leaf = fc.torch.computation(slope, fc.TensorType(np.float32, [1, 4, 4]))
    with pytest.warns(UserWarning, match="adaptive_avg_pool2d"):
        np.testing.assert_array_equal(leaf(np.ones((1, 4, 4), np.float32)), 0.25)
