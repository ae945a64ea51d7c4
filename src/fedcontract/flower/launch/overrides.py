"""Settings on the command line, as `--run-config` and `--federation-config` take them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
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
_SYNTAX = """Write pairs such as "lr=0.1 name='first run'", or the path of a .toml file."""


def overridden(
    defaults: UserConfig, given: Iterable[str], spelled: Callable[[str], str] = str
) -> UserConfig:
    """The settings that `given` changes. Each text holds key=value pairs or names a TOML file.

    A later value wins. A key, once it is `spelled`, must have a default of its value's kind.
    """
    changed: UserConfig = {}
    for text in given:
        is_file = text.lower().endswith(".toml") and ("=" not in text or Path(text).is_file())
        for key, value in _in_file(text).items() if is_file else _in_text(text, defaults):
            changed[spelled(key)] = checked(spelled(key), value, defaults)
    return changed


def checked(key: str, value: UserConfigValue, defaults: UserConfig) -> UserConfigValue:
    """The value, if it may take the place of the key's default.

    Any number may replace another. Anything may replace "", which apps write for "not set".
    """
    if not defaults:
        raise ValueError(f"There is no key {key!r:.100}, and none has a default.")
    refuse_unknown([key], defaults, "key")
    kind, is_unset = _kind(defaults[key]), defaults[key] == ""
    if _kind(value) != kind and not (is_unset and _kind(value)):
        raise ValueError(
            f"{key} must be {kind}, as its default {defaults[key]!r:.100} is, "
            f"but is {value!r:.100}."
        )
    return value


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


def _kind(value: object) -> str | None:
    kinds = {bool: "true or false", int: "a number", float: "a number", str: "text"}
    return kinds.get(type(value))
