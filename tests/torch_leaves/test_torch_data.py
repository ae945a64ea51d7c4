"""PyTorch's tensors, datasets and loaders as clients' data."""

import contextlib
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset
from transformers import BatchEncoding

import fedcontract as fc
from fedcontract.learning.templates import LearningProcess, LearningProcessOutput
from fedcontract.simulation import CheckpointError, batches

PAIRS = fc.SequenceType(((np.int64, [None]), (np.float32, [None, 3])))


class Noisy(Dataset):
    """Each example is its number, and a draw from each global generator."""

    def __init__(self, size=12):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index, torch.tensor([torch.rand(()), np.random.rand(), random.random()])


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def tensors(size=5):
    return torch.arange(size), torch.arange(3.0 * size).reshape(-1, 3).requires_grad_()


def examples(size=5):
    return list(zip(*tensors(size), strict=True))


def joined(sequence):
    """All of a sequence's numbers and draws, and the size of each batch."""
    first = np.zeros(0, np.int64), np.zeros((0, 3), np.float32), np.zeros(0, np.int32)
    whole = (np.int64, [None]), (np.float32, [None, 3]), (np.int32, [None])

    def add(before, batch):
        size = fc.arrays.reshape(fc.arrays.length(batch[0]), [1])
        return tuple(map(fc.arrays.concatenate, before, (*batch, size)))

    return fc.sequence_reduce(sequence, first, fc.federated_computation(add, whole, PAIRS.element))


read = fc.federated_computation(joined, PAIRS)


@fc.federated_computation(fc.FederatedType(PAIRS, fc.CLIENTS))
def two_epochs(data):
    return fc.federated_map(lambda own: (joined(own), joined(own)), data)


@contextlib.contextmanager
def seeded(seed, executor=None):
    context = fc.framework.ExecutionContext(
        executor or fc.framework.LocalExecutor(workers=4), seed=seed
    )
    with contextlib.closing(context.executor), fc.framework.use_context(context):
        yield


def same(one, other):
    return all(map(np.array_equal, fc.structure.flatten(one), fc.structure.flatten(other)))


@pytest.mark.parametrize(
    "data",
    [
        DataLoader(TensorDataset(*tensors()), 2),
        DataLoader(Subset(TensorDataset(*tensors(9)), range(5)), 2),
        DataLoader(Stream(examples()), 2),
        Stream(DataLoader(examples(), 2)),
        list(DataLoader(examples(), 2)),
        batches(tensors(), 2),
        batches(Subset(TensorDataset(*tensors(9)), torch.arange(5)), 2),
        batches(Subset(examples(9), range(5)), 2),
        batches(Stream(examples()), 2),
    ],
)
def test_each_form_gives_the_same_batches(data):
    assert same(read(data), (np.arange(5), np.arange(15).reshape(5, 3), np.array([2, 2, 1])))


def test_a_dataset_is_cut_as_its_arrays_are():
    options = {"epochs": 2, "shuffle_seed": 3}
    lazy = batches(Subset(examples(), range(5)), 2, **options)
    assert same(read(lazy), read(batches(tensors(), 2, **options)))
    assert read(batches(Stream(examples()), 2, epochs=2))[2].tolist() == [2, 2, 1] * 2
    with pytest.raises(TypeError, match="cannot be shuffled"):
        batches(Stream(examples()), 2, shuffle_seed=0)
    with pytest.raises(TypeError, match="in batches already"):
        batches(lazy, 2)


@pytest.mark.parametrize("container", [dict, BatchEncoding])
def test_fields_bind_by_name(container):
    element = {"ids": (np.int32, [None, 2]), "text": (np.str_, [None])}
    identity = fc.federated_computation(lambda data: data, fc.SequenceType(element))
    rows = [{"text": word, "ids": torch.tensor([1, 2])} for word in "ab"]
    loader = DataLoader(
        rows, 2, collate_fn=lambda x: container(torch.utils.data.default_collate(x))
    )
    (batch,) = identity(loader)
    assert (batch["ids"].tolist(), batch["text"].tolist()) == ([[1, 2]] * 2, [b"a", b"b"])


