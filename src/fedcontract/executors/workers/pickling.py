"""Pickling the user's functions for a simulation's own worker processes."""

from __future__ import annotations

import functools
import sys
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from fedcontract.tracing.computation import Computation


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Like cloudpickle's, but code keeps its file, and goes along if it cannot be imported."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.is_importable = functools.cache(_is_importable)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # Without its file, a traceback has no lines.
            return _in_file, (value.co_filename, *self.dispatch_table[CodeType](value))
        if isinstance(value, Computation):  # Its own pickle would leave Python functions behind.
            return object.__new__, (type(value),), vars(value)
        if isinstance(value, type | FunctionType) and not self.is_importable(value.__module__):
            # A module that was loaded from its path, as a test runner may do, is like a script.
            module = sys.modules.get(value.__module__)
            if value.__module__ != "__main__" and getattr(module, "__file__", None):
                cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(value)


def _in_file(file: str, make: type[CodeType], fields: tuple[Any, ...]) -> CodeType:
    return make(*fields).replace(co_filename=file)


def _is_importable(module: str | None) -> bool:
    package = (module or "__main__").partition(".")[0]
    return package != "__main__" and any(each.find_spec(package, None) for each in sys.meta_path)
