"""PyTorch's `DataLoader` and `Dataset` as sequences, which are read one element at a time.

As in PyTorch, each reading is a new epoch, with a new order and new random transforms.
"""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from fedcontract.ir import seeds
from fedcontract.ir.failures import BrokenElements, LeafError
from fedcontract.torch import streams
from fedcontract.types.algebra import SequenceType, StructType, TensorType, Type
from fedcontract.types.mismatch import field_path
from fedcontract.types.parts import Array, Elements, Listed, tensor_types
from fedcontract.types.source import user_line
from fedcontract.types.values import FIT_THE_DATA, struct_members, to_batch

_BATCH_THEM = (
    "If the Dataset gives single examples, batch them: wrap it in a DataLoader or in "
    "simulation.batches, or pass batch_size to train."
)
_END = object()

# The streams that have given an element, by `id`, since a dataclass cannot be hashed.
_started = weakref.WeakValueDictionary[int, Any]()


@attrs.frozen(eq=False)
class LoadedElements(Elements):
    """A `DataLoader` or a `Dataset`, with the seed from which its epochs draw."""

    data: Any
    element: Type
    where: str
    seed: Array
    _epochs: Iterator[int] = attrs.field(factory=itertools.count, init=False)

    def __iter__(self) -> Iterator[Sequence[Array]]:
        items = _epoch_of(self.data, seeds.mix(self.seed, next(self._epochs)))
        try:
            yield from itertools.starmap(self._parts, enumerate(items))
        except Exception as error:  # The user's dataset may raise anything.
            # The line that is running is the executor's, and would tell the user nothing.
            problem = str(error).replace(f"\n  {user_line()}", "")
            raise LeafError(f"Reading its data raised {type(error).__name__}: {problem}") from error

    def seeded(self, seed: Array, name: str) -> Elements:
        return attrs.evolve(self, seed=seeds.mix(seed, seeds.from_text(name)))

    def check(self) -> None:
        if not isinstance(_dataset_of(self.data), IterableDataset):  # It may give each item once.
            for item in itertools.islice(_epoch_of(self.data, self.seed), 1):
                self._parts(0, item)

    def __reduce__(self) -> tuple[Any, ...]:
        # A client's Subset would take along the examples of all, and many datasets do not pickle.
        try:
            return Listed, (list(self),)
        except LeafError as error:
            return BrokenElements, (str(error),)

    def _parts(self, position: int, item: Any) -> list[Array]:
        try:
            return list(_arrays(item, self.element, f"{self.where or 'at '}[{position}]"))
        except TypeError as error:
            wants_batches = any((x.shape or ())[:1] == (None,) for x in tensor_types(self.element))
            lacks_them = wants_batches and not isinstance(self.data, DataLoader)
            raise TypeError(f"{error}\n  {_BATCH_THEM if lacks_them else FIT_THE_DATA}") from None


@attrs.frozen(eq=False)
class Sample:
    """One and the same epoch each time that it is read, by which a checkpoint knows the data."""

    data: Any

    def __iter__(self) -> Iterator[Any]:
        is_stream = isinstance(_dataset_of(self.data), IterableDataset)  # Reading may use it up.
        return _epoch_of(copy.deepcopy(self.data) if is_stream else self.data, 0)


def adopt(data: Any, expected: SequenceType, where: str) -> LoadedElements:
    """A user's data as a sequence. Unless the call has a seed, it follows PyTorch's own."""
    with streams.LOCK:
        drawn = torch.randint(2**62, (), generator=_generators(data)[-1], device="cpu")
    elements = LoadedElements(data, expected.element, where, drawn.numpy())
    if not isinstance(data, DataLoader):
        elements.check()
    return elements


def _epoch_of(data: Any, seed: Any) -> Iterator[Any]:
    """The items of one epoch, which draws only from the seed, whatever other threads do."""
    stream, items = streams.Stream(seed, _generators(data)), _items(data)
    while True:
        with stream.installed():
            item = next(items, _END)
        if item is _END:
            return
        yield item


def _dataset_of(data: Any) -> Any:
    """The dataset behind a loader, or else the dataset itself."""
    return data.dataset if isinstance(data, DataLoader) else data


def in_batches(dataset: Any, positions: Iterable[Array]) -> DataLoader[Any]:
    """A loader whose batches have the examples at these positions."""
    return DataLoader(dataset, batch_sampler=[batch.tolist() for batch in positions])


def stream_in_batches(dataset: Any, batch_size: int, epochs: int) -> DataLoader[Any]:
    """A loader of an `IterableDataset`, whose batches never span two epochs."""
    return DataLoader(_Repeated(DataLoader(dataset, batch_size), epochs), batch_size=None)


class _Repeated(IterableDataset[Any]):
    def __init__(self, loader: DataLoader[Any], epochs: int) -> None:
        self._loader, self._epochs = loader, epochs

    def __iter__(self) -> Iterator[Any]:
        for _ in range(self._epochs):
            yield from _items(self._loader)


def _items(data: Any) -> Iterator[Any]:
    if isinstance(dataset := _dataset_of(data), IterableDataset):
        is_empty = True
        for item in _repeatable(data):
            is_empty, _started[id(dataset)] = False, dataset
            yield item
        if is_empty and _started.get(id(dataset)) is dataset:
            raise ValueError(
                f"{type(dataset).__name__} gave examples when it was first read, and now has none."
                "\n  Make its __iter__ start from the beginning each time."
            )
    elif isinstance(data, DataLoader):
        yield from _repeatable(data)
    elif hasattr(data, "__len__"):
        yield from map(data.__getitem__, range(len(data)))
    else:
        raise TypeError(f"{type(data).__name__} has no length. Give it __len__.")


def _repeatable(data: Any) -> Any:
    """Workers that outlive an epoch are seeded only once, and would pile up over the clients."""
    if isinstance(data, DataLoader) and data.num_workers:
        data = copy.copy(data)
        vars(data).update(persistent_workers=False, in_order=True)
    return data


def _generators(data: Any) -> list[torch.Generator]:
    """PyTorch's global generator, and then those that the user gave to a loader and its sampler."""
    samplers = [getattr(x, "sampler", None) for x in (data, getattr(data, "batch_sampler", None))]
    given = (getattr(owner, "generator", None) for owner in (data, *samplers))
    own = (x for x in given if isinstance(x, torch.Generator) and x.device.type == "cpu")
    return list(dict.fromkeys([torch.default_generator, *own]))


def _arrays(item: Any, expected: Type, where: str) -> Iterator[Array]:
    if isinstance(expected, TensorType):
        # A copy, since a dataset may write each item into one buffer.
        yield np.array(to_batch(item, expected, where))
        return
    assert isinstance(expected, StructType)
    members = zip(expected.items(), struct_members(item, expected, where), strict=True)
    for index, ((name, wanted), member) in enumerate(members):
        yield from _arrays(member, wanted, where + field_path(name, index))
