"""The records that servers and clients share, and the conversions of parameters."""

from fedcontract.flower.common.context import (
    ArrayRecord,
    ConfigRecord,
    Context,
    MetricRecord,
    RecordDict,
)
from fedcontract.flower.common.logger import log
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
ConfigsRecord, MetricsRecord, RecordSet = ConfigRecord, MetricRecord, RecordDict

__all__ = [
    "GRPC_MAX_MESSAGE_LENGTH",
    "ArrayRecord",
    "Code",
    "Config",
    "ConfigRecord",
    "ConfigsRecord",
    "Context",
    "DisconnectRes",
    "EvaluateIns",
    "EvaluateRes",
    "FitIns",
    "FitRes",
    "GetParametersIns",
    "GetParametersRes",
    "GetPropertiesIns",
    "GetPropertiesRes",
    "MetricRecord",
    "Metrics",
    "MetricsAggregationFn",
    "MetricsRecord",
    "NDArray",
    "NDArrays",
    "Parameters",
    "Properties",
    "ReconnectIns",
    "RecordDict",
    "RecordSet",
    "Scalar",
    "Status",
    "bytes_to_ndarray",
    "log",
    "ndarray_to_bytes",
    "ndarrays_to_parameters",
    "parameters_to_ndarrays",
]

__getattr__ = explain_missing(__name__)
