"""Counting the labels that a client holds."""

from __future__ import annotations

import collections
import math
from typing import Any

import numpy as np

from fedcontract.data.client_data import ClientData
from fedcontract.data.in_memory import RowClientData
from fedcontract.data.partitions.sparse_rows import densified
from fedcontract.types import containers
from fedcontract.types.algebra import StructType, TensorType, Type
from fedcontract.types.source import explain


def label_position(client_data: ClientData, label: str | int | None) -> int:
    """Which field of an element is the label: by default `y`, `label`, or the second of a pair."""
    element = client_data._element_type()
    names = element.field_names if isinstance(element, StructType) else ()
    if label is None:
        usual = [name for name in ("y", "label") if name in names]
        label = usual[0] if usual else 1 if names == (None, None) else None
    if isinstance(label, str) and label in names:
        label = names.index(label)
    if not isinstance(label, int) or not 0 <= label < len(names):
        problem = f"Cannot find the label {'' if label is None else f'{label!r} '}in {element}."
        raise ValueError(explain(problem, "Pass the name or position of its field as label."))
    if not _is_one_for_each_example(field := element.children()[label]):
        problem = f"The label has the type {field}, but an example must have a single one."
        raise ValueError(explain(problem, "Turn a one-hot label into its index first."))
    return label


def label_counts(client_data: ClientData, client_id: str, position: int) -> dict[Any, int]:
    """How many of a client's examples have each label. A missing label counts under None."""
    if isinstance(client_data, RowClientData):
        pieces = [client_data._rows_for(client_id)]
    else:
        pieces = client_data.create_tf_dataset_for_client(client_id).as_numpy_iterator()
    counts = collections.Counter[Any]()
    for piece in pieces:
        labels = np.ravel(densified(containers.to_elements(piece)[position][1])).tolist()
        counts.update(None if isinstance(x, float) and math.isnan(x) else x for x in labels)
    return counts


def _is_one_for_each_example(field: Type) -> bool:
    """Whether a field is a scalar or a batch of scalars, with or without a last axis of size 1."""
    return isinstance(field, TensorType) and field.shape in ((), (1,), (None,), (None, 1))