def test_any_tensor_is_an_argument():
    double = fc.federated_computation(lambda x: 2 * x)
    plain = torch.tensor([1.0, 0.0])
    for tensor in (torch.nn.Parameter(plain), plain.to_sparse(), plain.bfloat16()):
        assert double(tensor).tolist() == [2, 0]
    assert double(plain.bfloat16()).dtype.name == "bfloat16"
    total = fc.federated_computation(fc.federated_sum, fc.FederatedType(torch.float32, fc.CLIENTS))
    assert total(torch.nn.Parameter(torch.tensor([1.0, 2.0]))) == 3
    clients = fc.simulation.datasets.TestClientData({"a": tensors()})
    assert clients.arrays_for_client("a")[1].shape == (5, 3)


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_order_and_transforms_are_always_new_but_follow_the_seed(generator):
    clients = [DataLoader(Noisy(), 5, shuffle=True, generator=generator)] * 8

    def two_rounds(seed, executor=None):
        with seeded(seed, executor):
            return [two_epochs(clients), two_epochs(clients)]

    rounds, outside = two_rounds(1), (random.getstate(), np.random.get_state()[1].tolist())
    epochs = [epoch for each in rounds for client in each for epoch in client]
    assert all(sorted(numbers) == list(range(12)) for numbers, _, _ in epochs)
    assert len({tuple(numbers) for numbers, _, _ in epochs}) == len(epochs) == 32
    draws = np.array([drawn for _, drawn, _ in epochs])
    assert len(np.unique(draws)) > 0.99 * draws.size
    assert same(rounds, two_rounds(1, fc.framework.LocalExecutor(workers=1)))
    assert same(rounds, two_rounds(1, fc.framework.ReferenceExecutor()))
    assert not same(rounds, two_rounds(2))
    assert outside == (random.getstate(), np.random.get_state()[1].tolist())


def test_without_a_seed_of_ours_pytorchs_own_decides():
    def shuffled(seed, generator=None):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            loader = DataLoader(Noisy(), 5, shuffle=True, generator=generator)
            return [read(loader), read(loader)]

    first, second = shuffled(0)
    assert same([first, second], shuffled(0)) and not same(first, second)
    assert same(*(shuffled(seed, torch.Generator().manual_seed(5)) for seed in (0, 1)))


def test_a_dataset_that_seeds_itself_keeps_its_numbers():
    class Fixed(IterableDataset):
        def __iter__(self):
            torch.manual_seed(0)
            return ((index, torch.rand(3)) for index in range(4))

    expected = torch.rand(4, 3, generator=torch.Generator().manual_seed(0))
    np.testing.assert_array_equal(read(DataLoader(Fixed(), 1))[1], expected)


def test_a_batch_is_loaded_only_when_its_step_comes():
    events = []

    class Watched(Noisy):
        def __getitem__(self, index):
            events.append("load")
            return super().__getitem__(index)

    @fc.python_computation(PAIRS, result=())
    def walk(data):
        for _ in data:
            events.append("step")

    with seeded(0, fc.framework.ReferenceExecutor()):
        walk(DataLoader(Watched(4), 2))
    assert events == ["load", "load", "step"] * 2


def test_single_examples_where_batches_are_expected_get_advice():
    with pytest.raises(TypeError, match=r"client 1\]\[0\](.|\n)*wrap it in a DataLoader"):
        two_epochs([[], Noisy()])
    with pytest.raises(RuntimeError, match="wrap it in a DataLoader"):
        read(Stream(examples()))
    with pytest.raises(TypeError, match=r"simulation\.batches\(arrays, batch_size\)"):
        read(tensors())
    count = fc.federated_computation(fc.sequence_length, fc.SequenceType((int, (float, [3]))))
    assert count(Noisy()) == 12


def test_what_can_be_read_only_once_is_never_taken_for_empty(process):
    with pytest.raises(RuntimeError, match="Stream gave examples when it was first read"):
        two_epochs([DataLoader(Stream(iter(examples())), 2)])
    with pytest.raises(RuntimeError, match="Stream gave examples when it was first read"):
        read(batches(Stream(iter(examples())), 2, epochs=2))
    once = iter(DataLoader(examples(), 2))
    assert same(*two_epochs([once])[0])
    with pytest.raises(ValueError, match="used up by an earlier call"):
        read(once)
    with pytest.raises(TypeError, match="client 'a' is an iterator"):
        train(process, {"a": iter([])})
    assert read(DataLoader(Stream([]), 2))[2].size == 0


