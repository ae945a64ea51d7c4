"""A fused stage of PyTorch leaves gives what the plain steps give, in less time and memory."""

import contextlib
import functools
import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch_leaves.plain_fed_avg import Apply, clients_of, wrapped

import fedcontract as fc
from fedcontract.fingerprints.arrays import seal
from fedcontract.torch import devices
from fedcontract.torch.fused import caller, machines
from fedcontract.torch.leaf import TorchLeaf
from fedcontract.torch.replay.tape import Tape
from fedcontract.torch.tensors import to_tensor

SIZES = [(4, 3), (2,), (), (3, 3, 2)] * 4  # A chunk has two of these clients.
CLIENTS = clients_of(lambda rows: (torch.randn(rows, 3), torch.randint(2, (rows,))), SIZES)
ROW = fc.TensorType(np.float32, [2])


@pytest.fixture(autouse=True)
def early_replays(monkeypatch):
    """The second batch of each shape is replayed, so that few batches show what many would."""
    monkeypatch.setattr(caller, "USES_BEFORE_RECORDING", 1)


@contextlib.contextmanager
def running(**options):
    executor = fc.framework.LocalExecutor(**options)
    with (
        contextlib.closing(executor),
        fc.framework.use_context(fc.framework.ExecutionContext(executor)),
    ):
        yield


def process_of(*layers):
    model = wrapped(nn.Sequential(*layers), nn.CrossEntropyLoss(), CLIENTS, metrics=["accuracy"])
    return fc.learning.algorithms.build_weighted_fed_prox(
        model, 0.1, fc.learning.optimizers.build_adam(0.01)
    )


@functools.cache
def process_for(place):
    """A stage is prepared once, so each place gets a process of its own."""
    torch.manual_seed(0)
    if place == "dense":
        scaled = Apply(lambda _, x: (x - 1) / 3)
        return process_of(scaled, nn.Linear(3, 4), nn.GELU(), nn.Dropout(0.3), nn.Linear(4, 2))
    return process_of(nn.Linear(3, 4, False), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))


@pytest.fixture(params=["host", "dense", "device"])
def place(request, monkeypatch):
    """The steps that a GPU would take run on the CPU's tensors too."""
    monkeypatch.setattr(devices, "is_accelerator", lambda: request.param == "device")
    return request.param


def test_fusing_and_workers_do_not_change_a_round(place):
    process = process_for(place)
    state = process.initialize()
    with running(fuse=False):
        expected = process.next(state, CLIENTS)
    with running(workers=1), fc.framework.Profile() as profile:
        alone = process.next(state, CLIENTS)
    with running(workers=3):
        fc.testing.assert_values_equal(process.next(state, CLIENTS), alone)
    assert "run prepared steps" in str(profile) and "one by one" not in str(profile)
    same = fc.testing.assert_values_close if place == "device" else fc.testing.assert_values_equal
    same(alone, expected)


def letters(**options):
    return Apply(lambda _, x: (x > 0).long()), nn.Embedding(2, 4, **options)


REPLAYED = {
    "dense": lambda: [nn.Linear(3, 12), Apply(lambda _, x: 2 * x.tanh()), nn.Dropout()],
    "attention": lambda: [*letters(), nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True)],
    "dropped attention": lambda: [
        *letters(),
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    ],
    "convolution": lambda: [
        *(nn.Linear(3, 16), nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 3, 3, padding=1)),
        *(nn.GroupNorm(3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
    ],
    "recurrent": lambda: [
        *letters(),
        Apply(lambda own, x: own.lstm(x)[0], lstm=nn.LSTM(4, 4, batch_first=True)),
    ],
    "idle weight": lambda: [nn.Linear(3, 12), Apply(lambda _, x: x, idle=nn.Linear(1, 1))],
}
OP_BY_OP = {
    "sparse gradient": lambda: letters(sparse=True),
    "sizes from values": lambda: [nn.Linear(3, 12), Apply(lambda _, x: x + x[x > 0].sum())],
}


@pytest.mark.parametrize("kind", REPLAYED | OP_BY_OP)
def test_a_step_at_a_known_shape_is_one_call_if_its_ops_allow_it(monkeypatch, kind):
    process = process_of(*(REPLAYED | OP_BY_OP)[kind](), nn.Flatten(), nn.Linear(12, 2))
    with running(fuse=False):
        expected = process.next(process.initialize(), CLIENTS[:4])
    names, call = [], TorchLeaf.call
    monkeypatch.setattr(TorchLeaf, "call", lambda x, *rest: names.append(x.name) or call(x, *rest))
    with running(workers=1):
        fc.testing.assert_values_equal(process.next(process.initialize(), CLIENTS[:4]), expected)
    assert names.count("train") == (3 if kind in REPLAYED else 6)  # Six batches, of three sizes.


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}])
def test_a_replayed_step_takes_in_the_optimizer_and_leaves_the_state_alone(monkeypatch, options):
    model = wrapped(nn.Linear(3, 2), nn.CrossEntropyLoss(), CLIENTS)
    process = fc.learning.algorithms.build_weighted_fed_avg(
        model, fc.learning.optimizers.build_sgdm(0.1, **options)
    )
    state = process.initialize()
    with running(fuse=False):
        expected = process.next(state, CLIENTS)
    process.next(state, CLIENTS)
    updates, subtract = [], machines.FOR_EACH["subtract"]
    monkeypatch.setitem(machines.FOR_EACH, "subtract", lambda *x: updates.append(x) or subtract(*x))
    fc.testing.assert_values_equal(process.next(state, CLIENTS), expected)
    assert len(updates) <= len(CLIENTS)  # For each client's change, and none for its batches.
    fc.testing.assert_values_equal(state, process.initialize())


