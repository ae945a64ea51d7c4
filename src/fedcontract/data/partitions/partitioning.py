"""Splitting one data set among simulated clients."""

from __future__ import annotations

import inspect
import operator
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from fedcontract.data.batching import row_count
from fedcontract.data.client_data import ClientData
from fedcontract.data.partitions import inputs
from fedcontract.data.partitions.class_labels import Labels
from fedcontract.data.partitions.dealing import Deal, Recipe
from fedcontract.data.partitions.schemes import BY_CLASS, SCHEMES
from fedcontract.data.partitions.sparse_rows import densified
from fedcontract.types import containers
from fedcontract.types.source import explain, type_error

_LABEL_NAMES = ("y", "label", "labels", "target")


def partition(
    arrays: Any,
    num_clients: int,
    scheme: str = "iid",
    *,
    seed: int = 0,
    labels: Any = None,
    classes: Iterable[Any] | None = None,
    batched: bool | None = None,
    **options: Any,
) -> ClientData:
    """Deal each example to exactly one of `num_clients` clients, named "0", "1" and so on.

    `arrays` is an array, a sparse matrix, a DataFrame or a Series, or a tuple or dict of them; a
    dataset of `tf.data` or PyTorch; or a folder of images. `scheme` is "iid", "uneven" (`sigma`),
    "dirichlet" (`alpha`), "shards" (`shards_per_client`) or "labels" (`labels_per_client`).
    `labels` is a key, a position or an array, for data in which they are not second in a tuple, or
    named y, label, labels or target. With one scheme and seed, a client has the same share of each
    class in any two sets. `classes` lists them all, for a set that lacks some.

    >>> data = partition((np.arange(6.0), np.arange(6) % 2), 2, "labels", labels_per_client=1)
    >>> sorted(data.arrays_for_client(client)[1].tolist() for client in data.client_ids)
    [[0, 0, 0], [1, 1, 1]]
    """
    if scheme not in SCHEMES:
        raise ValueError(explain(f"There is no scheme {scheme!r}.", f"Choose from {[*SCHEMES]}."))
    if operator.index(num_clients) < 1:
        raise ValueError(explain(f"num_clients is {num_clients}, but it must be at least 1."))
    defaults = inspect.getfullargspec(SCHEMES[scheme]).kwonlydefaults or {}
    others = {name: options.pop(name) for name in list(options) if name not in defaults}
    if others and not isinstance(arrays, str | os.PathLike):
        problem = f"The scheme {scheme!r} has the options {[*defaults]}, but got {[*others]}."
        raise type_error(problem)
    if not isinstance(labels, str | int | None) and inputs.has_no_order(arrays):
        problem = "An array of labels cannot be matched with a dataset, whose order may change."
        raise type_error(problem, "Pass their key or position in an element.")
    source = inputs.read(arrays, batched, others)
    count, found = row_count(source.whole._columns), None
    if scheme in BY_CLASS:
        if source.names is not None and isinstance(labels, int | None) and labels != 0:
            labels, classes = source.names, source.classes if classes is None else classes
        found = Labels.of(_labels(source.whole._columns, labels), count, classes)
    recipe = Recipe(scheme, operator.index(num_clients), seed, defaults | options)
    if found is not None and classes is None:
        found = recipe.with_absent_classes(found)
    recipe.check_enough(count, found)
    return Deal(recipe, count, found, source.folder_classes).clients(source.whole)


def _labels(arrays: Any, labels: Any) -> Any:
    if isinstance(labels, str | int | None):
        fields = containers.fields_of(arrays) or []
        members = {index if name is None else name: x for index, (name, x) in enumerate(fields)}
        keys = [x for x in ((1, *_LABEL_NAMES) if labels is None else [labels]) if x in members]
        if len(keys) != 1:
            problem = f"The scheme needs one array of labels, and the data has {[*members]}."
            raise ValueError(explain(problem, "Pass labels: one of those, or an array."))
        labels = members[keys[0]]
    elif not isinstance(labels, tuple | list):
        labels = inputs.to_arrays(labels)
    if isinstance(labels, dict):  # A DataFrame with one column of labels, or with one for each.
        return np.stack(list(labels.values()), 1)
    return densified(labels)
