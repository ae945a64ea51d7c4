"""What the subcommands of a deployment share: flags, and errors without a traceback."""

from __future__ import annotations

import argparse
import logging
import os
import pathlib
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from fedcontract.audit.policy import PolicyError
from fedcontract.executors.interface import UnsupportedError
from fedcontract.ir.failures import ComputationError
from fedcontract.simulation.storage import CheckpointError

_EXPLAINED = (
    CheckpointError,
    ComputationError,
    ImportError,
    OSError,
    PolicyError,
    TypeError,
    UnsupportedError,
    ValueError,
)
_INTERRUPTED = 130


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


def set_command(parser: argparse.ArgumentParser, run: Callable[[argparse.Namespace], None]) -> None:
    """Make `run` the subcommand's action. An expected error is printed, and gives status 1."""

    def guarded(options: argparse.Namespace) -> int:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        try:
            run(options)
        except KeyboardInterrupt:
            return _INTERRUPTED
        except _EXPLAINED as error:
            logging.getLogger("fedcontract").debug("The traceback:", exc_info=True)
            print(f"{parser.prog}: {error}", file=sys.stderr)
            return 1
        return 0

    parser.set_defaults(run=guarded)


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
