"""Where Flower had its records before it had the package `app`, with their older names."""

from fedcontract.flower.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

# Their names before Flower 1.17.
ConfigsRecord, MetricsRecord = ConfigRecord, MetricRecord
ParametersRecord, RecordSet = ArrayRecord, RecordDict
array_from_numpy = Array.from_numpy_ndarray

__all__ = [
    "Array",
    "ArrayRecord",
    "ConfigRecord",
    "ConfigsRecord",
    "MetricRecord",
    "MetricsRecord",
    "ParametersRecord",
    "RecordDict",
    "RecordSet",
    "array_from_numpy",
]
