"""Code, data and results in Ray's object store, which only a driver and its actors exchange."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import cloudpickle
import numpy as np
import ray

from fedcontract.executors import code_cache, frozen_cache
from fedcontract.executors.frozen_cache import Claim, FrozenCache
from fedcontract.executors.pickling import Packer, unpack
from fedcontract.executors.ray.errors import LostError
from fedcontract.fingerprints.arrays import declared_sealed
from fedcontract.fusion.backend import backend_of
from fedcontract.types.parts import Array, PerClient
from fedcontract.types.pytorch import is_torch_tensor


def get(references: Sequence[Any]) -> list[Any]:
    """The stored values, or a `LostError` if one went with its actor or node."""
    try:
        return list(ray.get(list(references)))
    except ray.exceptions.ObjectLostError as error:
        raise LostError(str(error)) from None


def put(packed: Any) -> Any:
    """Store something that a `Packer` has made, and return its reference."""
    # The arguments of calls go through Ray's own cloudpickle, and may name the same classes.
    for name in cloudpickle.cloudpickle.list_registry_pickle_by_value() & sys.modules.keys():
        ray.cloudpickle.register_pickle_by_value(sys.modules[name])
    return ray.put(packed)


def put_for_reuse(source: Any) -> Any:
    """Store a source of clients' data. Its arrays are shared within a node, not copied."""
    return put(_SourcePacker(large_bytes=0).pack(source))


@functools.lru_cache(maxsize=4)  # A cached source stays in the object store, so few are cached.
def load_source(reference: Any) -> Any:
    """In an actor: the source that `put_for_reuse` has stored."""
    return unpack(*get([reference]))


class _SourcePacker(Packer):
    """Leaves behind what the library's objects have cached, such as traced functions."""

    def reducer_override(self, value: Any) -> Any:
        if is_torch_tensor(value) and _is_slice(value):  # Its pickle would hold the whole tensor.
            return value.detach().clone().__reduce_ex__(5)
        kind: type = type(value)
        cached = _cached_properties(kind)
        if not cached:
            return super().reducer_override(value)
        reduced = list(value.__reduce_ex__(5))
        if len(reduced) > 2 and isinstance(reduced[2], dict):
            reduced[2] = {name: x for name, x in reduced[2].items() if name not in cached}
        return tuple(reduced)


def _is_slice(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return is_plain and bool(tensor.untyped_storage().nbytes() > tensor.nbytes)


@functools.lru_cache(maxsize=512)
def _cached_properties(owner: type) -> frozenset[str]:
    return frozenset(
        name
        for base in owner.__mro__
        if str(base.__module__).startswith("fedcontract.")
        for name, member in vars(base).items()
        if isinstance(member, functools.cached_property)
    )


@attrs.frozen(eq=False)
class StoredCode:
    """The reference to a `PackedCode` in the object store, and its digest."""

    reference: Any
    digest: bytes
    has_python: bool

    def cached(self) -> code_cache.CachedCode:
        """In an actor: the code's entry in the cache, which is fetched if it is new."""
        return code_cache.find(self.digest) or code_cache.add(*get([self.reference]))

    def load(self) -> Any:
        """In an actor: the stage or block, as `CachedCode.load` gives it."""
        code = self.cached().load()
        for block in code_cache.blocks_of(code):
            for kind in block.leaf_kinds:
                backend_of(kind).share_cores()
        return code


@attrs.frozen(eq=False)
class StoredArray:
    """The reference to an array's bytes, which the actors of a node read in place."""

    reference: Any
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: Array) -> StoredArray:
        """Store a contiguous array. As bytes, because each reader would get a copy of bfloat16."""
        return cls(ray.put(array.reshape(-1).view(np.uint8)), array.dtype, array.shape)


@attrs.frozen(eq=False)
class Values:
    """What a stage or block is given, with a reference in the place of each frozen array."""

    claim: Claim
    others: Sequence[Any]
    frozen: Mapping[str, StoredArray]

    @classmethod
    def of(cls, code: code_cache.Code, values: Sequence[Any], cache: FrozenCache[Any]) -> Values:
        """Store the frozen arrays that are new. The driver owns them, so they outlive any actor."""
        claim, others, arrays = frozen_cache.split(code, values)
        stored = cache.renew(claim)
        stored.update({name: StoredArray.of(x) for name, x in arrays.items() if name not in stored})
        return cls(claim, others, stored)

    def fetch(self, unread: Collection[int] = ()) -> list[Any]:
        """In an actor: the values. The frozen ones at `unread` are not brought to its node."""
        wanted = {x: self.frozen[x] for at, x in self.claim.hashes.items() if at not in unread}
        found = dict.fromkeys(self.frozen)
        fetched = get([x.reference for x in wanted.values()])
        for (name, stored), data in zip(wanted.items(), fetched, strict=True):
            found[name] = declared_sealed(data.view(stored.dtype).reshape(stored.shape))
        return self.claim.joined(self.others, found)


@attrs.frozen(eq=False, slots=False)
class StoredColumn(PerClient):
    """A column that stays in the object store, in pieces of `size` clients.

    It holds the clients from `start` to `stop`, counted from the start of the first piece.
    """

    pieces: Sequence[Any]
    size: int
    start: int
    stop: int

    def fetch(self) -> Sequence[Any]:
        return self._fetched

    def between(self, start: int, stop: int) -> StoredColumn:
        """The column for a range of clients, which fetches only the pieces that it needs."""
        start, stop = self.start + start, min(self.start + stop, self.stop)
        first, last = start // self.size, (stop - 1) // self.size
        skipped = first * self.size
        return StoredColumn(
            self.pieces[first : last + 1], self.size, start - skipped, stop - skipped
        )

    @functools.cached_property
    def _fetched(self) -> Sequence[Any]:
        return list(itertools.chain.from_iterable(get(self.pieces)))[self.start : self.stop]
