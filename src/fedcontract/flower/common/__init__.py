"""The records that servers and clients share, and the conversions of parameters."""

from fedcontract.flower.app import (
    DEFAULT_TTL,
    Array,
    ArrayRecord,
    ConfigRecord,
    ConfigRecordValues,
    Context,
    Error,
    Message,
    Metadata,
    MetricRecord,
    MetricRecordValues,
    RecordDict,
)
from fedcontract.flower.app.constant import MessageType, MessageTypeLegacy
from fedcontract.flower.common import config, constant, logger, recorddict_compat
from fedcontract.flower.common.logger import configure, log
from fedcontract.flower.common.parameter import (
    bytes_to_ndarray,
    ndarray_to_bytes,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from fedcontract.flower.common.typing import (
    Code,
    Config,
    DisconnectRes,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    GetParametersIns,
    GetParametersRes,
    GetPropertiesIns,
    GetPropertiesRes,
    Metrics,
    MetricsAggregationFn,
    NDArray,
    NDArrayFloat,
    NDArrayInt,
    NDArrays,
    Parameters,
    Properties,
    ReconnectIns,
    Scalar,
    Status,
)
from fedcontract.flower.missing import explain_missing

GRPC_MAX_MESSAGE_LENGTH = 2**31 - 1
# Their names before Flower 1.17.
ConfigsRecord, MetricsRecord = ConfigRecord, MetricRecord
ParametersRecord, RecordSet = ArrayRecord, RecordDict
array_from_numpy = Array.from_numpy_ndarray

__all__ = [
    "DEFAULT_TTL",
    "GRPC_MAX_MESSAGE_LENGTH",
    "Array",
    "ArrayRecord",
    "Code",
    "Config",
    "ConfigRecord",
    "ConfigRecordValues",
    "ConfigsRecord",
    "Context",
    "DisconnectRes",
    "Error",
    "EvaluateIns",
    "EvaluateRes",
    "FitIns",
    "FitRes",
    "GetParametersIns",
    "GetParametersRes",
    "GetPropertiesIns",
    "GetPropertiesRes",
    "Message",
    "MessageType",
    "MessageTypeLegacy",
    "Metadata",
    "MetricRecord",
    "MetricRecordValues",
    "Metrics",
    "MetricsAggregationFn",
    "MetricsRecord",
    "NDArray",
    "NDArrayFloat",
    "NDArrayInt",
    "NDArrays",
    "Parameters",
    "ParametersRecord",
    "Properties",
    "ReconnectIns",
    "RecordDict",
    "RecordSet",
    "Scalar",
    "Status",
    "array_from_numpy",
    "bytes_to_ndarray",
    "config",
    "configure",
    "constant",
    "log",
    "logger",
    "ndarray_to_bytes",
    "ndarrays_to_parameters",
    "parameters_to_ndarrays",
    "recorddict_compat",
]

__getattr__ = explain_missing(__name__)
