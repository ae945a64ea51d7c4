"""Positions in the user's code, and errors that point at them."""

from __future__ import annotations

import functools
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import attrs

_LIBRARIES = frozenset(
    {"fedcontract", "tensorflow", "keras", "jax", "torch", "numpy", "attr", "contextlib"}
)


@attrs.frozen
class Source:
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}    {text}".rstrip()


def is_library(module_name: str) -> bool:
    """Whether a module belongs to this library or a framework, and so is not the user's code."""
    return module_name.partition(".")[0] in _LIBRARIES


def is_library_file(path: str) -> bool:
    """Whether a file belongs to one of the modules that `is_library` knows."""
    files = (
        getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES - {"contextlib"}
    )
    return any(Path(path).is_relative_to(Path(file).parent) for file in files if file)


def user_line() -> Source | None:
    """The innermost line of the user's code that is running now."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _is_called_by_user(module := frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    # Only a launcher stands behind a command, and nothing behind the library's own threads.
    if frame is None or is_library(module) or module in ("threading", "concurrent.futures.thread"):
        return None
    return Source(frame.f_code.co_filename, frame.f_lineno)


@functools.lru_cache(maxsize=1024)  # Every traced operation asks this of dozens of frames.
def _is_called_by_user(module_name: str) -> bool:
    return is_library(module_name) and not module_name.startswith("fedcontract.cli.")


def function_line(function: Callable[..., Any], *, last: bool = False) -> Source | None:
    """The line on which a function of the user's starts, or its last line."""
    function = inspect.unwrap(function)
    if not inspect.isfunction(function) or is_library(function.__module__ or ""):
        return user_line()
    code = function.__code__
    lines = [line for _, _, line in code.co_lines() if line is not None]
    return Source(code.co_filename, max(lines) if last else code.co_firstlineno)


def code_in(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and then that of everything which is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_in(constant)


def explain(problem: str, way_out: str = "", source: Source | None = None) -> str:
    """An error message: the problem, the user's line and the way out."""
    lines = [problem, str(source or user_line() or ""), way_out]
    return "\n  ".join(line for line in lines if line)


def type_error(problem: str, way_out: str = "") -> TypeError:
    """A `TypeError` that points at the user's line."""
    return TypeError(explain(problem, way_out))
