"""The weighted mean of models, taken as they arrive."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.aggregation.models import (
    MEMORY_BYTES,
    Model,
    Store,
    is_same,
    spans,
    wide_dtype,
)
from fedcontract.flower.common.typing import NDArray
from fedcontract.flower.tensors import Tensor
from fedcontract.types.dtypes import is_real_number

# Models are added several at a time, which saves passes over the sums. These limit the wait.
_MOST_WAITING, _MOST_WAITING_BYTES = 8, 2**30
_LONG_INTEGERS = frozenset(map(np.dtype, (np.int64, np.uint64)))


def check_weight(weight: Any, name: str = "num_examples") -> float:
    """A weight as a float. Anything but a finite number that is not negative is refused."""
    number = weight if isinstance(weight, int) or not is_real_number(weight) else float(weight)
    if not (isinstance(number, int | float) and 0 <= number <= sys.float_info.max):
        raise UpdateRefused(f"{name} must be a number, 0 or more, but is {weight!r:.50}.")
    return float(number)


def unit_of(weight: float) -> float:
    """The next power of two. In that exact unit, weighted sums neither overflow nor vanish."""
    return math.ldexp(1, min(math.frexp(weight)[1], sys.float_info.max_exp - 1))


class RunningMean:
    """The weighted mean of models that have the same keys and shapes.

    The sums are in double precision. Those of a large model lie in a temporary file.
    """

    def __init__(self) -> None:
        self._weight = 0.0
        self._dtypes: dict[Any, np.dtype[Any]] = {}
        self._sums: list[tuple[Model, float]] = []
        self._waiting: list[tuple[Model, float]] = []
        # The 64-bit integers on which all models agree, such as a seed. A sum would round them.
        self._agreed: Model = {}

    def add(self, model: Model, weight: float) -> None:
        """Add a model that has been checked. One of weight 0 is ignored."""
        if not weight:
            return
        if self._waiting and _is_shared(model, self._waiting[-1][0]):
            self._waiting[-1] = model, self._waiting[-1][1] + weight
        else:
            if self._is_full():
                wide = {key: wide_dtype(x) for key, x in self._dtypes.items()}
                unit = unit_of(self._weight)
                self._sums, self._waiting = [(self._total(wide, unit), unit)], []
            self._waiting.append((model, weight))
        longs = {key: x for key, x in model.items() if x.dtype in _LONG_INTEGERS}
        self._note({key: tensor.dtype for key, tensor in model.items()}, weight, longs)

    def merge(self, other: RunningMean) -> None:
        """Add all the models of another running mean."""
        if other._weight:
            self._note(other._dtypes, other._weight, other._agreed)
        self._sums += other._sums
        self._waiting += other._waiting

    def result(self) -> Model | None:
        """The mean, in the dtypes of the models, or None if nothing has any weight.

        If all the models share their bytes, it is that model, whose bits say nothing of weights.
        """
        if not self._weight:
            return None
        if not self._sums and len(self._waiting) == 1:
            return self._waiting[0][0]
        # Weights whose sum overflows must not give a model of zeros.
        mean = self._total(self._dtypes, self._weight if np.isfinite(self._weight) else np.nan)
        return {**mean, **{k: x for k, x in self._agreed.items() if x.dtype == mean[k].dtype}}

    def _is_full(self) -> bool:
        files = [tensor.file for model, _ in self._waiting for tensor in model.values()]
        return (
            len(self._waiting) >= _MOST_WAITING
            or sum(map(len, files)) > _MOST_WAITING_BYTES
            or sum(len(file) for file in files if isinstance(file, bytes)) > MEMORY_BYTES
        )

    def _note(self, dtypes: Mapping[Any, np.dtype[Any]], weight: float, longs: Model) -> None:
        if self._weight:
            both = ((key, x) for key, x in self._agreed.items() if key in longs)
            longs = {key: x for key, x in both if is_same({key: x}, {key: longs[key]})}
        self._weight, self._agreed = self._weight + weight, longs
        if dtypes != self._dtypes:
            for key, dtype in dtypes.items():
                self._dtypes[key] = common_dtype(self._dtypes.get(key, dtype), dtype)

    def _total(self, dtypes: Mapping[Any, np.dtype[Any]], divisor: float) -> Model:
        terms, unit = self._sums + self._waiting, unit_of(self._weight)
        divisor /= unit
        first = terms[0][0]
        store = Store(sum(first[key].size * dtype.itemsize for key, dtype in dtypes.items()))

        def total(key: Any, wide: np.dtype[Any]) -> Iterator[NDArray]:
            tensors = [(model[key], weight / unit) for model, weight in terms]
            return (_sum(tensors, span, wide) / divisor for span in spans(first[key].size))

        with np.errstate(over="ignore", invalid="ignore"):
            return {
                key: store.tensor(first[key].shape, dtype, total(key, wide_dtype(dtype)))
                for key, dtype in dtypes.items()
            }


def common_dtype(*dtypes: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype of an aggregate of arrays that have these dtypes."""
    try:
        return functools.reduce(np.promote_types, dtypes, dtypes[0])
    except TypeError:  # NumPy cannot promote bfloat16 with float16, or with a wide integer.
        return functools.reduce(np.promote_types, dtypes, np.dtype(np.float32))


def _is_shared(first: Model, second: Model) -> bool:
    return all(tensor.file is second[key].file for key, tensor in first.items())


def _sum(terms: list[tuple[Tensor, float]], span: tuple[int, int], wide: np.dtype[Any]) -> NDArray:
    products = (np.multiply(x.block(*span), weight, dtype=wide) for x, weight in terms)
    total: NDArray = next(products)
    for product in products:
        total += product
    return total
