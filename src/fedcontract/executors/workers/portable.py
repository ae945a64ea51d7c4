"""Parts of a plan on their way to a simulation's own worker processes.

These are pickles. They never come from a file or from a federation.
"""

from __future__ import annotations

import functools
import io
import pickle
import uuid
import weakref
from typing import Any

import attrs

from fedcontract.executors.workers.pickling import Pickler

_made: weakref.WeakKeyDictionary[Any, Portable] = weakref.WeakKeyDictionary()


@attrs.frozen(unsafe_hash=True)
class Portable:
    """An object that is pickled once, and that each process unpickles once.

    So a worker meets the same stage in every round, and builds its graph only in the first.
    """

    token: str
    data: bytes = attrs.field(eq=False, repr=False)

    @classmethod
    def of(cls, original: Any) -> Portable:
        """The portable form of an object that never changes."""
        if original not in _made:
            Pickler(data := io.BytesIO()).dump(original)
            _made.setdefault(original, cls(uuid.uuid4().hex, data.getvalue()))
        return _made[original]

    @functools.lru_cache(maxsize=32)  # noqa: B019
    def load(self) -> Any:
        """This process's copy of the object."""
        copy = pickle.loads(self.data)
        _made[copy] = self
        return copy
