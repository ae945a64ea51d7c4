"""What a client is told about itself, and the state that it keeps between calls."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedcontract.flower.common.typing import Config, NDArrays
from fedcontract.types.pytorch import from_tensor


class ConfigRecord(dict[str, Any]):
    """Scalars, arrays and lists of them, by name."""


class MetricRecord(dict[str, Any]):
    """Numbers and lists of them, by name."""


class ArrayRecord(dict[str, Any]):
    """NumPy arrays by name, copied from a list, a dict or a PyTorch `state_dict`."""

    def __init__(self, arrays: Mapping[str, Any] | NDArrays = ()) -> None:  # type: ignore[assignment]
        named = arrays.items() if isinstance(arrays, Mapping) else enumerate(arrays)
        super().__init__((str(name), np.array(from_tensor(x))) for name, x in named)

    def to_numpy_ndarrays(self) -> NDArrays:
        """Copies of the arrays, in order."""
        return [np.array(array) for array in self.values()]

    def to_torch_state_dict(self) -> collections.OrderedDict[str, Any]:
        """The arrays as `load_state_dict` takes them: as copies, on the CPU."""
        from fedcontract.torch.tensors import CPU, to_tensor

        copies = ((name, to_tensor(np.array(x), CPU)) for name, x in self.items())
        return collections.OrderedDict(copies)


class RecordDict(dict[str, Any]):
    """Records by name. An entry may also be a plain dict, a scalar, an array or a list."""

    @property
    def config_records(self) -> MutableMapping[str, Any]:
        """A view of the `ConfigRecord`s."""
        return _RecordsOfAKind(self, ConfigRecord)

    @property
    def metric_records(self) -> MutableMapping[str, Any]:
        """A view of the `MetricRecord`s."""
        return _RecordsOfAKind(self, MetricRecord)

    @property
    def array_records(self) -> MutableMapping[str, Any]:
        """A view of the `ArrayRecord`s."""
        return _RecordsOfAKind(self, ArrayRecord)

    # Their names before Flower 1.17.
    configs_records, metrics_records = config_records, metric_records


@dataclass
class Context:
    """The argument of a `client_fn` or a `server_fn`. Only `state` outlasts a client's call."""

    run_id: int = 0
    node_id: int = 0
    node_config: Config = field(default_factory=dict)
    state: RecordDict = field(default_factory=RecordDict)
    run_config: Config = field(default_factory=dict)


class _RecordsOfAKind(MutableMapping[str, Any]):
    def __init__(self, records: RecordDict, kind: type) -> None:
        self._records, self._kind = records, kind

    def __getitem__(self, name: str) -> Any:
        if not isinstance(self._records[name], self._kind):
            raise KeyError(name)
        return self._records[name]

    def __setitem__(self, name: str, record: Any) -> None:
        if not isinstance(record, self._kind):
            raise TypeError(f"Expected a {self._kind.__name__} but got {type(record).__name__}.")
        self._records[name] = record

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        del self._records[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name, record in self._records.items() if isinstance(record, self._kind))

    def __len__(self) -> int:
        return sum(1 for _ in self)
