"""The cache of the public data sets. A file enters it only once it is whole and checked."""

from __future__ import annotations

import functools
import http.client
import lzma
import os
import shutil
import sqlite3
import tempfile
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, cast

from fedcontract.data.client_data import ClientData
from fedcontract.data.files import PathLike
from fedcontract.data.sql import load_and_parse_sql_client_data, reading

ORIGIN = "https://storage.googleapis.com/tff-datasets-public"
_SILENCE_SECONDS = 30


def load_splits(
    name: str, cache_dir: PathLike | None, specs: Mapping[str, Any], prefix: str = ""
) -> tuple[ClientData, ClientData]:
    """The training and test clients of a public data set, whose splits' names have a prefix."""
    load = functools.partial(load_and_parse_sql_client_data, _cached(name, cache_dir), specs)
    return load(f"{prefix}train"), load(f"{prefix}test")


def _cached(name: str, cache_dir: PathLike | None) -> Path:
    """The path of a SQLite file, which is unpacked or downloaded if the cache lacks it."""
    folder = Path("~/.tff" if cache_dir is None else cache_dir).expanduser()
    path, archive = folder / name, folder / f"{name}.lzma"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    # A folder of its own lets several processes fetch the same file at once.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
        partial = Path(scratch, name)
        try:
            if archive.exists():
                origin = str(archive)
                with archive.open("rb") as file:
                    _unpack(file, archive.stat().st_size, partial)
            else:
                origin = f"{ORIGIN}/{archive.name}"
                with urllib.request.urlopen(origin, timeout=_SILENCE_SECONDS) as response:
                    _unpack(response, response.length, partial)
            _check(partial)
        except (
            OSError,
            EOFError,
            http.client.HTTPException,
            lzma.LZMAError,
            sqlite3.Error,
        ) as error:
            raise OSError(
                f"Could not get {name} from {origin}: {error}\n"
                f"  Download {ORIGIN}/{archive.name} and put it at {archive},\n"
                f"  or put the unpacked file at {path}."
            ) from error
        partial.replace(path)
    return path


def _unpack(source: IO[bytes], size: int | None, target: Path) -> None:
    from tqdm.auto import tqdm  # In a notebook with no widgets, importing it warns.

    with (
        tqdm.wrapattr(source, "read", total=size, desc=target.name) as counted,
        lzma.open(cast(IO[bytes], counted)) as unpacked,
        target.open("wb") as file,
    ):
        shutil.copyfileobj(unpacked, file)
        file.flush()
        os.fsync(file.fileno())


def _check(path: Path) -> None:
    """Have SQLite check the database, since the older LZMA format has no checksum."""
    with reading(path) as database:
        (verdict,) = database.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise sqlite3.DatabaseError(verdict)
        database.execute("SELECT 1 FROM examples, client_metadata LIMIT 0")
