"""What the subcommands of a deployment share: flags, and importing the user's code."""

from __future__ import annotations

import argparse
import contextlib
import pathlib
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

from fedcontract.learning.templates import LearningProcess


def add_trust(parser: argparse.ArgumentParser, whose: str) -> None:
    """Declare `--credentials` and `--insecure`, of which a command needs exactly one."""
    trust = parser.add_mutually_exclusive_group(required=True)
    trust.add_argument(
        "--credentials",
        type=pathlib.Path,
        metavar="FOLDER",
        help=f"{whose} folder from `fedcontract certs`",
    )
    trust.add_argument("--insecure", action="store_true", help="plain text, with ids on trust")


@contextlib.contextmanager
def quick_thread_switches() -> Iterator[None]:
    """Keep one study's Python code from slowing another study's query.

    After each wait for the network or the disk, a thread waits for a busy one for 5 ms by default.
    """
    usual = sys.getswitchinterval()
    sys.setswitchinterval(0.0002)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def imported(name: str) -> Any:
    """A module, or `module:attribute`, looked for in the current folder first."""
    if "" not in sys.path:
        sys.path.insert(0, "")
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise ImportError(
            f"Cannot import {name}: {error}. For `build` in model.py here, write model:build."
        ) from error


def process_named(name: str) -> LearningProcess:
    """The process that `module:attribute` is, or that it builds."""
    found = imported(name)
    process = found() if callable(found) else found
    if not isinstance(process, LearningProcess):
        raise TypeError(f"Expected a LearningProcess from {name} but got {process!r:.100}.")
    return process
