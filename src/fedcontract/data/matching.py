"""Giving evaluation data the same codes and partition as the training data."""

from __future__ import annotations

from typing import Any

from fedcontract.data.client_data import _Preprocessed, _Subset
from fedcontract.data.in_memory import RowClientData
from fedcontract.data.schema.clients import SchemaClients
from fedcontract.data.tables.clients import Table
from fedcontract.data.tables.codes import CodedBatches, Examples
from fedcontract.types.source import explain


def matched(data: Any, reference: Any) -> Any:
    """`data` with the codes that `reference` has for classes and categories, and its partition.

    Each is `ClientData` or a mapping from a client's id to its batches. Codes change only if both
    come from tables or from folders, and the partition only if both were made by the same scheme.
    """
    origin = _origin(reference)
    if isinstance(data, _Preprocessed | _Subset):
        source = matched(data._source, origin)
        if source is data._source:
            return data
        if isinstance(data, _Subset):
            return source._only(list(data.client_ids))
        return source.preprocess(data._function)
    if isinstance(data, RowClientData):
        data = data._dealt_like(origin)
    if all(isinstance(x, SchemaClients | Examples) for x in (data, origin)):
        if getattr(data, "schema", None) != getattr(origin, "schema", None):
            problem = "The evaluation data has another schema than the training data, or none."
            raise ValueError(explain(problem, "Read both with from_schema and the same schema."))
    if all(getattr(x, "_is_coded_by_folder", False) for x in (data, origin)):
        return data.coded_like(origin)
    if isinstance(data, Table) and isinstance(origin, Table):
        return data._like(origin)
    if not isinstance(origin, Examples | CodedBatches):
        return data
    if isinstance(data, Examples | CodedBatches):
        return data._coded(origin._coding)
    if isinstance(_origin(data), CodedBatches):
        return {client: matched(own, origin) for client, own in data.items()}
    return data


def _origin(data: Any) -> Any:
    """The data behind subsets and preprocessing, or a dict's first batches made from a table."""
    while isinstance(data, _Preprocessed | _Subset):
        data = data._source
    # Another mapping may load a client's data, or be a server's clients.
    if isinstance(data, dict):
        return next((own for own in data.values() if isinstance(own, CodedBatches)), data)
    return data
