"""A study's declaration of its columns, from Python, a TOML file or a server's JSON."""

from __future__ import annotations

import collections
import json
import os
import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from fedcontract.data.schema.columns import DeclaredColumn, checked_text
from fedcontract.data.schema.drafts import drafted
from fedcontract.data.spellings import name_key
from fedcontract.data.tables.aspects import are_aspects
from fedcontract.toml_files import read_toml, refuse_unknown
from fedcontract.types.algebra import StructType, TensorType, Type, to_type

MAX_JSON_BYTES = 1_000_000
_FORMAT_VERSION = 1
_MOST_COLUMNS = _MOST_FEATURES = 2000


class Schema:
    """The columns of a study, and how a model gets them. `docs/reference/schema.md` has the rules.

    Each column is a type ("number", "integer" or "flag"), a list of categories, or a mapping with
    some of `type`, `categories`, `fill`, `mean` and `scale`. `label` names the column for `y`, or
    several of numbers. `features` names those for `x`, which by default are all the others.

    >>> columns = {"age": {"mean": 54, "scale": 9}, "sex": ["F", "M"], "ill": ["no", "yes"]}
    >>> schema = fc.Schema(columns, label="ill")
    >>> schema.feature_names, schema.class_names
    (('age', 'sex=F', 'sex=M'), ('no', 'yes'))
    >>> print(schema.input_spec)
    <float32[?,3],int64[?]>
    """

    def __init__(
        self,
        columns: Mapping[str, Any],
        *,
        label: str | Sequence[str] | None = None,
        features: Sequence[str] | None = None,
    ) -> None:
        self._columns = _declared(columns)
        self._names = {name_key(name): name for name in self._columns}
        self._labels = self._listed("label", () if label is None else label)
        self._label = self._labels[0] if isinstance(label, str) else self._labels or None
        others = [name for name in self._columns if name not in self._labels]
        self._features = self._listed("features", others if features is None else features)
        self._check_roles()
        self._json = json.dumps({"format_version": _FORMAT_VERSION, **self._as_keys()})
        if len(self._json) > MAX_JSON_BYTES:
            raise ValueError(f"A schema's JSON has at most {MAX_JSON_BYTES:,} bytes.")

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> Schema:
        """The schema in a file, with a key for each argument. Any mistake is a `ValueError`."""
        try:
            return cls._from_keys(read_toml(path))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"Cannot read the schema in {path}: {_cause(error)}") from error

    @classmethod
    def from_json(cls, text: str | bytes) -> Schema:
        """The schema that `to_json` wrote. Any other text, from anyone, is a `ValueError`."""
        try:
            if len(text) > MAX_JSON_BYTES:
                raise ValueError(f"It is too large: the limit is {MAX_JSON_BYTES:,} bytes.")
            keys = json.loads(text, object_pairs_hook=_without_twins)
            version = keys.pop("format_version", None) if isinstance(keys, dict) else None
            if type(version) is not int or version != _FORMAT_VERSION:
                raise ValueError(
                    f"Its format_version is {version!r:.20}, and this release of fedcontract "
                    f"reads version {_FORMAT_VERSION}."
                )
            return cls._from_keys(keys)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"Cannot read the schema: {_cause(error)}") from error

    @classmethod
    def draft(
        cls,
        table: Any,
        columns: Sequence[str] | None = None,
        *,
        label: str | Sequence[str] | None = None,
        **reader_options: Any,
    ) -> Schema:
        """The types and categories in a sample table, to be written with `to_toml` and edited."""
        return cls(drafted(table, columns, reader_options), label=label)

    def to_json(self) -> str:
        """The schema as ASCII text, which is the same for equal schemas."""
        return self._json

    def to_toml(self) -> str:
        """The text of a file for `from_toml`, with a line for each column."""
        keys = self._as_keys()
        columns = keys.pop("columns")
        if list(self._features) == [name for name in columns if name not in self._labels]:
            del keys["features"]
        for name, own in columns.items():
            if own.keys() <= {"type", "categories"}:
                columns[name] = own.get("categories") or own.get("type", "number")
        lines = [*_assignments(keys), *[""] * bool(keys), "[columns]", *_assignments(columns)]
        return "\n".join(lines) + "\n"

    def with_scales(self, scales: Any) -> Schema:
        """This schema with the `mean` and `scale` of each row in a table of `analytics.scales`."""
        columns: dict[str, Any] = dict(self._columns)
        one_hot = set(self.feature_names).difference(columns)
        for name, mean, scale in scales[["mean", "scale"]].itertuples():
            if name not in one_hot:
                own = self.column_named(name)
                columns[own] = self._columns[own].as_keys() | {"mean": mean, "scale": scale}
        return Schema(columns, label=self._label, features=self._features)

    @property
    def columns(self) -> Mapping[str, DeclaredColumn]:
        """Each column's `type`, `categories`, `fill`, `mean` and `scale`."""
        return MappingProxyType(self._columns)

    @property
    def features(self) -> tuple[str, ...]:
        """The columns behind `x`."""
        return self._features

    @property
    def labels(self) -> tuple[str, ...]:
        """The columns behind `y`."""
        return self._labels

    @property
    def feature_names(self) -> tuple[str, ...]:
        """A column's name for each entry of `x`, or `column=value` for a one-hot entry."""
        return tuple(
            entry
            for name in self._features
            for entry in [f"{name}={x}" for x in self._columns[name].categories] or [name]
        )

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """The category for which each label stands, or None if the label has no categories."""
        return tuple(str(x) for y in self._labels for x in self._columns[y].categories) or None

    @property
    def input_spec(self) -> Type:
        """The type of a batch `(x, y)`, or of `x` alone if there is no label."""
        x = TensorType(np.float32, [None, len(self.feature_names)])
        if self._label is None:
            return x
        if not isinstance(self._label, str):
            return to_type((x, TensorType(np.float32, [None, len(self._label)])))
        own = self._columns[self._label]
        is_whole = own.type != "number" and (own.mean, own.scale) == (0, 1)
        return to_type((x, TensorType(np.int64 if is_whole else np.float32, [None])))

    def column_named(self, name: str) -> str:
        """The schema's spelling of a column's name. A name that it lacks is a `ValueError`."""
        if (found := self._names.get(name_key(name))) is None:
            known = list(self._columns)
            raise ValueError(f"The schema has no column {name!r:.200} among {known!r:.300}.")
        return found

    def takes_cells(self, element: Type) -> bool:
        """Whether a sequence's elements name columns, as in an analysis, and are no `(x, y)`."""
        if not isinstance(element, StructType) or not all(element.field_names):
            return False
        is_row = all(are_aspects(x) or getattr(x, "shape", None) == () for x in element)
        are_declared = all(name_key(name) in self._names for name in element.field_names)
        return is_row or len(element) != 2 or are_declared

    def columns_for(self, element: Type) -> tuple[str, ...]:
        """All the columns that a site opens for a sequence of these elements.

        A type that does not fit the schema is a `ValueError`, whatever the site's data holds.
        """
        if isinstance(element, StructType) and self.takes_cells(element):
            return tuple(dict.fromkeys(self.column_named(str(x)) for x in element.field_names))
        x, labels = element, tuple[str, ...]()
        if isinstance(element, StructType) and len(element) == 2 and self._labels:
            x = element["x"] if set(element.field_names) == {"x", "y"} else element[0]
            labels = self._labels
        widths = [(len(self.feature_names),), (None,)] if self._features else []
        if not isinstance(x, TensorType) or (x.shape or ())[-1:] not in widths:
            raise ValueError(
                f"The contract takes {element!s:.300}, but the schema gives {self.input_spec}."
            )
        return self._features + labels

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self._json == other._json

    def __hash__(self) -> int:
        return hash(self._json)

    def __repr__(self) -> str:
        return f"<Schema of {len(self._columns):,} columns, for {self.input_spec}>"

    @classmethod
    def _from_keys(cls, keys: Mapping[str, Any]) -> Schema:
        refuse_unknown(keys, ("columns", "label", "features"), "key")
        return cls(keys.get("columns", {}), label=keys.get("label"), features=keys.get("features"))

    def _as_keys(self) -> dict[str, Any]:
        columns = {name: column.as_keys() for name, column in self._columns.items()}
        label = {} if self._label is None else {"label": self._label}
        return label | {"features": self._features, "columns": columns}

    def _listed(self, key: str, given: Any) -> tuple[str, ...]:
        names = [given] if isinstance(given, str) else given
        if not isinstance(names, list | tuple) or not all(isinstance(x, str) for x in names):
            raise ValueError(f"{key} takes the names of columns, but is {given!r:.100}.")
        return tuple(map(self.column_named, names))

    def _check_roles(self) -> None:
        for name, count in collections.Counter(self._features + self._labels).items():
            if count > 1:
                raise ValueError(f"Column {name!r} is named twice in features and label.")
        for name in self._labels:
            if self._columns[name].fill is not None:
                raise ValueError(f"The label {name!r} takes no fill, which would make up outcomes.")
            if self._columns[name].categories and self._label != name:
                raise ValueError(f"A list of labels takes numbers, but {name!r} has categories.")
        if (width := len(self.feature_names)) > _MOST_FEATURES:
            raise ValueError(
                f"x would have {width:,} entries, with one for each category. "
                f"The limit is {_MOST_FEATURES:,}, so list fewer features."
            )


