"""What a schema declares about one column."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from fedcontract.data.tables.columns import MOST_CATEGORIES
from fedcontract.toml_files import refuse_unknown

_TYPES = ("number", "integer", "flag", "category")
_LONGEST_TEXT = 200
_LARGEST_NUMBER = float(np.finfo(np.float32).max)
_LARGEST_EXACT_FLOAT = 2**53
_UNWRITABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


@attrs.frozen
class DeclaredColumn:
    """A column's type and categories, and how a model gets it: `(value or fill - mean) / scale`."""

    type: str = "number"
    categories: tuple[Any, ...] = ()
    fill: Any = None
    mean: float = 0.0
    scale: float = 1.0

    @classmethod
    def of(cls, given: Any) -> DeclaredColumn:
        """A column from a type's name, a list of categories, or a mapping of these fields."""
        if isinstance(given, cls):
            given = given.as_keys()
        elif isinstance(given, str):
            given = {"type": given}
        elif not isinstance(given, Mapping):
            given = {"categories": given}
        refuse_unknown(given, attrs.fields_dict(cls), "key")
        kind = given.get("type", "category" if "categories" in given else "number")
        refuse_unknown([kind], _TYPES, "type")
        fill = _plain(given.get("fill"))
        if kind == "category":
            if given.keys() & {"mean", "scale"}:
                raise ValueError("Categories take no mean or scale.")
            categories = _categories(given.get("categories"))
            if fill is not None and fill not in categories:
                raise ValueError(f"The fill {fill!r:.100} is none of its categories.")
            return cls(
                kind, categories, fill if fill is None else categories[categories.index(fill)]
            )
        if "categories" in given:
            raise ValueError(f"A column with categories is no {kind}, so leave its type out.")
        if (scale := _number(given.get("scale", 1), "scale")) <= 0:
            raise ValueError(f"scale must be above 0, but is {scale:g}.")
        if fill is not None:
            fill = _number(int(fill) if kind == "flag" and type(fill) is bool else fill, "fill")
        return cls(kind, (), fill, _number(given.get("mean", 0), "mean"), scale)

    @property
    def is_text(self) -> bool:
        """Whether the categories are texts, and not numbers."""
        return any(isinstance(x, str) for x in self.categories[:1])

    def as_keys(self) -> dict[str, Any]:
        """The mapping that `of` takes, without what goes without saying."""
        keys = attrs.asdict(self, filter=lambda field, x: x != field.default)
        if self.categories:
            del keys["type"]
            keys["categories"] = list(self.categories)
        return keys


def checked_text(text: Any, what: str) -> str:
    """A name or a category, which is short, and has no control character or spaces around it."""
    if not isinstance(text, str) or not text.strip() or _UNWRITABLE.search(text):
        raise ValueError(f"{what} must be a line of text, but one is {text!r:.100}.")
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"{what} has at most {_LONGEST_TEXT} characters, unlike {text!r:.100}.")
    return text.strip()


def _categories(given: Any) -> tuple[Any, ...]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, list | tuple) or not given:
        raise ValueError(f"It needs a type or a list of categories, but has {given!r:.100}.")
    if len(given) > MOST_CATEGORIES:
        raise ValueError(f"It has {len(given):,} categories. The limit is {MOST_CATEGORIES:,}.")
    found = list(map(_plain, given))
    if isinstance(found[0], str):
        found = [checked_text(x, "A category") for x in found]
    elif any(type(x) is bool for x in found):
        raise ValueError('A column of true and false has the type "flag", and no categories.')
    elif any(abs(_number(x, "A category")) > _LARGEST_EXACT_FLOAT for x in found):
        raise ValueError(
            "Its categories are too large to tell apart as numbers. Put them in quotes."
        )
    if len(set(found)) < len(found):
        raise ValueError(f"It lists {max(found, key=found.count)!r} twice.")
    return tuple(found)


def _number(given: Any, what: str) -> float:
    number = _plain(given)
    if type(number) not in (int, float) or not abs(number) <= _LARGEST_NUMBER:
        raise ValueError(f"{what} must be a number that a float32 holds, but is {given!r:.100}.")
    return float(number) + 0.0


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
