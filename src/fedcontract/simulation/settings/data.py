"""The settings that stand for clients' data: digests of what it holds."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedcontract.ir import seeds
from fedcontract.simulation.datasets.client_data import ClientData
from fedcontract.simulation.datasets.in_memory import ArrayClientData
from fedcontract.simulation.rounds import Source
from fedcontract.simulation.settings import Settings, digest
from fedcontract.types import containers
from fedcontract.types.parts import Array, Batches

# Data that is not in memory is compared by a sample, since it may be larger than a run ever reads.
_MOST_CLIENTS = 32
_MOST_ELEMENTS = 5000


def data_settings(source: Source, path: str) -> Settings:
    """A digest of all that is in memory, and of a sample of the clients in any case."""
    if source.roster is not None:
        return {}
    first, second = _sample(source, path), _sample(source, path)
    # A pipeline may crop or add noise at random. What two readings do not share is no setting.
    changing = {
        key.rpartition(".")[2] for key in first if second.get(key, first[key]) != first[key]
    }
    settings = {key: x for key, x in first.items() if key.rpartition(".")[2] not in changing}
    if isinstance(source.data, ArrayClientData):
        settings[f"{path}.content"] = digest(map(_content, source.data.blocks()))
    elif isinstance(source.data, dict):
        settings[f"{path}.content"] = digest(map(_content, source.data.values()))
    return settings


def _content(value: Any) -> str:
    """A digest of arrays and lists, in their order. Anything that must be opened adds nothing."""
    if isinstance(value, Batches):
        value = value.rows.columns, value.rows.order, value.rows.bounds
    return digest(map(_bytes, _arrays(value)))


def _sample(source: Source, path: str) -> Settings:
    ids, settings, left = source.client_ids, {}, _MOST_ELEMENTS
    for client in ids[:: -(-len(ids) // _MOST_CLIENTS) or 1]:
        try:
            count, totals = _summary(itertools.islice(_elements(source.data, client), left))
        except Exception:  # It fails in its rounds, where it is named. Once mended, it may join.
            continue
        settings[f"{path}[{client!r}].values"] = digest([str(sorted(totals))])
        if not isinstance(source.data, ArrayClientData) and count < left:
            settings[f"{path}[{client!r}].length"] = count
        if not (left := left - count):
            break
    return settings


def _elements(data: ClientData | Mapping[str, Any], client: str) -> Iterable[Any]:
    if isinstance(data, ArrayClientData):
        return [data.arrays_for_client(client)]
    own: Any = data.sequence_for_client(client) if isinstance(data, ClientData) else data[client]
    if isinstance(own, Iterator):
        raise TypeError("Reading it would use it up.")
    return own.as_numpy_iterator() if hasattr(own, "as_numpy_iterator") else own  # type: ignore[no-any-return]


def _summary(elements: Iterable[Any]) -> tuple[int, Sequence[int]]:
    """How many elements there are, and for each column a checksum that no shuffle changes."""
    count, totals = 0, list[int]()
    for element in elements:
        sums = map(_checksum, _arrays(element))
        totals = [sum(pair) % 2**64 for pair in itertools.zip_longest(totals, sums, fillvalue=0)]
        count += 1
    return count, totals


def _checksum(array: Array) -> int:
    if array.dtype.kind in "OSUT":
        return sum(zlib.crc32(_text(item)) for item in array.flat)
    bits = np.ascontiguousarray(array, np.result_type(array, np.float64)).view(np.int64)
    return int(seeds.mix(bits[bits != 0], 0).sum())  # Without zeros, padding does not count.


def _arrays(value: Any) -> Iterator[Array]:
    for leaf in containers.flatten(value):
        if isinstance(leaf, int | float | str | bytes) or hasattr(leaf, "__array__"):
            yield np.asarray(leaf)


def _bytes(array: Array) -> Any:
    if array.dtype.kind in "OSUT":
        return digest([str(array.shape), *map(_text, array.flat)])
    return digest([f"{array.dtype}{array.shape}", np.ascontiguousarray(array).ravel().view("u1")])


def _text(item: Any) -> bytes:
    return item if isinstance(item, bytes) else str(item).encode(errors="surrogatepass")
