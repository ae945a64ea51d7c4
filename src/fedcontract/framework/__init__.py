"""For those who inspect, save or run computations themselves."""

from fedcontract.compat.missing import explain_missing
from fedcontract.compiler.machine import Machine
from fedcontract.compiler.plan import ClientStage, Plan
from fedcontract.compiler.profiling import Profile
from fedcontract.executors.compiling import CompilingExecutor
from fedcontract.executors.context import ExecutionContext, set_default_executor
from fedcontract.executors.interface import Executor, ExecutorValue, Invocation, UnsupportedError
from fedcontract.executors.local import LocalExecutor
from fedcontract.executors.reference import ReferenceExecutor
from fedcontract.executors.stages import StageResult, StageWork
from fedcontract.framework.stages import CompiledComputation, ParsingResult, compile, parse
from fedcontract.fusion.backend import Backend, register_backend
from fedcontract.fusion.driver import Fuser, NotFusableError
from fedcontract.fusion.loop import Chunk, ClientLoop
from fedcontract.ir.failures import ClientError, ComputationError
from fedcontract.ir.files import FormatError
from fedcontract.ir.leaves import Leaf
from fedcontract.tracing.computation import deserialize_computation, serialize_computation
from fedcontract.tracing.context import set_default_context, use_context
from fedcontract.tracing.signatures import Definition
from fedcontract.types.parts import PerClient, in_containers, part_types

__all__ = [
    "Backend",
    "Chunk",
    "ClientError",
    "ClientLoop",
    "ClientStage",
    "CompiledComputation",
    "CompilingExecutor",
    "ComputationError",
    "Definition",
    "ExecutionContext",
    "Executor",
    "ExecutorValue",
    "FormatError",
    "Fuser",
    "Invocation",
    "Leaf",
    "LocalExecutor",
    "Machine",
    "NotFusableError",
    "ParsingResult",
    "PerClient",
    "Plan",
    "Profile",
    "ReferenceExecutor",
    "StageResult",
    "StageWork",
    "UnsupportedError",
    "compile",
    "deserialize_computation",
    "in_containers",
    "parse",
    "part_types",
    "register_backend",
    "serialize_computation",
    "set_default_context",
    "set_default_executor",
    "use_context",
]

__getattr__ = explain_missing(__name__)
