"""The type of a batch, and how a batch is handed to a module and its loss."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from fedcontract.learning.models.tensorflow.interfaces import split_batch
from fedcontract.types import containers
from fedcontract.types.algebra import TensorType, Type, to_type
from fedcontract.types.source import type_error

_LABELS = ("labels", "label", "y")
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32)


def batch_type_of(input_spec: Any, module: nn.Module) -> Type:
    """The type that a spec stands for, or that of an example batch with any number of rows."""
    if not all(isinstance(x, torch.Tensor | np.ndarray) for x in containers.flatten(input_spec)):
        return to_type(input_spec)
    is_wide = any(x.dtype == torch.float64 for x in module.parameters())

    def type_of(example: Any) -> TensorType:
        # float64 is NumPy's default, so it does not say that the module wants it.
        is_default = isinstance(example, np.ndarray) and example.dtype == np.float64
        dtype = np.float32 if is_default and not is_wide else example.dtype
        return TensorType(dtype, [None, *example.shape[1:]] if example.ndim else [])

    return to_type(containers.map_structure(type_of, input_spec))


def output_and_labels(module: nn.Module, batch: Any) -> tuple[Any, Any]:
    """Call a module on a batch's inputs. The labels are None if the batch has none."""
    if isinstance(batch, Mapping) and "x" not in batch:
        x, y = _split_keywords(module, batch)
    else:
        x, y, rest = split_batch(batch)
        if rest is not None or len(containers.fields_of(batch) or ()) > 2:
            raise type_error(
                "A batch has the inputs and the labels, but input_spec has more than two fields.",
                "Group them, as in ((x1, x2), y) or (x, (y, weight)).",
            )
        y = containers.map_structure(_widened, y)
    if isinstance(x, Mapping) and _takes(module, **x):
        return module(**x), y
    if isinstance(x, tuple | list) and _takes(module, *x):
        return module(*x), y
    if _takes(module, x):
        return module(x), y
    given = list(x) if isinstance(x, Mapping) else f"{len(containers.fields_of(x) or [x])} of them"
    parameters = list(inspect.signature(module.forward).parameters)
    raise type_error(
        f"{type(module).__name__}.forward takes {parameters}, but input_spec has {given}.",
        "The members of a tuple are passed by position, and those of a dict by name.",
    )


def count_examples(first: torch.Tensor, y: Any) -> Any:
    """The rows of the labels, since those of the inputs may be steps, words or a graph's nodes.

    Of several labels, those with more rows describe an example's parts, as boxes do an image's.
    """
    sizes = [x.shape[0] for x in containers.flatten(y) if x is not None and x.ndim]
    unknown = [size for size in sizes if not isinstance(size, int)]
    return functools.reduce(torch.sym_min, unknown or sizes or [first.shape[0]])


def _split_keywords(module: nn.Module, batch: Mapping[str, Any]) -> tuple[Any, Any]:
    """The inputs and labels of a batch as `transformers` has them, all in one mapping."""
    name = next((name for name in _LABELS if name in batch), None)
    if name is None:
        return batch, None
    x, y = dict(batch), containers.map_structure(_widened, batch[name])
    parameters = inspect.signature(module.forward).parameters.values()
    if any(name == each.name or each.kind is each.VAR_KEYWORD for each in parameters):
        return x | {name: y}, y
    del x[name]
    return (x if _takes(module, **x) or len(x) > 1 else next(iter(x.values()), x)), y


def _takes(module: nn.Module, /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _widened(labels: Any) -> Any:
    """PyTorch's losses take class indices only as int64."""
    return labels.long() if labels is not None and labels.dtype in _NARROW_INTEGERS else labels
