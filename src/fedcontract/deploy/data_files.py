"""A client's own file, as the data that a contract asks for."""

from __future__ import annotations

import copy
import os
import secrets
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fedcontract.data.batching import as_member, row_count, to_columns
from fedcontract.data.spellings import column_named, find_name, listed
from fedcontract.data.tables.aspects import are_aspects
from fedcontract.data.tables.binding import array_as, field_of, is_text
from fedcontract.data.tables.clients import Table
from fedcontract.data.tables.columns import conformed
from fedcontract.data.tables.offers import Entry, Offer
from fedcontract.data.tables.single_cells import SingleCells, check_aspects
from fedcontract.data.tables.sources import TableSource
from fedcontract.deploy import column_orders
from fedcontract.deploy.file_versions import FileVersion
from fedcontract.types.algebra import SequenceType, StructType, TensorType, Type
from fedcontract.types.dtypes import BFLOAT16
from fedcontract.types.parts import Array
from fedcontract.types.source import explain

_TYPES_KEPT = 4


class DataFile:
    """A client's data in a file: a table, read as `from_table` reads it, or an `.npz` file.

    With `x` and `y`, each row is a pair as in `Table.examples`. So that all sites code text alike,
    `x` names each one-hot entry, as in `"pain=dull"`, and `classes` lists the values of `y`: they
    are a simulation's `feature_names` and `class_names`. Without `x` and `y`, the contract gets the
    columns or arrays that its type names, and no others. If it takes batches they have
    `batch_size` rows, shuffled anew for each round. A change to the file takes effect when the
    client starts again.

    All sites must list the same `x`, `y` and `classes`. For an `.npz` file, the three lists say
    what its arrays x and y hold, so that they are compared too. An analysis can ask a table for
    the columns of `x` and `y` by name, and for no others.

    `aliases` maps a name that this file spells in its own way to the study's: a column's, a
    class's, or a value's, as in `{"Geschlecht=m": "sex=Male"}`.
    """

    def __init__(
        self,
        source: Any,
        *,
        x: Sequence[str] | None = None,
        y: str | Sequence[str] | None = None,
        classes: Sequence[str] | None = None,
        aliases: Mapping[str, str] | None = None,
        fill: float | Mapping[str, float] | None = None,
        batch_size: int = 32,
        shuffle: bool = True,
        **reader_options: Any,
    ) -> None:
        is_path = isinstance(source, str | os.PathLike)
        if is_path and not Path(source).is_file():
            raise FileNotFoundError(f"There is no file {source}.")
        if (x is None) != (y is None):
            raise ValueError(explain("Give both x and y, or neither."))
        if fill is not None and x is None:
            raise ValueError(explain("fill is for gaps in the columns of x, so give x and y."))
        if classes is not None and y is None:
            raise ValueError(explain("classes lists the values of y, so give x and y."))
        is_npz = is_path and Path(source).suffix.lower() == ".npz"
        if is_npz and (fill is not None or reader_options):
            raise ValueError(explain("An .npz file takes no fill or reader options."))
        if is_npz and aliases and x is None:
            raise ValueError(explain("An .npz file's aliases are for x and y, so give those."))
        # A DataFrame may be changed later as well.
        self._source = (
            FileVersion(Path(source), is_read_later=not is_npz)
            if is_path
            else copy.deepcopy(source)
        )
        self._options = reader_options
        self._batch_size, self._shuffle = batch_size, shuffle
        self._arrays: Mapping[str, Array] | None = None
        # A contract's type shows where a table's header is, and which columns are text.
        self._tables: dict[Type, dict[str, Any]] = {}
        self._parsed: TableSource | None = None
        self._pairs: tuple[Array, Array] | None = None
        self._offer = Offer()
        self._order = ""
        self._listed = [] if x is None or y is None else _wanted(listed(x), listed(y))
        if is_npz:
            self._arrays = self._source.read(_arrays_in)
        if x is not None and y is not None:
            lists = [listed(x), listed(y), () if classes is None else classes]
            *columns, labels = _as_agreed(lists, aliases or {})
            # The classes 0, 1, 2 and so on code a label as no classes do.
            is_plain = labels == list(map(str, range(len(labels))))
            self._order = column_orders.declared(*columns, [] if is_plain else labels)
            if self._arrays is None:
                table = self._table(self._listed)
                self._pairs = _examples(table, listed(x), y, classes, fill)
                entries = [_feature(name, table.chosen_names) for name in listed(x)]
                entries += [(name, None) for name in listed(y)]
                entries += [(listed(y)[0], str(value)) for value in lists[2]]
                agreed = [*columns[0], *columns[1], *(f"{columns[1][0]}={z}" for z in labels)]
                self._offer = Offer.of(table, zip(entries, agreed, strict=True), closed=True)
            else:
                _check_named(self._arrays, listed(x))
        elif aliases:
            table = self._table([])
            pairs = [(_feature(own, table.chosen_names), agreed) for own, agreed in aliases.items()]
            self._offer = Offer.of(table, pairs, closed=False)

    def _check(self) -> None:
        if isinstance(self._source, FileVersion):
            self._source.check()

    def _settled(self, only: Collection[str] | None) -> Callable[[Type], Any]:
        """Read the file with no regard to a contract. The result gives the columns for a type.

        That function converts no value, so it cannot fail because of one.
        """
        if self._arrays is not None:
            row_count(arrays := to_columns(self._arrays))
            return lambda element: _with_keys(_chosen(arrays, element), element)
        # If a contract's names showed where the header is, it could search the rows for a name.
        cells = SingleCells(self._table(self._listed), self._offer, only)
        if self._pairs is None:
            return cells.fields
        # A label's dtype follows from its whole column, and decides whether -0 keeps its sign.
        x, y = (column.astype(np.float32) + 0 for column in self._pairs)

        def columns_for(element: Type) -> Any:
            if _is_a_row_of_cells(element):
                return cells.fields(element)
            return _chosen({"x": x, "y": y}, element)

        return columns_for

    def _bound_to(self, expected: Type) -> Any:
        self._check()
        element = expected.element if isinstance(expected, SequenceType) else expected
        arrays = self._arrays_for(element)
        seed = secrets.randbits(64) if self._shuffle else None
        return as_member(arrays, expected, self._batch_size, seed)

    def _arrays_for(self, element: Type) -> Any:
        names = element.field_names if isinstance(element, StructType) else ()
        if self._pairs is not None and not _is_a_row_of_cells(element):
            return _pair(*self._pairs, element)
        if names and all(names):
            fields = dict(zip(map(str, names), element.children(), strict=True))
            columns = self._tables.pop(element, None) or self._columns(fields)
            self._tables = dict([*self._tables.items(), (element, columns)][-_TYPES_KEPT:])
            return columns
        return _chosen(self._arrays or {}, element)

    def _table(self, wanted: Sequence[str]) -> TableSource:
        if isinstance(self._source, FileVersion):
            return self._source.read(lambda path: TableSource.read(path, wanted, self._options))
        return TableSource.read(self._source, wanted, self._options)

    def _columns(self, fields: Mapping[str, Type]) -> dict[str, Any]:
        if (arrays := self._arrays) is not None:
            return {
                name: array_as(arrays[column_named(name, list(arrays))], field)
                for name, field in fields.items()
            }
        table, offer, columns = self._parsed, self._offer, {}
        wanted = self._listed or list(map(offer.spelled, fields))
        if table is None or not (offer.is_closed or _has_all(table, wanted)):
            table = self._parsed = self._table(wanted)
        for name, field in fields.items():
            own = offer.column(name, table.chosen_names)
            column = offer.recoded.get(own) or table.column(own, as_text=is_text(field))
            columns[name] = field_of(name, column, field, table.place)
        return columns


