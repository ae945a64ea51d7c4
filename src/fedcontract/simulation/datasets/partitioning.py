"""Splitting one data set among simulated clients."""

from __future__ import annotations

import functools
import inspect
import operator
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedcontract.simulation.batching import row_count, to_columns
from fedcontract.simulation.datasets.client_data import ClientData
from fedcontract.simulation.datasets.in_memory import ArrayClientData
from fedcontract.simulation.datasets.schemes import NEED_LABELS, SCHEMES
from fedcontract.types import containers
from fedcontract.types.parts import Array
from fedcontract.types.source import explain, type_error

_LABEL_NAMES = ("y", "label", "labels", "target")


def partition(
    arrays: Any,
    num_clients: int,
    scheme: str = "iid",
    *,
    seed: int = 0,
    labels: Any = None,
    batched: bool | None = None,
    **options: Any,
) -> ClientData:
    """Deal each example to exactly one of `num_clients` clients, named "0", "1" and so on.

    `arrays` is an array, a tuple or dict of them, a `tf.data.Dataset` or a folder of images.
    `scheme` is "iid", "uneven" (`sigma`), "dirichlet" (`alpha`), "shards" (`shards_per_client`)
    or "labels" (`labels_per_client`). `labels` is a key, a position or an array, for data in which
    they are not second in a tuple, or named y, label, labels or target.

    >>> data = partition((np.arange(6.0), np.arange(6) % 2), 2, "labels", labels_per_client=1)
    >>> sorted(data.arrays_for_client(client)[1].tolist() for client in data.client_ids)
    [[0, 0, 0], [1, 1, 1]]
    """
    if scheme not in SCHEMES:
        raise ValueError(explain(f"There is no scheme {scheme!r}.", f"Choose from {[*SCHEMES]}."))
    if operator.index(num_clients) < 1:
        raise ValueError(explain(f"num_clients is {num_clients}, but it must be at least 1."))
    known = inspect.getfullargspec(SCHEMES[scheme]).kwonlyargs
    others = {name: options.pop(name) for name in list(options) if name not in known}
    is_folder = isinstance(arrays, str | os.PathLike)
    if others and not is_folder:
        raise type_error(f"The scheme {scheme!r} has the options {known}, but got {[*others]}.")
    deal = functools.partial(_deal, num_clients, SCHEMES[scheme], options, seed, labels)
    if not is_folder and not hasattr(arrays, "element_spec"):
        return deal(to_columns(arrays))

    from fedcontract.simulation.datasets import image_folders, tf_datasets

    if not isinstance(labels, str | int | None):
        problem = "An array of labels cannot be matched with a dataset, whose order may change."
        raise type_error(problem, "Pass their key or position in an element.")
    dataset = image_folders.open_folder(arrays, others) if is_folder else arrays
    if not hasattr(dataset, "file_paths"):
        return deal(tf_datasets.to_arrays(dataset, batched))
    files, load = image_folders.files_and_loader(dataset)
    return image_folders.ImageClientData(deal(files), load)


def _deal(
    num_clients: int,
    scheme: Callable[..., Array],
    options: Mapping[str, Any],
    seed: int,
    labels: Any,
    arrays: Any,
) -> ArrayClientData:
    count = row_count(arrays)
    if count < num_clients:
        raise ValueError(explain(f"{count} examples are too few for {num_clients} clients."))
    classes = _classes(_labels(arrays, labels), count) if scheme in NEED_LABELS else np.zeros(count)
    owners = scheme(classes, num_clients, np.random.default_rng(seed), **options)
    offsets = np.r_[0, np.cumsum(np.bincount(owners, minlength=num_clients))]
    ids = [str(client) for client in range(num_clients)]
    return ArrayClientData(ids, arrays, offsets, np.argsort(owners, kind="stable"))


def _labels(arrays: Any, labels: Any) -> Any:
    if not isinstance(labels, str | int | None):
        return labels
    fields = containers.fields_of(arrays) or []
    members = {index if name is None else name: x for index, (name, x) in enumerate(fields)}
    keys = [key for key in ((1, *_LABEL_NAMES) if labels is None else [labels]) if key in members]
    if len(keys) != 1 or containers.fields_of(members[keys[0]]) is not None:
        problem = f"The scheme needs one array of labels, and the data has the parts {[*members]}."
        raise ValueError(explain(problem, "Pass labels: one of those, or an array."))
    return members[keys[0]]


def _classes(labels: Any, count: int) -> Array:
    """One class for each example, from labels that may be in a column or one-hot."""
    classes = np.asarray(labels)
    if classes.shape == (count, 1):
        classes = classes[:, 0]
    elif classes.ndim == 2 and np.isin(classes, (0, 1)).all() and (classes.sum(1) == 1).all():
        classes = classes.argmax(1)
    if classes.shape != (count,):
        problem = f"The labels have the shape {classes.shape}, for {count} examples."
        raise ValueError(explain(problem, "Pass labels, with one class for each example."))
    if classes.dtype.kind == "f" and len(odd := classes[classes != np.round(classes)]):
        problem = f"The scheme needs classes, but one label is {odd[0]}."
        raise ValueError(explain(problem, "Pass labels, with the values put into bins."))
    return classes
