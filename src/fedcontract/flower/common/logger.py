"""The log of a run."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator

__all__ = ["FLOWER_LOGGER", "configure", "console_handler", "log", "update_console_handler"]

FLOWER_LOGGER = logger = logging.getLogger("fedcontract.flower")
log = logger.log


class _Console(logging.StreamHandler):  # type: ignore[type-arg]
    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr  # A notebook or a test may have replaced it.
        super().emit(record)

    def flush(self) -> None:
        sys.stderr.flush()


# What prints the log of a program that has not set up logging itself.
console_handler = _Console()


def update_console_handler(
    level: int | str | None = None, timestamps: bool | None = None, colored: bool | None = None
) -> None:
    """Choose the least level that is printed, and whether lines have the time. None has colour."""
    if level is not None:
        console_handler.setLevel(level)
        logger.setLevel(min(logger.getEffectiveLevel(), console_handler.level))
    if timestamps is not None:
        console_handler.setFormatter(
            logging.Formatter("%(asctime)s %(message)s") if timestamps else None
        )


def configure(identifier: str, filename: str | None = None, host: str | None = None) -> None:
    """Also write this process's log to a file, with `identifier` at the start of each line."""
    if host:
        raise ValueError("Sending the log to a host is not offered. Add a logging handler for it.")
    if filename:
        handler = _File(filename, encoding="utf-8")
        line = "%(identifier)s | %(levelname)s %(asctime)s | %(message)s"
        handler.setFormatter(logging.Formatter(line, defaults={"identifier": identifier}))
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.DEBUG)
        console_handler.setLevel(console_handler.level or logging.INFO)


class _File(logging.FileHandler):
    """A file that `configure` has opened, which does not take the console's place."""


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Print the log, as Flower's programs expect, unless the program has set up logging itself."""
    is_set_up = any(not isinstance(handler, _File) for handler in logger.handlers)
    if is_set_up or (logger.propagate and logger.parent and logger.parent.hasHandlers()):
        yield
        return
    if not logger.level:  # It stays, because setting it clears the caches of all loggers.
        logger.setLevel(console_handler.level or logging.INFO)
    logger.addHandler(console_handler)
    try:
        yield
    finally:
        logger.removeHandler(console_handler)
