"""PyTorch as a kind of leaf. Each method imports what it needs, and PyTorch with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fedcontract.compiler.plan import ClientStage
from fedcontract.extras import require
from fedcontract.fusion.backend import Backend
from fedcontract.fusion.driver import Fuser
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf
from fedcontract.tracing.signatures import Definition
from fedcontract.types.algebra import FunctionType, SequenceType
from fedcontract.types.parts import Elements
from fedcontract.types.pytorch import is_torch, is_torch_tensor


class TorchBackend(Backend):
    """Stores a function as a graph of ATen ops."""

    kind = "torch"

    def load(self, name: str, type_signature: FunctionType, payload: bytes) -> Leaf:
        require("torch", "torch")
        from fedcontract.torch.leaf import TorchLeaf

        return TorchLeaf(name, type_signature, payload)

    def trace(self, definition: Definition) -> Leaf:
        require("torch", "torch")
        from fedcontract.torch.tracer import trace_torch

        return trace_torch(definition)

    def computation(self, *args: Any) -> Any:
        require("torch", "torch")  # A function with no declared types is traced at its first call.
        return super().computation(*args)

    def fusers(self, stage: ClientStage) -> Sequence[Fuser]:
        from fedcontract.torch.fused.stage import TorchFuser

        return [TorchFuser()]

    def vectorizer(self) -> Fuser:
        from fedcontract.torch.vectorize.stage import TorchVectorizer

        return TorchVectorizer()

    def divide_threads(self, chunks: int) -> Callable[[], None]:
        from fedcontract.torch import threads

        return threads.divide(chunks)

    def device_name(self) -> str:
        from fedcontract.torch import devices

        return devices.device_name()

    def adopt(self, value: Any, expected: SequenceType, where: str) -> Elements | None:
        if not is_torch(value, "DataLoader", "Dataset"):
            return None
        from fedcontract.torch import datasets

        return datasets.adopt(value, expected, where)

    def is_tensor(self, value: Any) -> bool:
        return is_torch_tensor(value)

    def arithmetic(self, op: Arithmetic, *operands: Any) -> Any:
        from fedcontract.torch import arithmetic

        return arithmetic.apply(op, *operands)
