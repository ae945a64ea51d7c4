"""The log of a run."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

logger = logging.getLogger("fedcontract.flower")
log = logger.log


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Print the log, as Flower's programs expect, unless the program has set up logging itself."""
    if logger.hasHandlers():
        yield
        return
    handler, level = logging.StreamHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
