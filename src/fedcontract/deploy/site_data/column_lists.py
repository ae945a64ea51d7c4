"""A site's own lists `x`, `y` and `classes`, which code its table where a study has no schema."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.data.spellings import column_named, find_name, listed
from fedcontract.data.tables.clients import Table
from fedcontract.data.tables.columns import conformed
from fedcontract.data.tables.offers import entry_of
from fedcontract.data.tables.sources import TableSource
from fedcontract.types.parts import Array
from fedcontract.types.source import explain


def examples_in(
    source: TableSource,
    x: Sequence[str],
    y: str | Sequence[str],
    classes: Sequence[str] | None,
    fill: float | Mapping[str, float] | None,
) -> tuple[Array, Array]:
    """The pairs that the lists make of a table. A value that they lack is refused."""
    targets = listed(y)
    features = [entry_of(name, source.chosen_names) for name in x]
    are_text = {name: value is not None for name, value in features}
    are_text |= dict.fromkeys(targets, classes is not None)
    columns = {}
    for name, as_text in are_text.items():
        column = source.column(column_named(name, source.chosen_names), as_text=as_text)
        values = conformed(column.values, np.dtype(object)) if as_text else column.values
        columns[name] = attrs.evolve(column, values=values)
        if values.dtype == object and not as_text:
            problem = f"Column {name!r} is text, which each client would number in its own way."
            way_out = (
                "List its values in classes, as all sites do."
                if name in targets
                else f"Give x an entry '{name}=VALUE' for each value, as all sites do."
            )
            raise ValueError(explain(problem, way_out))
    feature_columns = list(dict.fromkeys(name for name, _ in features))
    own = Table(columns).examples(feature_columns, y, fill=fill)
    agreed = attrs.evolve(
        own._coding,
        features=tuple(features),
        classes=None if classes is None else tuple(map(str, classes)),
    )
    seen: dict[Any, str | None] = {}
    for name, value in [*features, *((targets[0], value) for value in agreed.classes or ())]:
        if (twin := seen.setdefault(agreed._key(name, value), value)) != value:
            problem = f"{twin!r} and {value!r} are one value of {name!r}."
            raise ValueError(explain(problem, f"To tell them apart, pass verbatim=[{name!r}]."))
    pairs: tuple[Array, Array] = own._coded(agreed).arrays_for_client("")
    return pairs


def as_agreed(lists: Sequence[Sequence[str]], aliases: Mapping[str, str]) -> list[list[str]]:
    """Replace names by their aliases. A column's alias applies to its one-hot entries too."""
    unused = set(aliases)

    def agreed(name: str) -> str:
        for own, equals, value in ((name, "", ""), name.partition("=")):
            if (found := find_name(own, aliases)) is not None:
                unused.discard(found)
                return aliases[found] + equals + value
        return name

    renamed = [[agreed(str(name)) for name in names] for names in lists]
    if unused:
        problem = f"{min(unused)!r} has an alias, but is not in x, y or classes."
        raise ValueError(explain(problem, "Give the file's own name first, and then the study's."))
    return renamed
