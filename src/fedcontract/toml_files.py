"""Reading a TOML file that a person wrote, such as a policy or a schema."""

from __future__ import annotations

import difflib
import os
import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

_MAX_FILE = 1_000_000


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The tables in a file. Anything but a fault of the disk is a `ValueError`."""
    return tables_in(contents(path))


def contents(path: str | os.PathLike[str]) -> bytes:
    """A file's bytes, or enough of them for `tables_in` to see that there are too many."""
    with Path(path).open("rb") as file:
        return file.read(_MAX_FILE + 1)


def tables_in(data: bytes) -> dict[str, Any]:
    """The tables in a file's bytes, or a `ValueError`."""
    if len(data) > _MAX_FILE:
        raise ValueError(f"It is too large: the limit is {_MAX_FILE:,} bytes.")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"TOML must be saved as UTF-8, and byte {error.start} is not.") from error
    except RecursionError as error:
        raise ValueError("It is nested too deeply.") from error


def refuse_unknown(keys: Iterable[str], known: Collection[str], what: str) -> None:
    """Refuse a misspelt key, which would otherwise do nothing. `what` is a noun, such as "rule"."""
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(str(key)[:100], known, 1)
            hint = f"Did you mean {close[0]}?" if close else f"The {what}s are {', '.join(known)}."
            raise ValueError(f"There is no {what} {key!r:.100}. {hint}")