@pytest.fixture(scope="module")
def process():
    """Its state is a sum that depends on the order of the examples, and on every draw."""

    def digest(own):
        numbers, draws, _ = joined(own)
        places = fc.arrays.cast(fc.arrays.arange(fc.arrays.length(numbers)), np.float32)
        return fc.arrays.sum(places * numbers) + fc.arrays.sum(draws)

    @fc.federated_computation(
        fc.FederatedType(np.float32, fc.SERVER), fc.FederatedType(PAIRS, fc.CLIENTS)
    )
    def add(total, data):
        step = fc.federated_sum(fc.federated_map(digest, data))
        total = fc.federated_map(lambda a, b: a + b, (total, step))
        return LearningProcessOutput(total, fc.federated_zip({"step": step}))

    return LearningProcess(
        fc.federated_computation(lambda: fc.federated_value(0.0, fc.SERVER)),
        add,
        fc.federated_computation(lambda total: total, np.float32),
        fc.federated_computation(lambda _, total: total, np.float32, np.float32),
    )


def train(process, data, rounds=3, **options):
    return fc.simulation.train(process, data, rounds=rounds, progress=False, **options)


def test_train_cuts_examples_into_batches(process):
    def total(own):
        return train(process, {"a": own}, batch_size=2, epochs=2).state

    in_arrays = total(
        fc.simulation.datasets.TestClientData({"a": tensors()}).arrays_for_client("a")
    )
    assert total(tensors()) == total(TensorDataset(*tensors())) == in_arrays
    assert total(Subset(examples(), range(5))) == in_arrays != total(Stream(examples()))
    with pytest.raises(ValueError, match="leave out batch_size"):
        total(DataLoader(examples()))


def test_a_client_whose_dataset_raises_is_left_out(process):
    loaders = {"a": DataLoader(examples(), 2), "b": DataLoader(Subset(examples(), [0, 1, 7]), 2)}
    history = train(process, loaders, rounds=1)
    assert history.state == train(process, {"a": loaders["a"]}, rounds=1).state
    assert [(x.client_id, "IndexError" in str(x)) for x in history.failures] == [("b", True)]


def test_a_run_resumes_with_the_same_draws_and_knows_its_data(process, tmp_path):
    def data(size=12, batch_size=5, first=0, scale=1):
        numbers, values = tensors()
        return {
            "a": DataLoader(Subset(Noisy(20), range(first, size)), batch_size, shuffle=True),
            "b": DataLoader(TensorDataset(numbers, scale * values), 2, shuffle=True),
        }

    whole = train(process, data())
    assert len({record.metrics["step"] for record in whole}) == 3
    train(process, data(), rounds=1, checkpoint_dir=tmp_path)
    for other in (data(size=13), data(batch_size=4), data(size=13, first=1), data(scale=2)):
        with pytest.raises(CheckpointError, match="client_data"):
            train(process, other, checkpoint_dir=tmp_path)
    assert train(process, data(), checkpoint_dir=tmp_path).state == whole.state


def test_a_loader_goes_to_another_process_as_its_batches():
    class Pickling(fc.framework.CompilingExecutor):
        def run_stage(self, work):
            return work.merge(pickle.loads(pickle.dumps(x)).run() for x in work.chunks())

    loader = DataLoader(Noisy(), 5, True, collate_fn=lambda x: torch.utils.data.default_collate(x))
    with seeded(0):
        here = two_epochs([loader])
    with seeded(0, Pickling()):
        assert same(two_epochs([loader])[0][0], here[0][0])
        with pytest.raises(RuntimeError, match="IndexError"):
            two_epochs([DataLoader(Subset([], [0]))])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loaders_own_workers_follow_the_seed_too():
    loader = DataLoader(Noisy(), 5, shuffle=True, num_workers=1, persistent_workers=True)
    readings = []
    for _ in range(2):
        with seeded(0):
            readings.append(read(loader))
    assert same(*readings) and len(readings[0][0]) == 12