@pytest.mark.parametrize("rows", [1, 3])
def test_a_fused_leaf_still_checks_the_sizes_that_it_branches_on(rows):
    column = fc.TensorType(np.float32, [None])
    scaled = fc.torch.computation(lambda x: x * (2 if len(x) == 1 else 3), column)
    mapped = fc.federated_computation(
        lambda xs: fc.federated_map(scaled, xs), fc.FederatedType(column, fc.CLIENTS)
    )
    with running(workers=1):
        found = mapped([np.ones(size, np.float32) for size in (rows, 1, 2) * 2])
    assert [x[0] for x in found] == [2 if rows == 1 else 3, 2, 3] * 2


def mapped_with_gradient(function):
    types = fc.TensorType(np.float32, [24, 6]), fc.TensorType(np.int64, [24])

    @fc.torch.computation(*types)
    def step(x, y):
        return (result := function(x, y)), fc.torch.gradients(result.sum(), [x])

    placed = fc.FederatedType(types, fc.CLIENTS)
    return fc.federated_computation(lambda xs: fc.federated_map(step, xs), placed)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: F.cross_entropy(x, y, x[0].detach().abs(), label_smoothing=0.1),
        lambda x, y: x.masked_fill((y < 0)[:, None], x[0, 0]) * x,
        lambda x, y: (x * (y < 0)[:, None]).view(4, 6, 6) @ x.detach()[None, 0, :, None],
    ],
)
def test_a_replay_adds_in_the_usual_order_also_when_its_first_batch_hid_the_difference(function):
    rng = np.random.default_rng(0)
    labels = [np.where(rng.random(24) < x, -100, rng.integers(6, size=24)) for x in [0, 0.4] * 8]
    clients = [(rng.normal(size=(24, 6)).astype(np.float32), y) for y in [labels[0], *labels]]
    mapped = mapped_with_gradient(function)
    with running(fuse=False):
        expected = mapped(clients)
    with running(workers=1):
        fc.testing.assert_values_equal(mapped(clients), expected)


@pytest.mark.filterwarnings("ignore:.*(Anomaly|Error detected)")
def test_anomaly_detection_sees_a_step_that_was_replayed_before():
    mapped = mapped_with_gradient(lambda x, y: x.sqrt())
    clients = [(np.full((24, 6), -1, np.float32), np.zeros(24, np.int64))] * 3
    with running(workers=1):
        mapped(clients)
        with torch.autograd.detect_anomaly(), pytest.raises(fc.framework.ClientError, match="nan"):
            mapped(clients)


def test_a_recording_sets_no_flag_that_another_thread_could_leave_set():
    with Tape([]):
        assert not is_in_torch_dispatch_mode()


@pytest.mark.parametrize("options", [{"workers": 1}, {"vectorize": True}])
def test_a_seed_that_is_written_to_is_read_when_it_is_set(options):
    @fc.torch.computation(np.int64)
    def dropped(seed):
        fc.torch.manual_seed(seed.add_(1))
        return seed.add_(1), F.dropout(torch.ones(1), 0.1)

    mapped = fc.federated_computation(
        lambda xs: fc.federated_map(dropped, xs), fc.FederatedType(np.int64, fc.CLIENTS)
    )
    seeds = [0, 0, 0, *range(40)]
    expected = list(map(dropped, seeds))
    with running(**options):
        fc.testing.assert_values_equal(mapped(seeds), expected)


def test_a_check_of_values_is_made_at_a_known_shape_too():
    number = fc.TensorType(np.int64, [1])
    negated = fc.torch.computation(lambda x: torch.div(x, -1, rounding_mode="trunc"), number)
    mapped = fc.federated_computation(
        lambda xs: fc.federated_map(negated, xs), fc.FederatedType(number, fc.CLIENTS)
    )
    with running(workers=1), pytest.raises(fc.framework.ClientError, match="a quotient that fits"):
        mapped([[1], [2], [-(2**63)]])


