"""A simulation's clients under a schema, each with the arrays that its site would make."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedcontract.data.in_memory import ArrayClientData
from fedcontract.data.schema.coding import SchemaTable
from fedcontract.data.schema.declaration import Schema
from fedcontract.data.spellings import column_named
from fedcontract.data.tables.offers import Offer
from fedcontract.data.tables.sources import TableSource
from fedcontract.types import containers
from fedcontract.types.algebra import Type
from fedcontract.types.source import type_error


def from_schema(
    schema: Schema,
    data: Any,
    client_column: str | None = None,
    *,
    aliases: Mapping[str, str] | None = None,
    **reader_options: Any,
) -> SchemaClients:
    """Clients whose tables are read under a schema, for `simulation.train` and for `analytics`.

    `data` is one table, as `from_table` takes it, with a `client_column`. Or it maps each client's
    id to its own table, which may be a `deploy.DataFile` with that site's aliases and options.
    """
    if not isinstance(schema, Schema):
        raise type_error(f"Expected a Schema but got {schema!r:.100}.", "See Schema.from_toml.")
    if isinstance(data, Mapping) == (client_column is not None):
        raise type_error("Give one table and its client column, or a dict of each client's table.")
    if client_column is not None:
        table = TableSource.read(data, [client_column], reader_options)
        whole = SchemaTable(schema, table, Offer.with_aliases(table, aliases or {}))
        owners = table.owners(column_named(client_column, table.all_names))
        return SchemaClients(schema, {"": whole})._dealt(*owners)
    tables = {}
    for client in sorted(data):
        with _blaming(client):
            if hasattr(own := data[client], "_under"):
                tables[client] = own._under(schema, list(schema.columns))
                continue
            table = TableSource.read(own, [] if aliases else list(schema.columns), reader_options)
            tables[client] = SchemaTable(schema, table, Offer.with_aliases(table, aliases or {}))
    return SchemaClients(schema, tables)


class SchemaClients(ArrayClientData):
    """Clients whose elements are the pairs `(x, y)` of their `schema`, and that serve analyses."""

    def __init__(self, schema: Schema, tables: Mapping[str, SchemaTable]) -> None:
        self.schema, self._tables = schema, tables
        self.feature_names, self.class_names = schema.feature_names, schema.class_names
        self._group(list(tables), [len(own.table) for own in tables.values()], None)

    @functools.cached_property
    def _columns(self) -> Any:
        """Not made before a model asks, since an analysis needs no fill and no label."""
        return self._joined(self.schema.input_spec)

    @functools.cached_property
    def _last_fitted(self) -> dict[Type, dict[str, Any]]:
        """The rounds of one analysis ask for the same columns again and again."""
        return {}

    def _fitted(self, element: Type) -> dict[str, Any]:
        if (own := self._last_fitted.get(element)) is None:
            own = ArrayClientData(self._joined(element), like=self)._fitted(element)
            self._last_fitted.clear()
            self._last_fitted[element] = own
        return own

    def _joined(self, element: Type) -> Any:
        parts = []
        for client, table in self._tables.items():
            with _blaming(client):
                parts.append(table.arrays_for(element))
        if len(parts) == 1:
            return parts[0]
        return containers.map_structure(lambda *arrays: np.concatenate(arrays), *parts)


@contextlib.contextmanager
def _blaming(client: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if client:
            error.add_note(f"That is in the table of the client {client!r}.")
        raise
