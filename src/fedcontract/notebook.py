"""The way from a class's `_repr_html_` to `display`, which is in a layer above all of them."""

from __future__ import annotations

import importlib


def html_of(value: object) -> str:
    """What a notebook shows for one of the library's objects."""
    html: str = importlib.import_module("fedcontract.display.views").view(value)
    return html
