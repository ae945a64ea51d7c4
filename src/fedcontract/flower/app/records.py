"""The records that messages and node states hold: mappings that check what is put in them."""

from __future__ import annotations

import abc
import collections
import copy
from collections.abc import (
    ItemsView,
    Iterator,
    KeysView,
    Mapping,
    MutableMapping,
    Sequence,
    ValuesView,
)
from typing import Any, Self, TypeVar

import numpy as np
import numpy.typing as npt

from fedcontract.flower.app.array import Array, is_array
from fedcontract.types.dtypes import is_bfloat16

_Value = TypeVar("_Value")


class Record(MutableMapping[str, _Value]):
    """Values by name, in the order of insertion. A wrong name or value is a `TypeError`."""

    def __init__(self, source: Any = None, keep_input: bool = True, /, **entries: Any) -> None:
        self._data: dict[str, _Value] = {}
        if isinstance(source, Mapping) and not keep_input:
            for key in list(source):  # One at a time, so that a model is never held twice.
                self[key] = source[key]
                del source[key]  # type: ignore[attr-defined]
        elif source is not None:
            self.update(source)
        self.update(entries)

    @classmethod
    def unchecked(cls, entries: dict[str, Any]) -> Self:
        """A record that keeps its entries in this very dict, whatever they are."""
        record = cls.__new__(cls)
        record._data = entries
        return record

    @abc.abstractmethod
    def _checked(self, key: str, value: Any) -> _Value:
        """The value as it is stored."""

    def __setitem__(self, key: str, value: Any) -> None:
        if not isinstance(key, str):
            raise TypeError(
                f"Expected a str as a key of this {type(self).__name__} but got "
                f"{type(key).__name__} {key!r:.50}."
            )
        self._data[key] = self._checked(key, value)

    def __getitem__(self, key: str) -> _Value:
        return self._data[key]

    def __delitem__(self, key: str) -> None:
        del self._data[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._data)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._data)

    def __len__(self) -> int:
        return len(self._data)

    def __repr__(self) -> str:
        return repr(self._data)

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self}

    def __ior__(self, other: Mapping[str, Any]) -> Self:
        self.update(other)
        return self

    def keys(self) -> KeysView[str]:
        return self._data.keys()

    def values(self) -> ValuesView[_Value]:
        return self._data.values()

    def items(self) -> ItemsView[str, _Value]:
        return self._data.items()

    def setdefault(self, key: str, default: Any = None, /) -> Any:
        """The value under a key, which is first set to `default` if there is none."""
        if key not in self:
            self[key] = default
        return self[key]

    def copy(self) -> Self:
        """Another record with the same values."""
        return self.unchecked(dict(self._data))

    __copy__ = copy

    def _refusal(self, key: str, expected: str, found: str) -> TypeError:
        where = f"{type(self).__name__}[{key!r:.50}]"
        return TypeError(f"Expected {expected} at {where} but got {found}.")


class _Table(Record[_Value]):
    """A record of one of the three kinds."""

    def count_bytes(self) -> int:
        """The size of the keys and the values: 8 for a number, 1 for a bool, or else a length."""
        return sum(len(key) + _size(value) for key, value in self.items())


class _Scalars(_Table[Any]):
    """Holds values of the `_KINDS`, and lists whose items are all of one of those kinds."""

    _KINDS: tuple[str, ...]

    def _checked(self, key: str, value: Any) -> Any:
        items = value if isinstance(value, list) else [value]
        types = set(map(type, items))
        if any(issubclass(x, np.generic | Array) for x in types):
            items = [_plain(item) for item in items]
            # Any other list is kept as it is, so that what is appended to it later is there too.
            value, types = items if isinstance(value, list) else items[0], set(map(type, items))
        kinds = set(map(_kind, types))
        if len(kinds) > 1 or not kinds.issubset(self._KINDS):
            found = " and ".join(sorted(x.__name__ for x in types))
            expected = f"{', '.join(self._KINDS)}, or a list of one kind,"
            raise self._refusal(key, expected, f"a list of {found}" if items is value else found)
        return value


