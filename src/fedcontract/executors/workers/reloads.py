"""Noticing that a module was loaded again, after which warm workers would run its old code."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any


class Reloads:
    """Detects `importlib.reload`, which `%autoreload` calls too, by a module's new spec."""

    def __init__(self) -> None:
        self._specs: dict[str, Any] = {}

    def have_happened(self) -> bool:
        """Whether any module has been loaded again since this was last asked."""
        # Looking into any other kind of module may import something.
        modules = sys.modules.copy().items()
        before = self._specs
        self._specs = now = {
            name: vars(x).get("__spec__") for name, x in modules if type(x) is ModuleType
        }
        return any(now.get(name, spec) is not spec for name, spec in before.items())
