"""Typed federated computation: one contract for tests, simulations and real federations."""

import importlib as _importlib
import importlib.util as _importlib_util
import typing as _typing

from fedcontract import (
    aggregators,
    arrays,
    backends,
    display,
    framework,
    jax,
    learning,
    simulation,
    structure,
    templates,
    tensorflow,
    torch,
    types,
    version,
)
from fedcontract.compat.missing import explain_missing
from fedcontract.data.schema import Schema
from fedcontract.python.decorator import python_computation
from fedcontract.tensorflow import computation as tf_computation
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import (
    federated_aggregate,
    federated_apply,
    federated_broadcast,
    federated_client_seeds,
    federated_collect,
    federated_eval,
    federated_map,
    federated_max,
    federated_mean,
    federated_min,
    federated_noise,
    federated_reduce,
    federated_secret_seeds,
    federated_secure_sum,
    federated_secure_sum_bitwidth,
    federated_select,
    federated_sum,
    federated_value,
    federated_which,
    federated_zip,
    local_seed,
    sequence_length,
    sequence_map,
    sequence_range,
    sequence_record_sum,
    sequence_reduce,
    sequence_stack,
    sequence_sum,
)
from fedcontract.tracing.value import Value
from fedcontract.types import (
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    StructWithPythonType,
    TensorType,
    Type,
    to_type,
)
from fedcontract.types.algebra import CLIENTS, SERVER
from fedcontract.version import __version__

if _typing.TYPE_CHECKING:
    from fedcontract import analytics, audit, deploy, flower, testing

__all__ = [
    "CLIENTS",
    "SERVER",
    "Computation",
    "FederatedType",
    "FunctionType",
    "Schema",
    "SequenceType",
    "StructType",
    "StructWithPythonType",
    "TensorType",
    "Type",
    "Value",
    "__version__",
    "aggregators",
    "analytics",
    "arrays",
    "audit",
    "backends",
    "deploy",
    "display",
    "federated_aggregate",
    "federated_apply",
    "federated_broadcast",
    "federated_client_seeds",
    "federated_collect",
    "federated_computation",
    "federated_eval",
    "federated_map",
    "federated_max",
    "federated_mean",
    "federated_min",
    "federated_noise",
    "federated_reduce",
    "federated_secret_seeds",
    "federated_secure_sum",
    "federated_secure_sum_bitwidth",
    "federated_select",
    "federated_sum",
    "federated_value",
    "federated_which",
    "federated_zip",
    "flower",
    "framework",
    "jax",
    "learning",
    "local_seed",
    "python_computation",
    "sequence_length",
    "sequence_map",
    "sequence_range",
    "sequence_record_sum",
    "sequence_reduce",
    "sequence_stack",
    "sequence_sum",
    "simulation",
    "structure",
    "templates",
    "tensorflow",
    "testing",
    "tf_computation",
    "to_type",
    "torch",
    "types",
    "version",
]

# Without its extra, either would make `import *` raise.
if _importlib_util.find_spec("cryptography") is None:
    __all__.remove("deploy")
if _importlib_util.find_spec("pandas") is None:
    __all__.remove("analytics")

_LAZY = ("analytics", "audit", "deploy", "flower", "testing")


def __getattr__(name: str) -> object:
    if name in _LAZY:
        return _importlib.import_module(f"{__name__}.{name}")
    return explain_missing(__name__)(name)


backends.native.set_local_execution_context()
