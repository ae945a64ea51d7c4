"""TensorFlow as a kind of leaf. Each method imports what it needs, and TensorFlow with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fedcontract.compiler.plan import ClientStage
from fedcontract.fusion.backend import Backend
from fedcontract.fusion.driver import Fuser
from fedcontract.ir import forks
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf
from fedcontract.tracing.signatures import Definition
from fedcontract.tracing.value import is_tensor
from fedcontract.types.algebra import FunctionType, SequenceType
from fedcontract.types.parts import Elements


class TensorFlowBackend(Backend):
    """Stores a function as a GraphDef, and fuses a stage into one graph or XLA program."""

    kind = "tensorflow"

    def load(self, name: str, type_signature: FunctionType, payload: bytes) -> Leaf:
        from fedcontract.tensorflow.leaf import TensorFlowLeaf

        return TensorFlowLeaf(name, type_signature, payload)

    def trace(self, definition: Definition) -> Leaf:
        from fedcontract.tensorflow.tracer import trace_tensorflow

        return trace_tensorflow(definition)

    def fusers(self, stage: ClientStage) -> Sequence[Fuser]:
        from fedcontract.tensorflow.fused.stage import GraphFuser
        from fedcontract.tensorflow.xla.stage import XlaFuser

        has_batches = any(isinstance(slot.type, SequenceType) for slot in stage.inputs)
        return [XlaFuser(), GraphFuser()] if has_batches else [GraphFuser()]

    def device_name(self) -> str:
        from fedcontract.tensorflow import devices

        return devices.device_name()

    def share_cores(self) -> None:
        from fedcontract.tensorflow import devices

        devices.share_cores()

    def adopt(self, value: Any, expected: SequenceType, where: str) -> Elements | None:
        if not hasattr(value, "element_spec"):
            return None
        forks.check_runtime(self.kind)
        from fedcontract.tensorflow.data import datasets

        return datasets.adopt(value, expected, where)

    def is_tensor(self, value: Any) -> bool:
        return is_tensor(value)

    def arithmetic(self, op: Arithmetic, *operands: Any) -> Any:
        from fedcontract.tensorflow import arithmetic

        return arithmetic.apply(op, *operands)
