"""Running a stage's whole cohort on one device, and saying which device a plan runs on."""

from __future__ import annotations

from fedcontract.compiler.plan import Plan
from fedcontract.executors.stages import StageResult, StageWork
from fedcontract.fusion.backend import backend_of


def run_vectorized(work: StageWork, vectorize: bool | None) -> StageResult | None:
    """Run all clients at once if their backend can: by default, only on an accelerator."""
    if vectorize is False or len(kinds := work.stage.step.leaf_kinds) != 1:
        return None
    backend = backend_of(*kinds)
    if (vectorizer := backend.vectorizer()) is None:
        return None
    is_wanted = vectorize or backend.device_name() not in ("CPU", None)
    return work.run_fused([vectorizer]) if is_wanted else None


def device_of(plan: Plan) -> str:
    """Where this process runs the clients' leaves, as far as their backends say."""
    kinds = sorted({kind for stage in plan.stages for kind in stage.step.leaf_kinds})
    names = [backend_of(kind).device_name() for kind in kinds]
    return " and ".join(dict.fromkeys(filter(None, names))) or "CPU"
