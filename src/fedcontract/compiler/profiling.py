"""Where the time of calls goes, and why each client stage ran as it did."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import threading
import time
from collections.abc import Iterator
from typing import Self

Path = tuple[str, ...]


class Profile:
    """Times the computations that are called inside a `with` block. Print it to see the result.

    `seconds`, `counts` and `notes` are by path, such as `("run_round", "client stage 1", "merge")`.
    Workers run side by side, so the parts of a stage can add up to more than the stage.
    """

    def __init__(self) -> None:
        self.seconds: dict[Path, float] = {}
        self.counts: collections.Counter[Path] = collections.Counter()
        self.notes: dict[Path, collections.Counter[str]] = {}
        self._lock = threading.Lock()
        self._tokens: list[contextvars.Token[tuple[Profile, Path] | None]] = []

    def __enter__(self) -> Self:
        self._tokens.append(_current.set((self, ())))
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._tokens.pop())

    def __str__(self) -> str:
        return "\n".join(self._lines(())) or "No computation was called."

    def _lines(self, parent: Path) -> Iterator[str]:
        indent = "  " * len(parent)
        for text, count in self.notes.get(parent, {}).items():
            yield f"{indent}- {text} ({count}x)"
        for path, seconds in self.seconds.items():
            if path[:-1] == parent:
                yield f"{indent + path[-1]:32} {seconds * 1e3:9.1f} ms {self.counts[path]:6}x"
                yield from self._lines(path)


_current = contextvars.ContextVar[tuple[Profile, Path] | None]("profile", default=None)


@contextlib.contextmanager
def section(name: str) -> Iterator[None]:
    """Count the time of a block, as a part of the section that it is in."""
    if (current := _current.get()) is None:
        yield
        return
    profile, path = current[0], (*current[1], name)
    profile.seconds.setdefault(path, 0.0)  # Sections are shown in the order in which they start.
    token, start = _current.set((profile, path)), time.perf_counter()
    try:
        yield
    finally:
        _current.reset(token)
        with profile._lock:
            profile.seconds[path] += time.perf_counter() - start
            profile.counts[path] += 1


def note(text: str) -> None:
    """Say something about the current section."""
    if (current := _current.get()) is not None:
        profile, path = current
        with profile._lock:
            profile.notes.setdefault(path, collections.Counter())[text] += 1
