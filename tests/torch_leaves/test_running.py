"""Gradients, writes and random numbers in a running leaf."""

import concurrent.futures
import pickle

import numpy as np
import pytest
import torch
from engine.helpers import call_on
from torch import nn
from torch.nn import functional as F
from torch_leaves.leaves import ROWS, assert_close, rows, seeded, stored

import fedcontract as fc
from fedcontract.torch import devices, gradients

WEIGHTS = fc.TensorType(np.float32, [4])
ONES = np.ones(4, np.float32)


def held_still(w, x):
    with torch.no_grad():
        target = x @ w.exp()
    loss = ((x @ w - target) ** 2).sum() + (w * w.detach()).sum() + (w * w.data).sum()
    return gradients(loss, [w])


def two_steps(w, x):
    for _ in range(2):
        w = w - 0.1 * gradients(((x @ w) ** 2).mean(), [w])[0]
    return w


def through_a_step(w, x):
    return gradients((two_steps(w, x) ** 2).sum(), [w])


def with_a_penalty(w, x):
    (slope,) = torch.autograd.grad((x @ w).tanh().sum(), w, create_graph=True)
    return gradients(slope.norm(), [w])


def sparse_rows(w, x):
    table = w.view(2, 2)
    return gradients(F.embedding((x > 0).long(), table, sparse=True).sum(), [table])[0].exp()


@pytest.mark.parametrize(
    "function", [held_still, two_steps, through_a_step, with_a_penalty, sparse_rows]
)
def test_gradients_are_autograds(function):
    expected = function(torch.ones(4, requires_grad=True), torch.from_numpy(rows(3)))
    assert_close(stored(function, WEIGHTS, ROWS)(ONES, rows(3)), expected)


def test_steps_may_be_taken_in_place():
    def in_place(w, x):
        for _ in range(2):
            w -= 0.1 * gradients(((x @ w) ** 2).mean(), [w])[0]
        return w

    expected = two_steps(torch.ones(4, requires_grad=True), torch.from_numpy(rows(3)))
    assert_close(stored(in_place, WEIGHTS, ROWS)(ONES, rows(3)), expected)


def test_a_gradient_is_zero_where_nothing_depends_and_is_its_own_tensor():
    def slopes(a, b, c):
        first, second, third = gradients((a + b).sum(), [a, b, c])
        return first.mul_(2), second, third

    assert_close(stored(slopes, *[WEIGHTS] * 3)(ONES, ONES, ONES), (2 * ONES, ONES, 0 * ONES))


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_the_callers_modes_change_nothing(mode):
    with mode():
        leaf = fc.torch.computation(two_steps, WEIGHTS, ROWS).body
        got = leaf.run([ONES, rows(3)], None)
    assert_close(got, [two_steps(torch.ones(4, requires_grad=True), torch.from_numpy(rows(3)))])


class Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx, shown, hidden):
        return (shown > 0).float()

    @staticmethod
    def backward(ctx, slope):
        return slope, slope


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)


STEP = Step.apply
HOOKED = seeded(lambda: nn.Linear(4, 1))
HOOKED.register_full_backward_hook(lambda module, into, out: (into[0] * 2,))


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: STEP(x, x),
        lambda x: Step.apply(torch.ones(4), x),
        lambda x: x.register_hook(torch.neg) and x,
        Reverse.apply,
        lambda x: (Dirty.apply(y := x.clone()), y)[1],
        HOOKED,
    ],
)
def test_a_backward_of_ones_own_is_never_lost(forward):
    with pytest.raises(TypeError, match=r"(?s)backward.*cannot be stored.*test_running\.py"):
        fc.torch.computation(lambda x: gradients(forward(x).sum(), [x]), ROWS)


def test_a_function_of_ones_own_may_run_where_no_gradient_passes():
    slope = stored(lambda w, x: gradients((STEP(x, x) @ w).sum(), [w])[0], WEIGHTS, ROWS)
    assert_close(slope(ONES, rows(3)), (rows(3) > 0).sum(0))


def test_a_norm_updates_copies_of_its_statistics():
    norm = nn.BatchNorm1d(4)
    buffers = {name: x.numpy().copy() for name, x in norm.named_buffers()}

    def forward(buffers, x):
        return torch.func.functional_call(norm, buffers, (x,)), buffers

    got = fc.torch.computation(forward)(buffers, rows(3))
    assert_close(got, (norm(torch.from_numpy(rows(3))), dict(norm.named_buffers())))
    assert_close(buffers, dict(nn.BatchNorm1d(4).named_buffers()))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.view(-1)[1:],
        lambda x: x.data,
        lambda x: x.float().contiguous(),
        lambda x: F.dropout(x, training=False),
        lambda x: torch.einsum("ij->ji", x),
        lambda x: torch.broadcast_tensors(torch.ones(4), x)[1],
    ],
)
def test_a_write_to_a_view_reaches_the_result_and_not_the_argument(view):
    def zeroed(x):
        view(x).zero_()
        return x

    given = rows(2)
    (got,) = fc.torch.computation(zeroed, ROWS).body.run([given], None)
    assert_close((got, given), (zeroed(torch.from_numpy(rows(2))), rows(2)))


def test_a_result_shares_no_memory_with_an_argument_or_a_constant():
    table = torch.ones(4)
    leaf = fc.torch.computation(lambda x: (x[0], table), ROWS).body
    given = rows(2)
    given.flags.writeable = False
    for result in leaf.run([given], None):
        result[:] = 7
    assert_close(leaf.run([given], None), [rows(2)[0], ONES])


