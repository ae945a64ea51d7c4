"""Stages and blocks in Ray's object store, from which each actor fetches them once."""

from __future__ import annotations

import weakref
from typing import Any

import attrs

from fedcontract.executors import code_cache
from fedcontract.executors.code_cache import Code
from fedcontract.executors.ray import store
from fedcontract.fusion.backend import backend_of


@attrs.frozen(eq=False)
class StoredCode:
    """The reference to a `PackedCode` in the object store, and its digest."""

    reference: Any
    digest: bytes
    has_python: bool

    def load(self) -> Any:
        """In an actor: the stage or block, as `CachedCode.load` gives it."""
        cached = code_cache.find(self.digest) or code_cache.add(*store.get([self.reference]))
        code = cached.load()
        for block in code_cache.blocks_of(code):
            for kind in block.leaf_kinds:
                backend_of(kind).share_cores()
        return code


class CodeStore:
    """Stores each stage or block once, and again if a variable of its functions changes."""

    def __init__(self) -> None:
        self._stored = weakref.WeakKeyDictionary[Code, StoredCode]()

    def of(self, code: Code) -> StoredCode:
        """The stored form of a stage, or of a block of the server's steps."""
        if (known := self._stored.get(code)) and not known.has_python:
            return known
        packed = code_cache.pack(code)
        if known is None or known.digest != packed.digest:
            self._stored[code] = StoredCode(store.put(packed), packed.digest, packed.has_python)
        return self._stored[code]
