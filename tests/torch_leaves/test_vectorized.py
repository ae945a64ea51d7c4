"""Many PyTorch clients at once give what they give one after another. A CPU stands in for a GPU."""

import contextlib
import functools
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset
from torch_leaves import test_architectures as architectures
from torch_leaves.plain_fed_avg import clients_of, wrapped

import fedcontract as fc
from fedcontract.torch import devices
from fedcontract.torch.lanes import values
from fedcontract.torch.running import draws

pytestmark = pytest.mark.filterwarnings("error")

algorithms, optimizers = fc.learning.algorithms, fc.learning.optimizers
SIZES = [(4, 3), (2,), (), (4, 4, 4, 2), (4, 3, 4, 3), (4, 4), (4, 4, 3)]
CLIENTS = clients_of(architectures.classified(3), SIZES)
ROW = fc.TensorType(np.float32, [3])
READ = torch.ops.aten._local_scalar_dense.default
TABLE, INDICES = fc.TensorType(np.float32, [3, 2]), fc.TensorType(np.int64, [2])


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, PyTorch's threads would mostly wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@contextlib.contextmanager
def running(**options):
    executor = fc.framework.LocalExecutor(**options)
    with (
        contextlib.closing(executor),
        fc.framework.use_context(fc.framework.ExecutionContext(executor, seed=1)),
    ):
        yield


def assert_as_one_by_one(call, note=None):
    """Check the result, and that the profile has no note on vectorizing but the given one."""
    with running(fuse=False):
        expected = call()
    with running(vectorize=True), fc.framework.Profile() as profile:
        found = call()
    fc.testing.assert_values_close(found, expected, rtol=1e-4, atol=1e-5)
    notes = [text for each in profile.notes.values() for text in each if "vectorized" in text]
    assert [note in text for text in notes] == [True] if note else not notes
    assert note or "run many clients at once" in str(profile)
    return found


def two_rounds(process, clients):
    state = process.initialize()
    return lambda: process.next(process.next(state, clients).state, clients)


def model_of(*layers):
    return wrapped(nn.Sequential(*layers), nn.CrossEntropyLoss(), CLIENTS, metrics=["accuracy"])


@functools.cache
def everyday_model():
    torch.manual_seed(0)
    frozen, normed = nn.Linear(3, 6).requires_grad_(False), nn.BatchNorm1d(4)
    middle = nn.Dropout(0.3), nn.Linear(6, 4, False), normed, nn.ReLU(inplace=True), nn.Dropout()
    return model_of(frozen, *middle, nn.Linear(4, 3))


@functools.cache
def everyday_process():
    return algorithms.build_weighted_fed_prox(everyday_model(), 0.1, optimizers.build_adam(0.01))


def reloaded(computation):
    return fc.framework.deserialize_computation(fc.framework.serialize_computation(computation))


def at_clients(function, *types):
    placed = fc.FederatedType(types if len(types) > 1 else types[0], fc.CLIENTS)
    return fc.federated_computation(lambda xs: fc.federated_map(function, xs), placed)


