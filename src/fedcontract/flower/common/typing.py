"""The records that a server and its clients exchange. As in Flower, they are dataclasses."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import numpy.typing as npt

from fedcontract.flower.app import ConfigRecordValues as ConfigRecordValues
from fedcontract.flower.app import MetricRecordValues as MetricRecordValues
from fedcontract.flower.app import UserConfig as UserConfig
from fedcontract.flower.app import UserConfigValue as UserConfigValue
from fedcontract.flower.blobs import Blob

NDArray = npt.NDArray[Any]
NDArrayFloat = npt.NDArray[np.float64]
NDArrayInt = npt.NDArray[np.int_]
NDArrays = list[NDArray]
Scalar = bool | bytes | float | int | str
# A value is a Scalar, an array, or a list of values.
Config = dict[str, Any]
Metrics = dict[str, Any]
Properties = dict[str, Any]
MetricsAggregationFn = Callable[[list[tuple[int, Metrics]]], Metrics]


class Code(enum.Enum):
    """The outcome of a call: OK, or that the client lacks the method."""

    OK = 0
    GET_PROPERTIES_NOT_IMPLEMENTED = 1
    GET_PARAMETERS_NOT_IMPLEMENTED = 2
    FIT_NOT_IMPLEMENTED = 3
    EVALUATE_NOT_IMPLEMENTED = 4


@dataclass
class Status:
    """How a call ended."""

    code: Code
    message: str


@dataclass
class Parameters:
    """A model as byte strings, and a label that says how to read them."""

    tensors: list[bytes]
    tensor_type: str

    @classmethod
    def of_blobs(cls, blobs: Sequence[Blob], tensor_type: str) -> Self:
        """A model that stays in its temporary files, if it has any, until `tensors` is read."""
        parameters = cls.__new__(cls)
        name = "tensors" if all(isinstance(blob, bytes) for blob in blobs) else "_unread"
        vars(parameters).update({name: list(blobs), "tensor_type": tensor_type})
        return parameters

    @property
    def blobs(self) -> Sequence[Blob]:
        """The tensors, without reading any that lie in a file."""
        is_unread = "_unread" in vars(self) and "tensors" not in vars(self)
        blobs: Sequence[Blob] = vars(self)["_unread"] if is_unread else self.tensors
        return blobs

    if not TYPE_CHECKING:  # A checker would take every misspelt attribute for a real one.

        def __getattr__(self, name):
            if name == "tensors" and "_unread" in vars(self):
                self.tensors = list(map(bytes, self._unread))
                vars(self).pop("_unread", None)
            return object.__getattribute__(self, name)


@dataclass
class GetPropertiesIns:
    """Asks a client for its properties."""

    config: Config


@dataclass
class GetPropertiesRes:
    """The properties that a client reports about itself."""

    status: Status
    properties: Properties


@dataclass
class GetParametersIns:
    """Asks a client for its model."""

    config: Config


@dataclass
class GetParametersRes:
    """A client's model."""

    status: Status
    parameters: Parameters


@dataclass
class FitIns:
    """Asks a client to train a model."""

    parameters: Parameters
    config: Config


@dataclass
class FitRes:
    """A trained model, and the number of examples that it saw."""

    status: Status
    parameters: Parameters
    num_examples: int
    metrics: Metrics


@dataclass
class EvaluateIns:
    """Asks a client to evaluate a model."""

    parameters: Parameters
    config: Config


@dataclass
class EvaluateRes:
    """A model's mean loss over so many examples."""

    status: Status
    loss: float
    num_examples: int
    metrics: Metrics


@dataclass
class ReconnectIns:
    """Tells a client to leave, and after how many seconds to come back, if at all."""

    seconds: int | None


@dataclass
class DisconnectRes:
    """Why a client has left."""

    reason: str
