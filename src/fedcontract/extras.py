"""Importing what only an extra installs."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import a module, or raise an `ImportError` that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs {module}, from the extra "{extra}": pip install "fedcontract[{extra}]"'
        ) from error
