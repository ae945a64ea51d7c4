"""What surrounds a server's run, or one message on a node."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from fedcontract.flower.app.context import Context

Lifespan = Callable[[Context], Iterator[None]]


@contextlib.contextmanager
def within(lifespan: Lifespan | None, context: Context) -> Iterator[None]:
    """Run a generator up to its `yield`, and the rest afterwards, even after an exception."""
    if lifespan is None:
        yield
        return
    steps, ended = lifespan(context), object()
    if not isinstance(steps, Iterator) or next(steps, ended) is ended:
        raise RuntimeError("A lifespan function must yield once, but this one did not yield.")
    try:
        yield
    finally:
        if next(steps, ended) is not ended:
            raise RuntimeError("A lifespan function must yield once, but this one yielded again.")