def test_only_an_argument_that_is_written_is_copied():
    leaf = fc.torch.computation(lambda a, b: (a, b.add_(a)), WEIGHTS, WEIGHTS).body
    given = [torch.ones(4), torch.ones(4)]
    results = leaf.call(given, None)
    assert [x.data_ptr() == y.data_ptr() for x, y in zip(given, results, strict=True)] == [1, 0]


def test_a_value_is_freed_after_its_last_use():
    def chain(x):
        for _ in range(20):
            x = x.sin()
        return x

    leaf, held = fc.torch.computation(chain, ROWS).body, []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                held.append(
                    torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage())
                )
                assert sum(not x.expired() for x in held) <= 2
            return result

    given = torch.ones(2, 4)
    with Counting():
        leaf.call([given], None)
    assert len(held) == 20


def _layers():
    attention, lstm = nn.MultiheadAttention(4, 2, 0.5), nn.LSTM(4, 3, 3, dropout=0.5, proj_size=2)
    gru = nn.GRU(4, 3, 2, dropout=0.5, bidirectional=True, batch_first=True)
    return {
        "dropout": nn.Dropout(0.3),
        "in place": lambda x: F.dropout(x, inplace=True),
        "channels": nn.Dropout1d(),
        "alpha": nn.AlphaDropout(),
        "attention": lambda x: attention(x, x, x, need_weights=False)[0],
        "causal": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5, is_causal=True),
        "masked": lambda x: F.scaled_dot_product_attention(x, x, x, x[..., :1] > 0, 0.5, scale=2),
        "lstm": lambda x: lstm(x),
        "gru": lambda x: gru(x),
        "depth": lambda x: x * torch.empty(len(x), 5, 1).bernoulli_(0.5),
        "noise": lambda x: (torch.randn_like(x), torch.rand(len(x)), torch.randint(99, [9])),
        "choice": lambda x: (torch.randperm(9), torch.multinomial(x[0].exp(), 2)),
    }


RANDOM = seeded(_layers)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("layer", RANDOM.values(), ids=RANDOM)
def test_random_ops_draw_from_the_seed_alone_and_as_pytorch_does(layer):
    leaf = fc.torch.computation(lambda x: layer(x), fc.TensorType(np.float32, [None, 5, 4])).body
    before, given = torch.get_rng_state(), [rows(3, 5, 4)]
    first = leaf.run(given, np.int64(1))
    assert leaf.is_random
    assert_close(first, leaf.run_eagerly(given, np.int64(1)))
    assert not np.array_equal(first[0], leaf.run(given, np.int64(1 + 2**32))[0])
    assert torch.equal(before, torch.get_rng_state())


def test_draws_are_uniform_from_the_first_one_on():
    leaf = fc.torch.computation(lambda: torch.rand(700)).body
    drawn = np.array([leaf.run([], np.int64(seed))[0] for seed in range(-200, 200)])
    assert abs(drawn.mean(0) - 0.5).max() < 0.07 and abs(drawn.var() - 1 / 12) < 0.001


def test_threads_do_not_disturb_each_others_draws():
    leaf = fc.torch.computation(lambda x: sum(F.dropout(x) for _ in range(30)), ROWS).body

    def run(seed):
        return leaf.run([rows(500)], np.int64(seed))[0]

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(list(threads.map(run, range(8))), list(map(run, range(8))))


def test_a_seed_of_the_functions_own_replaces_the_runs():
    def noise(seed):
        fc.torch.manual_seed(seed)
        return torch.rand(8)

    computation = stored(noise, np.int64)
    assert not computation.body.is_random
    assert list(computation(1)) == list(computation(1)) != list(computation(2))


def test_dropout_that_is_off_needs_no_seed():
    assert not fc.torch.computation(lambda x: F.dropout(x, training=False), ROWS).body.is_random


def test_an_eager_run_calls_the_function_on_real_tensors():
    seen = []

    def step(w, x):
        seen.append(x.detach())
        return two_steps(w, x)

    computation = fc.torch.computation(step, WEIGHTS, ROWS)
    got = call_on(fc.framework.ReferenceExecutor(eager=True), computation, ONES, rows(3))
    assert_close((got, seen[-1]), (computation(ONES, rows(3)), rows(3)))


def test_a_leaf_goes_to_a_worker_without_its_function():
    leaf = pickle.loads(pickle.dumps(fc.torch.computation(lambda x: -x, ROWS).body))
    assert_close(leaf.run_eagerly([rows(2)], None), [-rows(2)])


def test_a_visible_gpu_is_chosen_and_named(monkeypatch):
    """Only the choice: this is PyTorch's answer on a machine with a GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    monkeypatch.setattr(devices, "device", devices.device.__wrapped__)
    assert devices.device_name() == "GPU:1 (A100)"


@pytest.mark.parametrize("layer", ["dropout", "causal", "depth", "noise"])
def test_no_tensor_stays_behind_on_the_cpu(layer, monkeypatch):
    """The meta device stands in for a GPU: like one, it refuses to mix with the CPU."""
    table = torch.ones(4)

    def forward(x):
        x = x.cpu() + table + torch.arange(4) + torch.tensor([1.0, 2, 3, 4])
        return RANDOM[layer](x), gradients(x.sum(), [x])

    leaf = fc.torch.computation(forward, fc.TensorType(np.float32, [None, 5, 4])).body
    monkeypatch.setattr(devices, "device", lambda: torch.device("meta"))
    monkeypatch.setattr("fedcontract.torch.running.draws.generator_for", lambda *_: None)
    results = leaf.call([torch.ones(3, 5, 4, device="meta")], np.int64(0))
    assert {result.device.type for result in results} == {"meta"}