def for_a_round(data: Any, expected: Type) -> Any:
    """One round's data of this type, from a `DataFile`, a loader function or a plain value."""
    if isinstance(data, DataFile):
        return data._bound_to(expected)
    return data() if callable(data) else data


def _examples(
    source: TableSource,
    x: Sequence[str],
    y: str | Sequence[str],
    classes: Sequence[str] | None,
    fill: float | Mapping[str, float] | None,
) -> tuple[Array, Array]:
    targets = listed(y)
    features = [_feature(name, source.chosen_names) for name in x]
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


def _is_a_row_of_cells(element: Type) -> bool:
    """Whether a type names single cells, as an analysis does. In a pair, x is a vector."""
    return (
        isinstance(element, StructType)
        and all(element.field_names)
        and all(are_aspects(x) or (isinstance(x, TensorType) and x.shape == ()) for x in element)
    )


def _has_all(table: TableSource, names: Sequence[str]) -> bool:
    return all(find_name(name, table.chosen_names) for name in names)


def _wanted(x: Sequence[str], y: Sequence[str]) -> list[str]:
    """The names that may be columns, since an entry of x may be one or stand for a value of one."""
    return [*y, *x, *(name.partition("=")[0] for name in x)] or [""]


def _chosen(arrays: Mapping[str, Array], element: Type) -> Any:
    """The arrays that a type names, or else the only one, or else x and y."""
    names = element.field_names if isinstance(element, StructType) else ()
    if names and all(names):
        if len(names) != 2 or arrays.keys() != {"x", "y"} or set(names) == {"x", "y"}:
            return {name: arrays[column_named(name, list(arrays))] for name in names}
    elif len(arrays) == 1 and not names:
        return next(iter(arrays.values()))
    if arrays.keys() == {"x", "y"}:
        return arrays["x"], arrays["y"]
    problem = f"The contract takes {element}, which does not name the file's columns."
    way_out = "For a table, give x and y. In an .npz file, name the two arrays x and y."
    raise TypeError(explain(problem, way_out))


