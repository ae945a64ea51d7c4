"""The settings that stand for clients' data: digests of what it holds."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping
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
_MOST_VALUES = 2**24
_VALUES_PER_ELEMENT = 2**12  # Reading an element at all takes as long as adding up so many.
_BLOCK = 2**16


def data_settings(source: Source, path: str, *, is_private: bool) -> Settings:
    """A digest of all that is in memory, and of a sample of the clients in any case.

    A private run gets a single digest, since a client's own could be used to guess its data.
    """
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
    return {f"{path}.all": digest([repr(settings)])} if is_private else settings


def _content(value: Any) -> str:
    """A digest of arrays and lists, in their order. Anything that must be opened adds nothing."""
    if isinstance(value, Batches):
        value = value.rows.columns, value.rows.order, value.rows.bounds
    try:
        return digest(map(_bytes, _arrays(value)))
    except (RuntimeError, TypeError, ValueError):  # The client fails in its rounds, by name.
        return ""


def _sample(source: Source, path: str) -> Settings:
    """The number of elements of some clients, and a checksum that no shuffle changes."""
    ids, settings, left = source.client_ids, Settings(), _MOST_VALUES
    for position in range(0, len(ids), -(-len(ids) // _MOST_CLIENTS) or 1):
        own, count, totals = f"{path}[{position}]", 0, list[int]()
        try:
            for element in _elements(source.data, ids[position]):
                if left <= 0:
                    return settings | {f"{own}.first_values": digest([str(sorted(totals))])}
                arrays = list(_arrays(element))
                pairs = itertools.zip_longest(totals, map(_checksum, arrays), fillvalue=0)
                count, totals = count + 1, [sum(pair) % 2**64 for pair in pairs]
                left -= max(sum(array.size for array in arrays), _VALUES_PER_ELEMENT)
        except Exception:  # It fails in its rounds, by name. Once mended, it may join the run.
            continue
        settings[f"{own}.values"] = digest([str(sorted(totals))])
        if not isinstance(source.data, ArrayClientData):
            settings[f"{own}.length"] = count
        if left <= 0:
            break
    return settings


def _elements(data: ClientData | Mapping[str, Any], client: str) -> Iterable[Any]:
    if isinstance(data, ArrayClientData):
        return [data.arrays_for_client(client)]
    own: Any = data.sequence_for_client(client) if isinstance(data, ClientData) else data[client]
    if isinstance(own, Iterator):
        raise TypeError("Reading it would use it up.")
    elements: Iterable[Any] = own.as_numpy_iterator() if hasattr(own, "as_numpy_iterator") else own
    return elements


def _checksum(array: Array) -> int:
    if array.dtype.kind in "OSUT":
        return sum(zlib.crc32(_text(item)) for item in array.flat)
    total, wide = 0, np.result_type(array, np.float64)
    for start in range(0, array.size, _BLOCK):
        bits = array.flat[start : start + _BLOCK].astype(wide).view(np.int64)
        total += int(seeds.mix(bits[bits != 0], 0).sum())  # Without zeros, padding does not count.
    return total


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
