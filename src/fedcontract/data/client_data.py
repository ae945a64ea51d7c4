"""A population of clients, each with a data set of its own.

TensorFlow is imported only inside functions, so that clients held in arrays never need it.
"""

from __future__ import annotations

import abc
import collections
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fedcontract.tensorflow import computation
from fedcontract.types.algebra import Type, to_type
from fedcontract.types.source import explain, type_error

if TYPE_CHECKING:
    from fedcontract.data.lookup import Lookup
    from fedcontract.data.pipelines import TracedOnce

Seed = int | Sequence[int] | None


class ClientData(abc.ABC):
    """Maps each client id to that client's examples.

    A subclass gives `client_ids`, `serializable_dataset_fn` and `element_type_structure`.
    """

    # Whether ids must stay Python strings: an f-string on a traced id is silently wrong.
    _prefers_plain_ids = False

    @property
    @abc.abstractmethod
    def client_ids(self) -> Sequence[str]:
        """The clients' ids. Reading them is cheap, however many clients there are."""

    @property
    @abc.abstractmethod
    def serializable_dataset_fn(self) -> Any:
        """A TensorFlow function from a client's id, as a string tensor, to its dataset."""

    @property
    @abc.abstractmethod
    def element_type_structure(self) -> Any:
        """The `tf.TensorSpec`s of one element."""

    @classmethod
    def from_clients_and_tf_fn(
        cls, client_ids: Iterable[str], serializable_dataset_fn: Callable[[Any], Any]
    ) -> ClientData:
        """Clients with these ids, whose datasets come from calling a function on the id."""
        return _FromFunction(client_ids, serializable_dataset_fn)

    @classmethod
    def train_test_client_split(
        cls, client_data: ClientData, num_test_clients: int, seed: Seed = None
    ) -> tuple[ClientData, ClientData]:
        """Split into clients for training and `num_test_clients` non-empty ones for testing."""
        ids = client_data.client_ids
        if not 0 < operator.index(num_test_clients) < len(ids):
            problem = f"num_test_clients is {num_test_clients}, and there are {len(ids)} clients."
            raise ValueError(explain(problem, "Each side needs at least one."))
        candidates = itertools.filterfalse(client_data._is_empty, reversed(_shuffled(ids, seed)))
        held_out = set(itertools.islice(candidates, num_test_clients))
        if len(held_out) < num_test_clients:
            problem = f"Only {len(held_out)} clients have data, and {num_test_clients} are needed."
            raise ValueError(explain(problem, "Lower num_test_clients."))
        return (
            client_data._only([client for client in ids if client not in held_out]),
            client_data._only([client for client in ids if client in held_out]),
        )

    def create_tf_dataset_for_client(self, client_id: Any) -> Any:
        """A client's elements, as a `tf.data.Dataset`. The id may be a string tensor."""
        import tensorflow as tf

        if tf.is_symbolic_tensor(client_id):
            return self._open_in_graph(tf.ensure_shape(client_id, []))
        return self._open(self._known(client_id))

    def create_tf_dataset_from_all_clients(self, seed: Seed = None) -> Any:
        """Every element, one client after another, with the clients in a random order."""
        import tensorflow as tf

        unconverted = tf.autograph.experimental.do_not_convert
        if self._prefers_plain_ids:
            opened = tf.data.Dataset.from_tensor_slices(list(self.datasets(seed=seed)))
            return opened.flat_map(unconverted(lambda dataset: dataset))
        ids = tf.constant(_shuffled(self.client_ids, seed), tf.string)
        return tf.data.Dataset.from_tensor_slices(ids).flat_map(
            unconverted(lambda client_id: self.create_tf_dataset_for_client(client_id))
        )

    def datasets(self, limit_count: int | None = None, seed: Seed = None) -> Iterable[Any]:
        """The datasets of all clients, or of `limit_count` of them, in a random order."""
        ids = _shuffled(self.client_ids, seed)[:limit_count]
        return (self.create_tf_dataset_for_client(client) for client in ids)

    def preprocess(self, preprocess_fn: Callable[[Any], Any]) -> ClientData:
        """The same clients, with a function from dataset to dataset applied to each.

        The function is traced once for all clients, and again only if a number or a short text that
        it reads has changed. Any other Python value stays as it was at the first use.
        """
        return _Preprocessed(self, checked_function(preprocess_fn))

    @functools.cached_property
    def dataset_computation(self) -> Any:
        """A computation from a client's id to its dataset, to be mapped over ids at the clients."""

        def dataset_for_client(client_id: Any) -> Any:
            return self._open_in_graph(client_id)

        return computation(dataset_for_client, np.str_)

    def batches_for_client(
        self, client_id: str, batch_size: int, *, epochs: int = 1, shuffle_seed: int | None = None
    ) -> Any:
        """A client's elements in batches, as `simulation.batches` cuts them."""
        from fedcontract.data.pipelines import in_batches

        dataset = self.create_tf_dataset_for_client(client_id)
        return in_batches(dataset, batch_size, epochs, shuffle_seed)

    def sequence_for_client(self, client_id: str) -> Any:
        """A client's elements without batching, in the form that a computation reads fastest."""
        return self.create_tf_dataset_for_client(client_id)

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lstrip('_')} of {len(self.client_ids):,} clients>"

    def _element_type(self) -> Type:
        """The type of one element. Clients held in arrays know it without TensorFlow."""
        return to_type(self.element_type_structure)

    def _open(self, client_id: str) -> Any:
        """The dataset of a client that is known to exist."""
        return self.serializable_dataset_fn(client_id)

    def _open_in_graph(self, client_id: Any) -> Any:
        """The dataset for a symbolic id, in a graph that fails if there is no such client."""
        return self._open(self._lookup.checked(client_id))

    def _sliced(self, client_id: str) -> tuple[list[Any], Callable[..., Any]] | None:
        """A client's tensors and a function from them to its dataset, if it has their rows."""
        return None

    def _only(self, client_ids: list[str]) -> ClientData:
        return _Subset(client_ids, self)

    def _is_empty(self, client_id: str) -> bool:
        return not list(self.create_tf_dataset_for_client(client_id).take(1))

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {client: position for position, client in enumerate(self.client_ids)}

    @functools.cached_property
    def _lookup(self) -> Lookup:
        from fedcontract.data.lookup import Lookup

        return Lookup(self.client_ids)

    def _known(self, client_id: Any) -> str:
        """Check an id, which may be a tensor or bytes, and return it as a `str`."""
        plain = client_id.numpy() if hasattr(client_id, "numpy") else client_id
        plain = plain.item() if isinstance(plain, np.ndarray) else plain
        known: str = plain.decode() if isinstance(plain, bytes) else plain
        if known not in self._positions:
            examples = ", ".join(map(repr, self.client_ids[:3]))
            problem = f"There is no client {known!r}."
            raise ValueError(explain(problem, f"See client_ids, which starts with {examples}."))
        return known


