"""A small cache that several studies use at once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import attrs

_Value = TypeVar("_Value")


@attrs.define(eq=False)
class _Entry:
    lock: threading.Lock = attrs.Factory(threading.Lock)
    value: Any = None


class LruCache:
    """The values of the last few keys. Only threads that need the same new value wait for it."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}

    def get(
        self,
        key: Hashable,
        make: Callable[[], _Value],
        fits: Callable[[_Value], bool] = lambda _: True,
    ) -> _Value:
        """The key's value, which is made anew if there is none that `fits`."""
        with self._lock:
            entry = self._entries.pop(key, None) or _Entry()
            self._entries = dict([*self._entries.items(), (key, entry)][-self._size :])
        value: _Value = entry.value
        if value is not None and fits(value):
            return value
        with entry.lock:
            if (value := entry.value) is None or not fits(value):
                value = entry.value = make()
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        """A lock cannot go to another process, so a copy starts empty."""
        return LruCache, (self._size,)
