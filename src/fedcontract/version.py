"""The library's version."""

VERSION = __version__ = "0.1.0"

__all__ = ["VERSION"]
