"""Pickling the user's functions and data for a simulation's own worker processes.

These pickles never come from a file or from a federation.
"""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import numpy as np

from fedcontract.tracing.computation import Computation

# A pickle, followed by the buffers of the large arrays that travel beside it.
Frames = Sequence[Any]


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value, with any code that a worker could not import.

    Arrays of `large_bytes` or more are not copied into the pickle, and arrive read-only.
    """

    def __init__(self, large_bytes: int = 2**20) -> None:
        self._file = _Pieces()
        arrays = self._arrays = list[Any]()

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if (view := buffer.raw()).nbytes >= large_bytes:
                arrays.append(np.asarray(view))  # Unlike a view, an array can be pickled again.
            return view.nbytes < large_bytes

        super().__init__(self._file, 5, is_small)
        self.is_importable = functools.cache(_is_importable)

    def pack(self, value: Any) -> Frames:
        """The frames that `unpack` turns into a copy of the value."""
        self.dump(value)
        return [b"".join(self._file), *self._arrays]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # Without its file, a traceback has no lines.
            return _in_file, (value.co_filename, *self.dispatch_table[CodeType](value))
        if isinstance(value, Computation):  # Its own pickle would leave Python functions behind.
            return object.__new__, (type(value),), vars(value)
        if isinstance(value, type | FunctionType) and not self.is_importable(value.__module__):
            # A module that was loaded from its path, as a test runner may do, is like a script.
            module = sys.modules.get(value.__module__)
            if value.__module__ != "__main__" and getattr(module, "__file__", None):
                cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(value)


def unpack(frames: Frames) -> Any:
    """The value that was packed into these frames."""
    return pickle.loads(frames[0], buffers=[memoryview(x).toreadonly() for x in frames[1:]])


class _Pieces(list[bytes]):
    """A file that copies its data only once. A `BytesIO` may copy it each time it grows."""

    write = list.append


def _in_file(file: str, make: type[CodeType], fields: tuple[Any, ...]) -> CodeType:
    return make(*fields).replace(co_filename=file)


def _is_importable(module: str | None) -> bool:
    package = (module or "__main__").partition(".")[0]
    if package in ("builtins", "fedcontract", "numpy"):  # A search would cost more than a message.
        return True
    return package != "__main__" and any(each.find_spec(package, None) for each in sys.meta_path)
