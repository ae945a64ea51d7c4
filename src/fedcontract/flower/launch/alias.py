"""Making `import flwr` mean `fedcontract.flower`, whether or not Flower is installed."""

from __future__ import annotations

import contextlib
import importlib.abc
import logging
import pkgutil
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType

from fedcontract.flower.common.logger import logger

_THEIRS, _OURS = "flwr", "fedcontract.flower"


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Gives our very modules under Flower's names, so that no class exists twice."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if _is_flowers(name) else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        ours = _OURS + name.removeprefix(_THEIRS)
        try:
            # An import gives whatever has taken its module's place here.
            sys.modules[name] = pkgutil.resolve_name(f"{ours}:")
        except ModuleNotFoundError as error:
            if error.name != ours:
                raise
            raise ModuleNotFoundError(
                f"{name} is not offered. In this run {_THEIRS} means {_OURS}, which has no such "
                "module. See the page on moving from Flower.",
                name=name,
            ) from None


_ALIAS = _Alias()


def install() -> None:
    """From now on, `flwr`, each of its modules and its logger are ours in this process."""
    if _ALIAS not in sys.meta_path:
        _take_modules()
        sys.meta_path.insert(0, _ALIAS)
        logging.root.manager.loggerDict[_THEIRS] = logger


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """As `install`, for a while. Any modules of the real Flower then come back."""
    if _ALIAS in sys.meta_path:
        yield
        return
    real, real_logger = _take_modules(), logging.getLogger(_THEIRS)
    install()
    try:
        yield
    finally:
        sys.meta_path.remove(_ALIAS)
        _take_modules()
        sys.modules.update(real)
        logging.root.manager.loggerDict[_THEIRS] = real_logger


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _is_flowers(name)}


def _is_flowers(name: str) -> bool:
    return name.partition(".")[0] == _THEIRS
