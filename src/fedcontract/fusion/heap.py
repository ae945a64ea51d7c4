"""Giving freed memory back to the system."""

from __future__ import annotations

import ctypes
import sys

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release() -> None:
    """Have glibc return its free pages. With any other C library, this does nothing.

    It keeps freed blocks of up to 32 MiB for the thread that made them. So the server and each
    worker would hold on to the most copies of a model that they ever had.
    """
    if _trim is not None:
        _trim(ctypes.c_size_t(0))
