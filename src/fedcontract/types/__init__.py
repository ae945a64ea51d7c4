"""The type algebra: tensors, structs, sequences, functions and placed values."""

from fedcontract.compat.missing import explain_missing
from fedcontract.types.algebra import (
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    to_type,
)

StructWithPythonType = StructType
tensorflow_to_type = to_type

__all__ = [
    "FederatedType",
    "FunctionType",
    "SequenceType",
    "StructType",
    "StructWithPythonType",
    "TensorType",
    "Type",
    "tensorflow_to_type",
    "to_type",
]

__getattr__ = explain_missing(__name__)