class MetricRecord(_Scalars):
    """Numbers and lists of them, by name. `keep_input=False` empties the dict that it is given.

    >>> MetricRecord({"loss": np.float32(0.5), "counts": [1, 2.5]})
    {'loss': 0.5, 'counts': [1, 2.5]}
    """

    _KINDS = ("a number",)

    def __init__(self, metric_dict: Any = None, keep_input: bool = True, **entries: Any) -> None:
        super().__init__(metric_dict, keep_input, **entries)


class ConfigRecord(_Scalars):
    """Numbers, bools, text, bytes, NumPy arrays and lists of one such kind, by name."""

    _KINDS = ("a number", "a bool", "a str", "bytes", "an array")

    def __init__(self, config_dict: Any = None, keep_input: bool = True, **entries: Any) -> None:
        super().__init__(config_dict, keep_input, **entries)


class ArrayRecord(_Table[Array]):
    """`Array`s by name, from a dict of arrays, a PyTorch `state_dict` or a list of arrays.

    A list's keys are "0", "1" and so on. `keep_input=False` empties the source as it goes.
    """

    def __init__(
        self,
        arrays: Mapping[str, Any] | Sequence[Any] | None = None,
        *,
        array_dict: Mapping[str, Any] | None = None,
        numpy_ndarrays: Sequence[Any] | None = None,
        torch_state_dict: Mapping[str, Any] | None = None,
        keep_input: bool = True,
    ) -> None:
        match [x for x in (arrays, array_dict, numpy_ndarrays, torch_state_dict) if x is not None]:
            case []:
                super().__init__()
            case [Mapping() as named]:
                super().__init__(named, keep_input)
            case [list() | tuple() | Iterator() | ValuesView() as listed]:
                super().__init__()
                for position, array in enumerate(listed):
                    self[str(position)] = array
                    if isinstance(listed, list) and not keep_input:
                        listed[position] = None
                if isinstance(listed, list) and not keep_input:
                    listed.clear()
            case sources:
                found = " and ".join(type(x).__name__ for x in sources)
                raise TypeError(f"Expected one list or one dict of arrays but got {found}.")
        # An Array can be changed, and that must not reach the record that it was taken from.
        self._data = {key: copy.copy(array) for key, array in self._data.items()}

    @classmethod
    def from_array_dict(cls, array_dict: Mapping[str, Any], *, keep_input: bool = True) -> Self:
        """A record of these arrays."""
        return cls(array_dict, keep_input=keep_input)

    @classmethod
    def from_numpy_ndarrays(cls, ndarrays: Sequence[Any], *, keep_input: bool = True) -> Self:
        """A record of these arrays, under the keys "0", "1" and so on."""
        return cls(list(ndarrays) if is_array(ndarrays) else ndarrays, keep_input=keep_input)

    @classmethod
    def from_torch_state_dict(
        cls, state_dict: Mapping[str, Any], *, keep_input: bool = True
    ) -> Self:
        """A record of a PyTorch module's tensors."""
        return cls(state_dict, keep_input=keep_input)

    def to_numpy_ndarrays(self, *, keep_input: bool = True) -> list[npt.NDArray[Any]]:
        """Copies of the arrays, in order. `keep_input=False` empties the record."""
        return [array for _, array in self._copies(keep_input)]

    def to_torch_state_dict(self, *, keep_input: bool = True) -> collections.OrderedDict[str, Any]:
        """The arrays as `load_state_dict` takes them: as copies, on the CPU."""
        return collections.OrderedDict((k, _to_torch(x)) for k, x in self._copies(keep_input))

    def _copies(self, keep_input: bool) -> Iterator[tuple[str, npt.NDArray[Any]]]:
        for key in list(self):
            yield key, self[key].numpy()
            if not keep_input:
                del self[key]

    def _checked(self, key: str, value: Any) -> Array:
        if isinstance(value, Array):
            return value
        if not is_array(value):
            expected = "an Array, a NumPy array or a PyTorch tensor"
            raise self._refusal(key, expected, type(value).__name__)
        return Array(value)