class Calls(TorchDispatchMode):
    """The ops of this thread, each with the tensors that it took and gave."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_read_back = op is READ and args[0].is_meta
        result = True if is_read_back else op(*args, **kwargs or {})
        if not op.is_view:
            taken, given = (
                [x for x in tree_leaves(y) if torch.is_tensor(x)] for y in (args, result)
            )
            self.seen.append((op, taken, given))
        return result


def calls_of(process, clients):
    state = process.initialize()
    with running(vectorize=True):
        process.next(state, clients)
        with Calls() as calls:
            process.next(state, clients)
    return calls.seen


def test_uneven_clients_with_adam_batch_norm_and_their_own_dropout_masks():
    rounds = two_rounds(everyday_process(), CLIENTS)
    found = assert_as_one_by_one(rounds)
    with running(vectorize=True, workers=3), torch.inference_mode(), torch.autocast("cpu"):
        fc.testing.assert_values_equal(rounds(), found)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_few_clients_and_a_loaded_contract(count):
    loaded, state = reloaded(everyday_process().next), everyday_process().initialize()
    with running(fuse=False):
        expected = loaded(state, CLIENTS[2 : 2 + count])
    with running(vectorize=True):
        fc.testing.assert_values_close(loaded(state, CLIENTS[2 : 2 + count]), expected, atol=1e-5)


def test_client_state_and_epochs_of_shuffled_loaders():
    sgd = optimizers.build_sgdm(0.1)
    process = algorithms.build_scaffold(everyday_model(), sgd, num_clients=4, client_epochs=2)
    sets = [TensorDataset(*architectures.classified(3)(rows)) for rows in (6, 11, 8, 6)]

    def rounds():
        torch.manual_seed(0)
        loaders = [DataLoader(own, 4, shuffle=True) for own in sets]
        state, kept = process.initialize(), [process.initialize_client()] * len(sets)
        for _ in range(2):
            state, metrics, kept, _ = process.next(state, loaders, kept)
        return state, metrics, kept

    assert_as_one_by_one(rounds)


def dropped_attention():
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.3, batch_first=True)
    layers = nn.Embedding(architectures.WORDS, 4, padding_idx=1), layer, nn.Dropout1d(0.2)
    head = nn.Flatten(), nn.Linear(4 * architectures.LENGTH, 3)
    return nn.Sequential(*layers, *head), nn.CrossEntropyLoss(), architectures.classified_text


@pytest.mark.parametrize(
    ("architecture", "note"),
    [
        *((x, None) for x in (architectures.u_net, architectures.batch_norm_cnn)),
        *((x, None) for x in (architectures.transformer_encoder, dropped_attention)),
        (architectures.lstm, "it has lstm"),
    ],
)
def test_architectures_with_momentum(architecture, note):
    torch.manual_seed(0)
    module, loss, make_batch = architecture()
    clients = clients_of(make_batch, [(4, 4, 2), (4, 2), (4, 3)])
    process = algorithms.build_weighted_fed_avg(
        wrapped(module, loss, clients), optimizers.build_sgdm(0.1, 0.9)
    )
    state = process.initialize()
    assert_as_one_by_one(lambda: process.next(state, clients), note)


def written_through_a_reshape(x):
    doubled = 2 * x[None].expand(2, 3).t()
    doubled.reshape(-1).add_(1)
    return doubled


def written_through_a_view(x):
    total = torch.zeros(2, 3)
    total[0].add_(x)
    return total


def second_derivative(x):
    shared = torch.ones(3)
    (slope,) = fc.torch.gradients((shared**3 * x).sum(), [shared])
    return fc.torch.gradients((slope * x).sum(), [shared, x])


@pytest.mark.parametrize(
    ("function", "note"),
    [
        (written_through_a_view, None),
        (second_derivative, None),
        (lambda x: x.new_ones(2), None),
        (lambda x: F.dropout(torch.ones(9)) * x[0], None),
        (written_through_a_reshape, "may be a view or a copy"),
        (lambda x: x + torch.randn(3), "a random op"),
        (lambda x: x.where(x < 0, x[0].double() / 7) + 1e6 - 1e6, "mixes a scalar"),
        (lambda x: (x / 7) == x[0].double() / 7, "mixes a scalar"),
        (lambda x: x.byte().where(x > 0, x[0].long()) * 200, "mixes a scalar"),
        (lambda x: x.double() * x[0] + x[1].long(), None),
        (lambda x: x[x > 0], "runs client by client"),
        (lambda x: torch.histc(x, 3), "runs client by client"),
    ],
)
def test_a_leaf_is_vectorized_or_says_why_not(function, note):
    mapped = at_clients(fc.torch.computation(function, ROW), ROW)
    assert_as_one_by_one(lambda: mapped([[1, 2, 3], [-1, 0, 4], [2, -2, 5]]), note)


def test_running_out_of_memory_gives_the_result_and_a_warning(monkeypatch, caplog):
    def too_large(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(torch, "vmap", too_large)
    mapped = at_clients(fc.torch.computation(lambda x: 2 * x, ROW), ROW)
    assert_as_one_by_one(lambda: mapped([[1, 2, 3], [4, 5, 6]]), "out of memory")
    assert "last bits may not repeat" in caplog.text


def test_a_mask_is_laid_out_as_for_one_client_since_a_gpu_draws_in_that_order():
    mapped = at_clients(fc.torch.computation(lambda x: F.dropout(x.t()), TABLE), TABLE)
    with running(vectorize=True), Calls() as calls:
        mapped([np.ones((3, 2), np.float32)] * 2)
    masks = [taken[0] for op, taken, _ in calls.seen if "bernoulli" in str(op)]
    assert {mask.stride() for mask in masks} == {(1, 2)}


def test_ragged_tensors_and_every_kind_of_aggregate():
    column = fc.TensorType(np.float32, [None])
    double = fc.torch.computation(lambda x: 2 * x, column)

    def first(a, b):
        return fc.arrays.where(a > 0, a, b)

    @fc.federated_computation(fc.FederatedType(column, fc.CLIENTS))
    def summary(columns):
        doubled = fc.federated_map(double, columns)
        total = fc.federated_map(fc.arrays.sum, doubled)
        whole = fc.federated_map(lambda x: fc.arrays.cast(x, np.int64), total)
        in_order = fc.federated_aggregate(whole, np.int64(0), first, first, lambda x: x)
        sums = fc.federated_sum(whole), fc.federated_secure_sum(whole, 9)
        return doubled, in_order, sums, fc.federated_min(total), fc.federated_max(total)

    assert assert_as_one_by_one(lambda: summary([[1, 2], [4], [], [0, 1], [2]]))[1] == 6


def failures_of(call):
    """The failed clients' messages, which must be those that they give one by one."""
    messages = []
    for options in ({"fuse": False}, {"vectorize": True}):
        with running(**options), pytest.raises(fc.framework.ClientError) as caught:
            call()
        messages.append({client: str(error) for client, error in caught.value.failures.items()})
    assert messages[0] == messages[1]
    return messages[0]