class BuiltInClientData(ClientData):
    """The base of the library's own `ClientData`. A subclass gives `_open`."""

    def __init__(self, client_ids: Iterable[str]) -> None:
        self._client_ids = list(client_ids)
        if not self._client_ids:
            raise ValueError(explain("There are no clients.", "Give at least one."))
        if len(self._positions) < len(self._client_ids):
            ((repeated, count),) = collections.Counter(self._client_ids).most_common(1)
            raise ValueError(explain(f"The client id {repeated!r} is given {count} times."))

    @property
    def client_ids(self) -> Sequence[str]:
        return self._client_ids

    @property
    def serializable_dataset_fn(self) -> Any:
        return self.create_tf_dataset_for_client

    @functools.cached_property
    def element_type_structure(self) -> Any:
        import tensorflow as tf

        with tf.init_scope():
            return self._open(self.client_ids[0]).element_spec

    @abc.abstractmethod
    def _open(self, client_id: str) -> Any: ...


class _FromFunction(BuiltInClientData):
    def __init__(self, client_ids: Iterable[str], function: Callable[[Any], Any]) -> None:
        self._function, self._prefers_plain_ids = checked_function(function), True
        super().__init__(client_ids)

    def _open(self, client_id: Any) -> Any:
        from fedcontract.data.pipelines import checked_dataset

        return checked_dataset(self._function(client_id), self._function)


class _Subset(_FromFunction):
    def __init__(self, client_ids: Iterable[str], source: ClientData) -> None:
        super().__init__(client_ids, source.create_tf_dataset_for_client)
        self._source, self._prefers_plain_ids = source, source._prefers_plain_ids

    def batches_for_client(self, client_id: str, batch_size: int, **options: Any) -> Any:
        return self._source.batches_for_client(self._known(client_id), batch_size, **options)

    def sequence_for_client(self, client_id: str) -> Any:
        return self._source.sequence_for_client(self._known(client_id))


class _Preprocessed(BuiltInClientData):
    def __init__(self, source: ClientData, function: Callable[[Any], Any]) -> None:
        self._source, self._function = source, function
        self._prefers_plain_ids = source._prefers_plain_ids
        self._steps: dict[Any, TracedOnce] = {}

    @property
    def client_ids(self) -> Sequence[str]:
        return self._source.client_ids

    def _known(self, client_id: Any) -> str:
        return self._source._known(client_id)

    def _open(self, client_id: Any) -> Any:
        import tensorflow as tf

        from fedcontract.data.pipelines import TracedOnce

        if tf.executing_eagerly() and (sliced := self._source._sliced(client_id)):
            # Slicing them in the trace takes a fraction of the time that it takes from Python.
            inputs, opener = sliced
            specs = tuple(tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in inputs)
        else:
            inputs, opener = [self._source.create_tf_dataset_for_client(client_id)], lambda x: x
            specs = (tf.data.DatasetSpec.from_value(inputs[0]),)
        # A function's clients may differ in their shapes, and each shape needs its own trace.
        steps = self._steps.setdefault(specs, TracedOnce(self._function, *specs, opener=opener))
        return steps(*inputs)

    def _open_in_graph(self, client_id: Any) -> Any:
        return self._open(client_id)


def checked_function(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return a user's function, or raise a `TypeError` if it is none."""
    if not callable(function):
        raise type_error(f"Expected a function but got {type(function).__name__}.")
    return function


def _shuffled(client_ids: Sequence[str], seed: Seed) -> list[str]:
    # Unlike a Generator, a RandomState gives the same order in every release of NumPy.
    return [client_ids[index] for index in np.random.RandomState(seed).permutation(len(client_ids))]