RECORD_KINDS: Mapping[str, type[Record[Any]]] = {
    kind.__name__: kind for kind in (ArrayRecord, ConfigRecord, MetricRecord)
}


class RecordDict(Record[Any]):
    """`ArrayRecord`s, `MetricRecord`s and `ConfigRecord`s, by name."""

    def __init__(self, records: Any = None, **entries: Any) -> None:
        super().__init__(records)
        for older_keyword in ("parameters_records", "metrics_records", "configs_records"):
            self.update(entries.pop(older_keyword, None) or {})
        self.update(entries)

    @property
    def array_records(self) -> Record[ArrayRecord]:
        """A view of the `ArrayRecord`s."""
        return _RecordsOfAKind(self, ArrayRecord)

    @property
    def metric_records(self) -> Record[MetricRecord]:
        """A view of the `MetricRecord`s."""
        return _RecordsOfAKind(self, MetricRecord)

    @property
    def config_records(self) -> Record[ConfigRecord]:
        """A view of the `ConfigRecord`s."""
        return _RecordsOfAKind(self, ConfigRecord)

    # Their names before Flower 1.17.
    parameters_records, metrics_records = array_records, metric_records
    configs_records = config_records

    def __repr__(self) -> str:
        return f"RecordDict({self._data!r})"

    def _checked(self, key: str, value: Any) -> Any:
        if not isinstance(value, _Table):
            expected = "an ArrayRecord, a MetricRecord or a ConfigRecord"
            raise self._refusal(key, expected, type(value).__name__)
        return value


class State(RecordDict):
    """A node's records. An entry may also be a plain dict, a scalar, an array or a list."""

    @classmethod
    def sharing(cls, entries: Mapping[str, Any]) -> State:
        """A state whose changes show in the `RecordDict` or the dict that it is given."""
        if isinstance(entries, State):
            return entries
        if not isinstance(entries, RecordDict | dict):
            raise TypeError(f"Expected a RecordDict as the state but got {type(entries).__name__}.")
        return cls.unchecked(entries._data if isinstance(entries, RecordDict) else entries)

    def _checked(self, key: str, value: Any) -> Any:
        return value


class _RecordsOfAKind(Record[Any]):
    """The records of one kind in a `RecordDict`."""

    def __init__(self, owner: RecordDict, kind: type) -> None:
        self._owner, self._kind = owner, kind

    @property
    def _data(self) -> dict[str, Any]:  # type: ignore[override]
        return {name: x for name, x in self._owner.items() if isinstance(x, self._kind)}

    def __setitem__(self, key: str, value: Any) -> None:
        self._owner[key] = self._checked(key, value)

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        del self._owner[key]

    def copy(self) -> Any:
        return dict(self)

    __copy__ = copy

    def _checked(self, key: str, value: Any) -> Any:
        if not isinstance(value, self._kind):
            raise TypeError(f"Expected a {self._kind.__name__} but got {type(value).__name__}.")
        return value


# A bool is an int too, so it comes first.
_KIND_NAMES: Mapping[Any, str] = {
    bool: "a bool",
    int | float: "a number",
    str: "a str",
    bytes: "bytes",
    np.ndarray: "an array",
}


def _kind(of: type) -> str | None:
    return next((name for types, name in _KIND_NAMES.items() if issubclass(of, types)), None)


def _plain(value: Any) -> Any:
    if isinstance(value, Array):
        return value.numpy()
    return value.item() if isinstance(value, np.generic) else value


def _to_torch(array: npt.NDArray[Any]) -> Any:
    # `fedcontract.torch.tensors` would import ml_dtypes, which delays every worker's first round.
    import torch

    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _size(value: Any) -> int:
    match value:
        case Array():
            return len(value.blob)
        case np.ndarray():
            return value.nbytes
        case list() | tuple():
            return sum(map(_size, value))
        case str() | bytes():
            return len(value)
    return 1 if isinstance(value, bool) else 8