def _declared(columns: Any) -> dict[str, DeclaredColumn]:
    if not isinstance(columns, Mapping) or not 0 < len(columns) <= _MOST_COLUMNS:
        raise ValueError(f"A schema needs a table of 1 to {_MOST_COLUMNS:,} columns, by name.")
    found, names = {}, dict[str, str]()
    for written, given in columns.items():
        name = checked_text(written, "A column's name")
        if (twin := names.setdefault(name_key(name), written)) != written:
            raise ValueError(f"{twin!r} and {written!r} are two spellings of one column.")
        try:
            found[name] = DeclaredColumn.of(given)
        except ValueError as error:
            # In TOML, a key below the heading [columns] belongs to that table.
            hint = f" The schema's {name} goes above [columns]." * (name == "label")
            raise ValueError(f"In column {name!r}: {error}{hint}") from None
    return found


def _cause(error: Exception) -> str:
    return "It is nested too deeply." if isinstance(error, RecursionError) else str(error)


def _without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Two readers could keep different ones of a repeated key."""
    if len(keys := dict(pairs)) < len(pairs):
        raise ValueError("It repeats a key.")
    return keys


def _assignments(keys: Mapping[str, Any]) -> list[str]:
    def written(value: Any) -> str:
        if isinstance(value, dict):
            return f"{{ {', '.join(_assignments(value))} }}"
        return json.dumps(value, ensure_ascii=False)

    return [
        f"{key if re.fullmatch('[A-Za-z0-9_-]+', key) else written(key)} = {written(value)}"
        for key, value in keys.items()
    ]