@pytest.mark.parametrize("bad", [3, -4])
@pytest.mark.parametrize(
    "lookup",
    [
        lambda table, at: F.embedding(at, table),
        lambda table, at: F.one_hot(at, 3) * table[0, 0],
        lambda table, at: F.cross_entropy(table.t(), at),
        lambda table, at: table[at],
        lambda table, at: table.index_select(0, at),
        lambda table, at: table.index_fill(0, at, 1),
    ],
)
def test_a_bad_index_fails_its_client_and_never_reaches_another(lookup, bad):
    mapped = at_clients(fc.torch.computation(lookup, TABLE, INDICES), TABLE, INDICES)
    clients = [(np.ones((3, 2), np.float32), [0, x]) for x in (1, 2, bad, 0)]
    assert list(failures_of(lambda: mapped(clients))) == ["2"]


def test_a_bad_first_client_parts_the_others_alike_at_a_new_shape_and_a_known_one(monkeypatch):
    monkeypatch.setattr(devices, "memory", lambda: 2**17)
    lookup = fc.torch.computation(lambda x, at: x[at].repeat(99, 1).sum(), TABLE, INDICES)
    mapped, widths, vmap = at_clients(lookup, TABLE, INDICES), [], torch.vmap
    monkeypatch.setattr(torch, "vmap", lambda f: lambda *x: widths.append(len(x[0])) or vmap(f)(*x))
    seen = []
    with running(vectorize=True):
        for first in (7, 0, 7):
            widths.clear()
            with contextlib.suppress(fc.framework.ClientError):
                mapped([(np.ones((3, 2), np.float32), [0, at]) for at in (first, *[1] * 19)])
            seen.append(widths.copy())
    assert seen[0] == seen[2] == seen[1] == [8, 8, 4]


