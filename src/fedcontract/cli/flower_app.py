"""What the subcommands of `fedcontract flower` share: flags, and an app's log and errors."""

from __future__ import annotations

import argparse
import contextlib
import logging
import pathlib
import traceback
from collections.abc import Iterator

from fedcontract.simulation.storage import CheckpointError


def add_folder(parser: argparse.ArgumentParser) -> None:
    """Declare the argument `folder`."""
    parser.add_argument(
        "folder",
        nargs="?",
        default=".",
        type=pathlib.Path,
        metavar="FOLDER",
        help="the app's folder, which has its pyproject.toml (the current one)",
    )


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    """Declare `--run-config`, `--checkpoint-dir` and `--allow-changes`."""
    parser.add_argument(
        "--run-config",
        "-c",
        action="append",
        default=[],
        metavar="PAIRS",
        help="""change the app's settings, as in "lr=0.1 name='a b'", or by a .toml file""",
    )
    parser.add_argument(
        "--checkpoint-dir",
        type=pathlib.Path,
        metavar="FOLDER",
        help="save each round here, and carry on from the last one that was saved",
    )
    parser.add_argument(
        "--allow-changes",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="carry on from a checkpoint although these settings differ",
    )


@contextlib.contextmanager
def plain_log(is_verbose: bool = False) -> Iterator[None]:
    """Print our log without prefixes, and leave the root logger for the app to set up."""
    from fedcontract.flower.common.logger import console_handler

    root, ours = logging.getLogger(), logging.getLogger("fedcontract")
    before = [(x, x.handlers, x.level, x.propagate) for x in (root, ours)]
    ours.setLevel(logging.DEBUG if is_verbose or root.level == logging.DEBUG else logging.INFO)
    ours.handlers, ours.propagate, root.handlers = [console_handler], False, []
    root.setLevel(logging.WARNING)
    try:
        yield
    finally:
        for logger, handlers, level, propagates in before:
            logger.handlers, logger.propagate = handlers, propagates
            logger.setLevel(level)


@contextlib.contextmanager
def showing_errors(folder: pathlib.Path) -> Iterator[None]:
    """Exit with 1 and a traceback, from the app's first line on, if an error passed through it."""
    from fedcontract.flower.launch.imports import is_apps
    from fedcontract.safe_files import DiskError

    def is_own(file: str | None) -> bool:
        # Code with a name like "<string>" would seem to lie in the working folder.
        return file is not None and pathlib.Path(file).is_absolute() and is_apps(file, folder)

    try:
        yield
    except CheckpointError as error:
        hint = " Here that is the flag --allow-changes." * bool(error.changes)
        raise CheckpointError(f"{error}{hint}") from error
    except DiskError:  # It passes through the app, which is not to blame.
        raise
    except Exception as error:
        frames = error.__traceback__
        while frames and not is_own(frames.tb_frame.f_code.co_filename):
            frames = frames.tb_next
        is_in_source = isinstance(error, SyntaxError) and is_own(error.filename)
        if frames is None and not is_in_source:
            raise
        traceback.print_exception(type(error), error, frames)
        raise SystemExit(1) from None
