"""Running a stage's whole cohort on one device, and saying which device a plan runs on."""

from __future__ import annotations

from fedcontract.compiler.plan import Plan
from fedcontract.executors.stages import StageResult, StageWork, run_fused
from fedcontract.ir.leaves import kind_module


def run_vectorized(work: StageWork, vectorize: bool | None) -> StageResult | None:
    """A stage of JAX leaves with `vmap`, by default on an accelerator alone. None if it is not."""
    if work.stage.step.leaf_kinds != {"jax"}:
        return None
    if not (kind_module("jax", "devices").is_accelerator() if vectorize is None else vectorize):
        return None
    return run_fused(work, vectorize=True)


def device_of(plan: Plan) -> str:
    """Where this process runs the clients' leaves. A Python leaf chooses for itself."""
    kinds = sorted({kind for stage in plan.stages for kind in stage.step.leaf_kinds} - {"python"})
    names = [kind_module(kind, "devices").device_name() for kind in kinds]
    return " and ".join(dict.fromkeys(names)) or "CPU"
