"""The settings that stand for clients' data: digests of what it holds."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from fedcontract.data.client_data import ClientData, _Preprocessed
from fedcontract.data.in_memory import ArrayClientData
from fedcontract.data.partitions.sparse_rows import SparseClientData
from fedcontract.executors.remote import Remote
from fedcontract.fingerprints.functions import function_settings
from fedcontract.fingerprints.settings import Settings, digest
from fedcontract.simulation.checkpoints import Snapshot
from fedcontract.simulation.rounds import Source
from fedcontract.types import containers
from fedcontract.types.parts import Array, Batches
from fedcontract.types.pytorch import from_tensor, is_torch, tensors_in

_Data = ClientData | Mapping[str, Any]

# Data that is not in memory is compared by a sample, since it may be larger than a run ever reads.
_MOST_CLIENTS = 32
_MOST_VALUES = 2**24
_VALUES_PER_ELEMENT = 2**13  # Reading an element at all takes as long as hashing so many.
_COLUMNS, _SITES = "client_data.columns.", "client_data.sites"


def data_settings(source: Source, path: str, *, is_private: bool) -> Settings:
    """A digest of all that is in memory, and digests of a sample of what must be opened.

    A private run gets a single digest, since a client's own could be used to guess its data.
    """
    if source.is_live:
        return _reading_settings(source, path)
    settings = _settings(source.data, path) | _reading_settings(source, path)
    if not is_private:
        return settings
    digests = {key: settings.pop(key) for key in list(settings) if ".preprocess" not in key}
    return settings | {f"{path}.all": digest([repr(digests)])}


def column_settings(source: Source) -> Settings:
    """The lists x, y and classes of a server's clients, which are known once some have joined."""
    columns = {} if source.server is None else source.server.columns()
    return {_COLUMNS + name: list(order) for name, order in columns.items()}


def site_settings(source: Source) -> Settings:
    """The sites that a server expects. Sites come and go, so this is saved and never compared."""
    if not source.is_live:
        return {}
    present = source.client_ids
    return {_SITES: sorted([*present, *source.absent(present)])}


def restore_server(source: Source, saved: Snapshot) -> None:
    """Have a server hold clients to a checkpoint's lists, and expect its sites.

    If the checkpoint lists no sites, they are those that its rounds name.
    """
    if source.server is None:
        return
    settings = saved.settings
    columns = {x.removeprefix(_COLUMNS): settings[x] for x in settings if x.startswith(_COLUMNS)}
    if columns:
        source.server.hold_to(columns)
    if source.is_live:
        named = (client for record in saved.rounds for client in record.clients)
        source.server.expect(settings.get(_SITES, named))


def _reading_settings(source: Source, path: str) -> Settings:
    """Which data set a server's clients read, and by which schema, if the study can say so."""
    if (roster := source.server) is None or not roster.cuts_batches:
        return {}
    schema = None if roster.schema is None else digest([roster.schema.to_json()])
    return {f"{path}.data_set": roster.data_set, f"{path}.schema": schema}


def _settings(data: _Data, path: str) -> Settings:
    # The kind is a setting, since two kinds may have no other in common.
    if isinstance(data, ArrayClientData) and not isinstance(data, SparseClientData):
        return {path: "arrays", f"{path}.content": digest(map(_content, data.blocks()))}
    settings: Settings = {path: "datasets", **_sample(data, path)}
    if isinstance(data, dict):
        settings[f"{path}.content"] = digest(map(_content, data.values()))
        if any(is_torch(own, "DataLoader", "Dataset") for own in data.values()):
            settings[f"{path}.torch"] = digest(map(_torch_content, data.values()))
    elif isinstance(data, _Preprocessed):
        settings |= _settings(data._source, f"{path}.source")
        settings |= function_settings(data._function, f"{path}.preprocess")
    return settings


def _content(value: Any) -> str:
    """A digest of arrays and lists, and of the tensors from which a dataset is sliced."""
    if isinstance(value, Remote):
        return ""
    if isinstance(value, Batches):
        value = value.rows.columns, value.rows.order, value.rows.bounds
    elif hasattr(value, "as_numpy_iterator"):
        from fedcontract.tensorflow.data.pipelines import sliced_tensors

        value = sliced_tensors(value)
    try:
        return digest(map(_digest, _arrays(value)))
    except (RuntimeError, TypeError, ValueError):  # The client fails in its rounds, by name.
        return ""


def _torch_content(own: Any) -> str:
    """A digest of how a loader batches, of its dataset's size, and of the tensors that it holds."""
    dataset, batching = own, []
    if is_torch(own, "DataLoader"):
        dataset, batching = own.dataset, [own.batch_size, own.drop_last, type(own.sampler).__name__]
    size = len(dataset) if isinstance(dataset, Sized) else None
    return digest([repr([*batching, size]), _content(tensors_in(dataset))])


def _sample(data: _Data, path: str) -> Settings:
    """The shapes and values of each part of some clients' elements, if two readings share them."""
    ids = data.client_ids if isinstance(data, ClientData) else list(data)
    settings, changing, left = Settings(), set[str](), _MOST_VALUES
    for position in range(0, len(ids), -(-len(ids) // _MOST_CLIENTS) or 1):
        try:
            elements = _elements(data, ids[position])
            (first, cost), (second, _) = _reading(elements, left), _reading(elements, left)
        except Exception:  # The client fails in its rounds, by name.
            continue
        changing |= {name for name in first if first[name] != second.get(name)}
        settings |= {f"{path}[{position}].{name}": x for name, x in first.items()}
        if (left := left - cost) <= 0:
            break
    # What is random for one client is so for all, even where two readings agreed by chance.
    return {key: x for key, x in settings.items() if key.rpartition(".")[2] not in changing}


def _elements(data: _Data, client: str) -> Iterable[Any]:
    """A client's elements, in a form that can be read with no effect on the run."""
    own = data.sequence_for_client(client) if isinstance(data, ClientData) else data[client]
    if hasattr(own, "as_numpy_iterator"):
        from fedcontract.tensorflow.data.unshuffled import unshuffled

        own = unshuffled(own)
    elif is_torch(own, "DataLoader", "Dataset"):
        from fedcontract.torch.datasets import Sample

        own = Sample(own)
    elif not isinstance(own := from_tensor(own), Batches | list | tuple | dict | np.ndarray):
        own = copy.deepcopy(own)
    elements: Iterable[Any] = own
    return elements


def _reading(elements: Iterable[Any], limit: int) -> tuple[Settings, int]:
    """Digests of the elements, or of the first ones up to a number of values, and that number."""
    found, cost = Settings(), 0
    for element in elements:
        arrays = list(_arrays(element))
        found["shapes"] = digest([found.get("shapes", ""), str([x.shape for x in arrays])])
        for position, array in enumerate(arrays):
            name = f"part{position}"
            found[name] = digest([found.get(name, ""), _digest(array)])
        cost += max(sum(array.size for array in arrays), _VALUES_PER_ELEMENT)
        if cost >= limit:
            return {f"{name}_at_first({limit})": x for name, x in found.items()}, cost
    return found, cost


def _arrays(value: Any) -> Iterator[Array]:
    for leaf in containers.flatten(value):
        if isinstance(leaf, int | float | str | bytes) or hasattr(leaf, "__array__"):
            yield np.asarray(from_tensor(leaf))


def _digest(array: Array) -> str:
    if array.dtype.kind in "OSUT":
        texts = (item if isinstance(item, bytes) else str(item) for item in array.flat)
        return digest([str(array.shape), *texts])
    return digest([f"{array.dtype}{array.shape}", np.ascontiguousarray(array).ravel().view("u1")])
