"""How the parts of a batch pair up with a Keras model's inputs, outputs and losses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from fedcontract.types import containers


def as_keras(structure: Any, like: Any = None) -> Any:
    """The same tensors in containers that Keras knows, with named ones arranged as in `like`.

    Keras pairs the members of two mappings by position, sorting a `dict` but not an `OrderedDict`.
    """
    fields = containers.fields_of(structure)
    if fields is None:
        return None if structure is None else tf.convert_to_tensor(structure)
    named = {name: member for name, member in fields if name is not None}
    if isinstance(like, Mapping) and set(like) == set(named):
        members = [as_keras(named[name], like[name]) for name in like]
        return containers.build(type(like), list(like), members)
    container = containers.container_of(structure)
    if container is None or not issubclass(container, tuple | list):
        container = dict if named else tuple
    names = [name for name, _ in fields]
    return containers.build(container, names, [as_keras(member) for _, member in fields])


def symbolic_ends(model: keras.Model) -> tuple[Any, Any]:
    """The inputs and outputs of a model that starts from `keras.Input`, or else two Nones."""
    graph = model._functional if isinstance(model, keras.Sequential) else model
    return (graph.input, graph.output) if isinstance(graph, keras.Function) else (None, None)


def output_names(model: keras.Model, outputs: Any) -> list[str]:
    """The name of each output, in the order of `keras.tree.flatten`."""
    if isinstance(outputs, Mapping):
        return [str(path[0]) for path, _ in keras.tree.flatten_with_path(outputs)]
    positions = range(len(keras.tree.flatten(outputs)))
    return list(getattr(model, "output_names", None) or map(str, positions))


def by_output(model: keras.Model, outputs: Any, given: Any) -> list[Any]:
    """The loss or the label of each output, or None where it is absent or cannot be paired."""
    names = output_names(model, outputs)
    if isinstance(given, Mapping):
        members = [given.get(name) for name in names]
    elif isinstance(given, list | tuple):
        members = list(given) if len(given) == len(names) else [None] * len(names)
    else:
        members = [given] * len(names)
    return [None if keras.tree.is_nested(member) else member for member in members]
