"""JAX as a kind of leaf. Each method imports what it needs, and JAX with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fedcontract.compiler.plan import ClientStage
from fedcontract.extras import require
from fedcontract.fusion.backend import Backend
from fedcontract.fusion.driver import Fuser
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf
from fedcontract.tracing.signatures import Definition
from fedcontract.types.algebra import FunctionType


class JaxBackend(Backend):
    """Stores a function as StableHLO, and fuses a stage into one program, with `vmap` or not."""

    kind = "jax"

    def load(self, name: str, type_signature: FunctionType, payload: bytes) -> Leaf:
        require("jax", "jax")
        from fedcontract.jax.leaf import JaxLeaf

        return JaxLeaf(name, type_signature, payload)

    def trace(self, definition: Definition) -> Leaf:
        require("jax", "jax")
        from fedcontract.jax.tracer import trace_jax

        return trace_jax(definition)

    def computation(self, *args: Any) -> Any:
        require("jax", "jax")  # A function with no declared types is traced only when it is called.
        return super().computation(*args)

    def fusers(self, stage: ClientStage) -> Sequence[Fuser]:
        from fedcontract.jax.vectorize.stage import JaxFuser

        return [JaxFuser(vectorize=False)]

    def vectorizer(self) -> Fuser:
        from fedcontract.jax.vectorize.stage import JaxFuser

        return JaxFuser(vectorize=True)

    def device_name(self) -> str:
        from fedcontract.jax import devices

        return devices.device_name()

    def is_tensor(self, value: Any) -> bool:
        return hasattr(value, "to_concrete_value")  # Only a tracer has this. NumPy does the rest.

    def arithmetic(self, op: Arithmetic, *operands: Any) -> Any:
        from fedcontract.jax import arithmetic

        return arithmetic.apply(op, *operands)
