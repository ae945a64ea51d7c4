"""The records and messages that a `ServerApp` and its `ClientApp`s exchange."""

from fedcontract.flower.app.array import Array
from fedcontract.flower.app.constant import DEFAULT_TTL, MessageType
from fedcontract.flower.app.context import Context
from fedcontract.flower.app.error import Error
from fedcontract.flower.app.message import Message
from fedcontract.flower.app.metadata import Metadata
from fedcontract.flower.app.records import ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from fedcontract.flower.app.typing import (
    ConfigRecordValues,
    ConfigScalar,
    ConfigScalarList,
    MetricRecordValues,
    MetricScalar,
    MetricScalarList,
    UserConfig,
    UserConfigValue,
)

__all__ = [
    "DEFAULT_TTL",
    "Array",
    "ArrayRecord",
    "ConfigRecord",
    "ConfigRecordValues",
    "ConfigScalar",
    "ConfigScalarList",
    "Context",
    "Error",
    "Message",
    "MessageType",
    "Metadata",
    "MetricRecord",
    "MetricRecordValues",
    "MetricScalar",
    "MetricScalarList",
    "RecordDict",
    "UserConfig",
    "UserConfigValue",
]
