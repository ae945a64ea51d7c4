"""One array of a model, as the bytes in which it travels."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from fedcontract.flower.app.constant import SType
from fedcontract.flower.blobs import Blob
from fedcontract.flower.tensors import Tensor
from fedcontract.types.pytorch import is_torch_tensor

_FIELDS = ("dtype", "shape", "stype", "data")
_name_of = functools.lru_cache(maxsize=64)(str)  # NumPy takes longer than a small array's copy.


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    """Made from a NumPy array, from a PyTorch tensor, or from `dtype, shape, stype, data`.

    Two are equal if those four are. Otherwise it behaves like the NumPy array in its bytes.

    >>> array = Array(np.arange(3.0))
    >>> array.dtype, array.shape, array.numpy(), array * 2
    ('float64', (3,), array([0., 1., 2.]), array([0., 2., 4.]))
    """

    dtype: str
    shape: tuple[int, ...]
    stype: str
    blob: Blob
    _parsed: tuple[Blob, Tensor] | None = None

    def __init__(self, *args: Any, ndarray: Any = None, torch_tensor: Any = None, **fields: Any):
        named = [fields.pop(x) for x in _FIELDS[len(args) :] if x in fields]
        given = [*args, *named, *(x for x in (ndarray, torch_tensor) if x is not None)]
        match given:
            case [value] if not (fields or named) and is_array(value):
                self._hold(Tensor.of(value))
            case [str(dtype), [*shape], str(stype), data] if (
                not fields and isinstance(data, Blob) and _are_integers(shape)
            ):
                self.dtype, self.shape = dtype, tuple(map(int, shape))
                self.stype, self.blob = stype, data
            case _:
                found = ", ".join([*(type(x).__name__ for x in given), *(f"{x}=" for x in fields)])
                raise TypeError(
                    "An Array is made from a NumPy array, a PyTorch tensor, or (dtype: str, "
                    f"shape: tuple of ints, stype: str, data: bytes), but got ({found})."
                )

    @classmethod
    def from_numpy_ndarray(cls, ndarray: npt.NDArray[Any]) -> Array:
        """A copy of a NumPy array."""
        return cls(ndarray)

    @classmethod
    def from_torch_tensor(cls, tensor: Any) -> Array:
        """A copy of a PyTorch tensor, which may be on any device."""
        return cls(tensor)

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> Array:
        """An array that shares the tensor's bytes, which may lie in a file."""
        array = cls.__new__(cls)
        array._hold(tensor)
        return array

    @property
    def data(self) -> bytes:
        """The bytes. For NumPy's `stype`, they are a `.npy` file."""
        return bytes(self.blob)

    @data.setter
    def data(self, data: bytes) -> None:
        self.blob = data

    @property
    def tensor(self) -> Tensor:
        """What the bytes hold, whatever `dtype` and `shape` claim. It reads only their header."""
        if self.stype != SType.NUMPY:
            raise TypeError(f"Expected the stype {SType.NUMPY!r} but got {self.stype!r:.50}.")
        if self._parsed is None or self._parsed[0] is not self.blob:
            self._parsed = self.blob, Tensor.in_file(self.blob)
        return self._parsed[1]

    def numpy(self) -> npt.NDArray[Any]:
        """A new NumPy array, which may be written to."""
        return self.tensor.numpy()

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Array):
            labels = [(x.dtype, tuple(x.shape), x.stype, len(x.blob)) for x in (self, other)]
            return labels[0] == labels[1] and (self.blob is other.blob or self.data == other.data)
        if isinstance(other, np.ndarray | numbers.Number):
            return self._view() == other
        return NotImplemented

    def __ne__(self, other: object) -> Any:
        if (equal := self.__eq__(other)) is NotImplemented:
            return NotImplemented
        return not equal if isinstance(equal, bool) else ~equal

    def __repr__(self) -> str:
        labels = f"dtype={self.dtype!r}, shape={self.shape}, stype={self.stype!r}"
        return f"Array({labels}, data=<{len(self.blob)} bytes>)"

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if not (shape := self.tensor.shape):
            raise TypeError("An Array with no axes has no length.")
        return shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._view())

    def __float__(self) -> float:
        return float(self._view())

    def __int__(self) -> int:
        return int(self._view())

    def __format__(self, spec: str) -> str:
        return format(self._view(), spec) if spec else repr(self)

    def __getitem__(self, index: Any) -> Any:
        return self._view()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        changed = self.numpy()
        changed[index] = value
        self._hold(Tensor.of(changed))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name) or name in _FIELDS:
            raise AttributeError(f"'Array' object has no attribute {name!r}")
        try:
            return getattr(self._view(), name)
        except (TypeError, ValueError) as error:
            raise AttributeError(f"This Array has no attribute {name!r}. {error}") from None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        return np.asarray(self._view() if copy is False else self.numpy(), dtype)

    # Without the next two, `torch.tensor(array)` would read it as a list, one number at a time.

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return np.empty(0).__dlpack_device__()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        operands = (x._view() if isinstance(x, Array) else x for x in inputs)
        match options.get("out"):
            case (Array() as target,):  # As in `array += 1`.
                options["out"] = (target.numpy(),)
                target._hold(Tensor.of(getattr(ufunc, method)(*operands, **options)))
                return target
            case (*targets,) if any(isinstance(x, Array) for x in targets):
                return NotImplemented
        return getattr(ufunc, method)(*operands, **options)

    def _hold(self, tensor: Tensor) -> None:
        self.dtype, self.shape, self.stype = _name_of(tensor.dtype), tensor.shape, SType.NUMPY
        self.blob, self._parsed = tensor.file, (tensor.file, tensor)

    def _view(self) -> npt.NDArray[Any]:
        # It is read-only, so that a write to it is an error and is not silently lost.
        tensor = self.tensor
        return tensor.block(0, tensor.size).reshape(tensor.shape)


def is_array(value: Any) -> bool:
    """Whether a value is a NumPy array or scalar, or a PyTorch tensor."""
    return isinstance(value, np.ndarray | np.generic) or is_torch_tensor(value)


def _are_integers(shape: Sequence[Any]) -> bool:
    return all(isinstance(n, int | np.integer) for n in shape)