def _with_keys(arrays: Any, element: Type) -> Any:
    """The arrays, with keys in the place of those that the type takes as keys."""
    if isinstance(arrays, dict) and isinstance(element, StructType):
        for name, field in element.items():
            if isinstance(field, StructType) and are_aspects(field):
                check_aspects(field)
                arrays = arrays | {name: array_as(arrays[name], field)}
    return arrays


def _as_agreed(lists: Sequence[Sequence[str]], aliases: Mapping[str, str]) -> list[list[str]]:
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


def _check_named(arrays: Mapping[str, Array], x: Sequence[str]) -> None:
    if arrays.keys() != {"x", "y"} or arrays["x"].shape[1:] != (len(x),):
        shapes = {name: array.shape for name, array in arrays.items()}
        problem = f"x names {len(x)} columns, but the .npz file holds {shapes!r:.200}."
        raise ValueError(explain(problem, "It needs an array x with these columns, and one y."))


def _feature(name: str, columns: Sequence[str]) -> Entry:
    """An entry of x as a column and, if it is one-hot, the value for which it stands."""
    column, equals, value = name.partition("=")
    return (column, value) if equals and find_name(name, columns) is None else (name, None)


def _pair(x: Array, y: Array, element: Type) -> Any:
    """Features and labels, in the order of the element's fields if those are named x and y."""
    if not isinstance(element, StructType) or len(element) != 2:
        return x, y
    if set(element.field_names) != {"x", "y"}:
        return x, _label(y, element[0], element[1])
    label = _label(y, element["x"], element["y"])
    return {name: x if name == "x" else label for name in element.field_names}


def _label(y: Array, features: Type, declared: Type) -> Array:
    """Give a single label column an axis if the label, like the features, is declared a vector."""
    match features, declared:
        case TensorType(shape=(*rows, _)), TensorType(shape=(*same, 1)) if len(rows) == len(same):
            y = y[:, None] if y.ndim == 1 else y
    label: Array = array_as(y, declared)
    return label


def _arrays_in(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if not archive.files:
                raise ValueError("It holds no arrays.")
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
        # NumPy loads the bfloat16 that it saved as pairs of raw bytes.
        return {name: x.view(BFLOAT16) if x.dtype == "V2" else x for name, x in arrays.items()}
    except (EOFError, ValueError, zipfile.BadZipFile) as error:
        way_out = "Save arrays of numbers or text with numpy.savez."
        raise ValueError(explain(f"{path} cannot be read: {error}", way_out)) from error