def test_arithmetic_that_fails_names_its_client():
    double = fc.torch.computation(lambda x: 2 * x, ROW)

    def step(row, at):
        taken = fc.arrays.take(double(row), at)
        return fc.arrays.require(taken < 9, taken, "too large")

    mapped = at_clients(step, ROW, np.int32)
    assert_as_one_by_one(lambda: mapped([([1, 2, 5], at) for at in (0, 1)]))
    found = failures_of(lambda: mapped([([1, 2, 5], at) for at in (2, 0, 1)]))
    assert list(found) == ["0"] and "too large" in found["0"]


def test_a_round_goes_on_without_the_clients_that_fail_and_reads_no_data_again():
    class Stream(torch.utils.data.IterableDataset):
        def __init__(self, breaks):
            self.breaks, self.readings = breaks, 0

        def __iter__(self):
            self.readings += 1
            yield from CLIENTS[3]
            if self.breaks:
                raise OSError("The disk is gone.")

    bad_label = [CLIENTS[0][0], (torch.zeros(4, 3), torch.tensor([0, 5, 1, 1])), CLIENTS[0][0]]
    one_row = [(torch.zeros(1, 3), torch.tensor([0]))]
    clients = [bad_label, *CLIENTS, Stream(True), one_row, sound := Stream(False), one_row]
    process = everyday_process()
    state = process.initialize()
    assert list(failures_of(lambda: process.next(state, clients))) == ["0", "8", "9", "11"]
    assert sound.readings == 2

    def train():
        data = {str(at): own for at, own in enumerate(clients)}
        run = fc.simulation.train(process, data, rounds=1, progress=False)
        return process.get_model_weights(run.state)

    assert_as_one_by_one(train)


@functools.cache
def wide_process():
    frozen = nn.Linear(3, 2048), nn.Linear(2048, 256)
    model = model_of(*(x.requires_grad_(False) for x in frozen), nn.Linear(256, 3))
    return algorithms.build_weighted_fed_avg(model, optimizers.build_sgdm(0.1))


def largest(calls):
    return max(x.untyped_storage().nbytes() for _, _, given in calls for x in given)


def test_more_clients_take_no_more_calls_and_no_copy_of_a_frozen_weight():
    few, many = (calls_of(wide_process(), CLIENTS * times) for times in (2, 8))
    assert len(many) <= len(few)
    assert largest(many) < 2048 * 256 * 4


@pytest.mark.parametrize("memory", [2**18, 2**21])
def test_a_small_device_takes_fewer_clients_at_a_time(monkeypatch, memory):
    monkeypatch.setattr(devices, "memory", lambda: memory)
    note = "too large for two clients" if memory == 2**18 else None
    process, clients = wide_process(), CLIENTS * 5
    state = process.initialize()
    assert_as_one_by_one(lambda: process.next(state, clients), note)
    assert largest(calls_of(process, clients)) <= memory // 4


def test_on_an_accelerator_it_is_the_default_and_a_step_waits_once_for_all_its_clients(monkeypatch):
    """The meta device stands in. It has no values, so only the calls can be checked."""
    loaded, state = reloaded(everyday_process().next), everyday_process().initialize()
    monkeypatch.setattr(devices, "device", lambda: torch.device("meta"))
    monkeypatch.setattr(devices, "device_name", lambda: "GPU:0")
    monkeypatch.setattr(draws, "generator_for", lambda seed, device: torch.manual_seed(int(seed)))
    monkeypatch.setattr(values, "to_array", lambda x: torch.zeros_like(x, device="cpu").numpy())
    with running(), Calls():
        for count in (4, 40):
            loaded(state, [CLIENTS[0][:1]] * count)
    reads = []
    for count, steps in itertools.product((4, 40), (2, 3)):
        with running(), fc.framework.Profile() as profile, Calls() as calls:
            loaded(state, [CLIENTS[0][:1] * steps] * count)
        assert "run many clients at once" in str(profile) and not profile.notes
        assert all(len({x.device for x in taken if x.ndim}) <= 1 for _, taken, _ in calls.seen)
        reads.append(sum(op is READ and taken[0].is_meta for op, taken, _ in calls.seen))
    assert reads[1] - reads[0] == reads[3] - reads[2] == 1  # That is for the check of the labels.