def test_a_failed_client_is_named_with_its_step_and_no_data_is_read_again(place):
    class Counted(torch.utils.data.IterableDataset):
        readings = 0

        def __iter__(self):
            self.readings += 1
            return iter(CLIENTS[0])

    process, neighbour, messages = process_for(place), Counted(), []
    bad = [CLIENTS[0][0], (torch.zeros(2, 3), torch.tensor([0, 5]))]
    for fuse in (True, False):
        with running(fuse=fuse), pytest.raises(fc.framework.ClientError) as caught:
            process.next(process.initialize(), [*CLIENTS[:4], neighbour, bad, *CLIENTS[6:]])
        messages.append(str(caught.value))
        assert list(caught.value.failures) == ["5"] and neighbour.readings == len(messages)
    assert messages[0] == messages[1] and "Target 5 is out of bounds" in messages[0]


def test_sequences_strings_and_failing_arithmetic_beside_a_leaf(place):
    double = fc.torch.computation(lambda row: 2 * row, ROW)

    def step(rows, shift):
        doubled = fc.sequence_map(lambda row: double(row) + shift, rows)
        total = fc.sequence_sum(doubled)
        top = fc.arrays.max(double(total))
        checked = fc.arrays.require(top < 100, top, "too large")
        return doubled, total, fc.arrays.where(checked > 0, "up", "down")

    @fc.federated_computation(fc.FederatedType(fc.SequenceType(ROW), fc.CLIENTS), ROW)
    def mapped(data, shift):
        return fc.federated_map(step, (data, fc.federated_value(shift, fc.CLIENTS)))

    with running():
        found = mapped([[[1, 2], [3, 4]], [[-5, -6]]], [1, 0])
        with pytest.raises(fc.framework.ClientError, match=r"(?s)'1' failed.*too large.*fused_st"):
            mapped([[[1, 2]], [[99, 0]]], [0, 0])
    expected = [([[3, 4], [7, 8]], [10, 12], "up"), ([[-9, -12]], [-9, -12], "down")]
    fc.testing.assert_values_equal([(list(rows), *rest) for rows, *rest in found], expected)


def test_the_cohort_alone_divides_the_threads_and_the_users_setting_stays():
    seen = set()

    class Watching(torch.utils.data.IterableDataset):
        def __iter__(self):
            seen.add(torch.get_num_threads())
            return iter(CLIENTS[1])

    process, before = process_for("host"), torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        for workers in (1, 3):
            with running(workers=workers):
                for clients, share in [(5, 1), (1, 4), (2, 2)]:
                    seen.clear()
                    process.next(process.initialize(), [Watching() for _ in range(clients)])
                    assert seen == {share}
        with ThreadPoolExecutor(1) as new:
            assert torch.get_num_threads() == new.submit(torch.get_num_threads).result() == 4
    finally:
        torch.set_num_threads(before)


def test_a_round_copies_no_frozen_weight():
    frozen = nn.Linear(1024, 1024).requires_grad_(False)
    process = process_of(nn.Linear(3, 1024), frozen, nn.Linear(1024, 2))
    with running(workers=2):
        state = process.next(process.initialize(), CLIENTS[:2]).state
        tracemalloc.start()
        try:
            process.next(state, CLIENTS[:4])
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < frozen.weight.nbytes / 2


def test_a_sealed_array_is_shared_on_a_cpu_and_goes_to_another_device_once():
    array, elsewhere = seal(np.ones(3, np.float32)), torch.device("meta")
    assert to_tensor(array, torch.device("cpu")).data_ptr() == array.ctypes.data
    uploaded = weakref.ref(to_tensor(array, elsewhere))
    assert to_tensor(array, elsewhere) is uploaded()
    changing = array.copy()
    assert to_tensor(changing, elsewhere) is not to_tensor(changing, elsewhere)
    del array
    gc.collect()
    assert uploaded() is None


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_arithmetic_on_many_weights_at_once_has_numpys_bits(dtype):
    rng = np.random.default_rng(0)
    weights = [
        np.append(rng.normal(size=size), [0, np.inf, np.nan]).astype(dtype) for size in (70, 9)
    ]
    copied = fc.torch.computation(
        lambda xs: [x.clone() for x in xs], fc.to_type([fc.arrays.type_of(x) for x in weights])
    )

    def steps(xs, rate):
        terms = [(x / rate, rate * x, rate + x, x - rate, rate - x, rate / x) for x in xs]
        return [(*each, each[0] / each[2], each[1] * each[3], each[1] - each[0]) for each in terms]

    types = fc.FederatedType((copied.type_signature.parameter, dtype), fc.CLIENTS)
    mapped = fc.federated_computation(
        lambda pairs: fc.federated_map(lambda xs, rate: steps(copied(xs), rate), pairs), types
    )
    rates = [dtype(rate) for rate in (0.3, 0, np.inf, np.nan)]
    with running(), np.errstate(all="ignore"):
        expected = [steps(weights, rate) for rate in rates]
        fc.testing.assert_values_equal(mapped([(weights, rate) for rate in rates]), expected)
