"""Settings on the command line, as `--run-config` and `--federation-config` take them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from fedcontract.flower.app import UserConfig, UserConfigValue
from fedcontract.flower.common.config import flatten_dict
from fedcontract.toml_files import read_toml, refuse_unknown, tables_in

_QUOTED = r"""\"(?:[^"\\]|\\.)*"|'[^']*'"""
# Text without quotes does not start with one, be it straight or a word processor's.
_BARE = r"""[^\s"'\u2018-\u201f]\S*"""
_PAIR = re.compile(
    rf"""\s*(?P<key>(?:{_QUOTED}|[^\s="'])+)\s*=(?P<gap>\s*+)(?P<value>{_QUOTED}|{_BARE}|)(?!\S)"""
)
_KINDS = {bool: "true or false", int: "a number", float: "a number", str: "text"}
_SYNTAX = """Write pairs such as "lr=0.1 name='first run'", or the path of a .toml file."""


def read(given: Iterable[str], defaults: UserConfig | None = None) -> UserConfig:
    """The settings in some texts, each of key=value pairs or a TOML file's path. The last wins.

    The value of a key whose default is text needs no quotes, even if it looks like a number.
    """
    found: UserConfig = {}
    for text in given:
        is_file = text.lower().endswith(".toml") and ("=" not in text or Path(text).is_file())
        found.update(_in_file(text) if is_file else _in_text(text, defaults or {}))
    return found


def overridden(defaults: UserConfig, changes: Mapping[str, UserConfigValue]) -> UserConfig:
    """The defaults with the changes, each of which must have a default of its own kind.

    Any number may replace another. Anything may replace "", which apps write for "not set".
    """
    if changes and not defaults:
        raise ValueError(f"There is no key {next(iter(changes))!r:.100}, and none has a default.")
    refuse_unknown(changes, defaults, "key")
    for key, value in changes.items():
        kind, is_unset = _KINDS[type(defaults[key])], defaults[key] == ""
        if _KINDS.get(type(value)) not in (_KINDS.values() if is_unset else [kind]):
            raise ValueError(
                f"{key} must be {kind}, as its default {defaults[key]!r:.100} is, "
                f"but is {value!r:.100}."
            )
    return {**defaults, **changes}


def _in_file(path: str) -> UserConfig:
    try:
        return flatten_dict(read_toml(Path(path).expanduser()))
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from error


def _in_text(text: str, defaults: UserConfig) -> Iterator[tuple[str, UserConfigValue]]:
    position, text = 0, text.strip()
    while position < len(text):
        if not (pair := _PAIR.match(text, position)):
            raise ValueError(f"Cannot read {text[position:].strip()!r:.100}. {_SYNTAX}")
        key, written, rest = re.sub("[\"']", "", pair["key"]), pair["value"], text[pair.end() :]
        default = defaults.get(key)
        if written[:1] in ("'", '"') or not isinstance(default, str):
            yield key, _parsed(key, written)
        elif pair["gap"] and "=" in written:
            raise ValueError(f"{key} has no value, or one that needs quotes. {_SYNTAX}")
        elif rest and not (position or "=" in rest or defaults.keys() & rest.split()):
            # The shell makes `name="first run"` one argument, and takes the quotes away.
            yield key, written + rest
            return
        else:
            yield key, written if default else _parsed(key, written)
        position = pair.end()


def _parsed(key: str, written: str) -> UserConfigValue:
    """A value in TOML's syntax, or as Python spells it: `True`, `.5`. Anything else stays text."""
    if written.lower() in ("true", "false"):
        return written.lower() == "true"
    if re.fullmatch(r"[+-]?(\.\d+([eE][+-]?\d+)?|\d+\.)", written):
        return float(written)
    is_quoted = written[:1] in ("'", '"')
    if is_quoted or re.fullmatch(r"[\w.+-]+", written):
        with contextlib.suppress(ValueError):
            return flatten_dict(tables_in(f"value = {written}".encode()))["value"]
    if is_quoted:
        raise ValueError(
            f"Cannot read {key}={written}. Put text with a backslash in single quotes."
        )
    return written
