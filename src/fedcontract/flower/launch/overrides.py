"""Settings on the command line, as `--run-config` and `--federation-config` take them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fedcontract.toml_files import read_toml, refuse_unknown, tables_in

Value = bool | int | float | str

_QUOTED = r"""\"(?:[^"\\]|\\.)*"|'[^']*'"""
_PAIR = re.compile(rf"""\s*((?:{_QUOTED}|[^\s="'])+)\s*=\s*({_QUOTED}|[^\s"'“”‘’]\S*|)(?=\s|$)""")  # noqa: RUF001
_SYNTAX = """Write pairs such as "lr=0.1 name='first run'", or the path of a .toml file."""


def overridden(defaults: Mapping[str, Value], given: Iterable[str]) -> dict[str, Value]:
    """The settings that `given` changes. Each text holds key=value pairs or names a TOML file.

    A later value wins. A key must have a default, and a value of the same kind.
    """
    changed: dict[str, Value] = {}
    for text in given:
        is_file = text.lower().endswith(".toml") and ("=" not in text or os.path.isfile(text))  # noqa: PTH113
        for key, value in _in_file(text).items() if is_file else _in_text(text, defaults):
            changed[key] = checked(key, value, defaults)
    return changed


def checked(key: str, value: Value, defaults: Mapping[str, Value]) -> Value:
    """The value, if it may take the place of the key's default. Any number may replace another."""
    if not defaults:
        raise ValueError(f"There is no key {key!r:.100}, and none has a default.")
    refuse_unknown([key], defaults, "key")
    if _kind(value) != (kind := _kind(defaults[key])):
        raise ValueError(
            f"{key} must be {kind}, as its default {defaults[key]!r:.100} is, "
            f"but is {value!r:.100}."
        )
    return value


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Value]:
    """A TOML table's values, with the names of inner tables joined to their keys by dots."""
    flat: dict[str, Value] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{key}.")
        elif isinstance(value, Value):
            flat[prefix + key] = value
        else:
            raise ValueError(
                f"{prefix}{key} must be a number, text, true or false, "
                f"but is a {type(value).__name__}. Write it as text."
            )
    return flat


def _in_file(path: str) -> dict[str, Value]:
    try:
        return flattened(read_toml(Path(path).expanduser()))
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from error


def _in_text(text: str, defaults: Mapping[str, Value]) -> Iterator[tuple[str, Value]]:
    position, text = 0, text.strip()
    while position < len(text):
        if not (pair := _PAIR.match(text, position)):
            raise ValueError(f"Cannot read {text[position:].strip()!r:.100}. {_SYNTAX}")
        key, written, rest = re.sub("[\"']", "", pair[1]), pair[2], text[pair.end() :]
        if written[:1] in ("'", '"') or not isinstance(defaults.get(key, ""), str):
            yield key, _parsed(key, written)
        elif written and pair[0][: -len(written)][-1].isspace() and "=" in written:
            raise ValueError(f"{key} has no value, or one that needs quotes. {_SYNTAX}")
        elif not position and "=" not in rest and not defaults.keys() & rest.split():
            # The shell makes `name="first run"` one argument, and takes the quotes away.
            yield key, written + rest
            return
        else:
            yield key, written
        position = pair.end()


def _parsed(key: str, written: str) -> Value:
    """A value in TOML's syntax, or as Python spells it: `True`, `.5`. Anything else stays text."""
    if written.lower() in ("true", "false"):
        return written.lower() == "true"
    try:
        return flattened(tables_in(f"value = {written}".encode()))["value"]
    except (KeyError, ValueError) as error:
        if written.startswith('"'):
            raise ValueError(
                f"Cannot read {key}={written}. Put text with a backslash in single quotes."
            ) from error
    return float(written) if re.fullmatch(r"[+-]?(\.\d+|\d+\.)", written) else written


def _kind(value: object) -> str:
    if isinstance(value, bool):
        return "true or false"
    return "a number" if isinstance(value, int | float) else "text"
