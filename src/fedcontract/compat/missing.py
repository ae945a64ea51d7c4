"""What to say when a program asks for a name of TensorFlow Federated that is not offered here."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

_LOCAL = "use backends.native.set_local_execution_context"
_INSTEAD = {
    "type_at_clients": "use FederatedType(member, CLIENTS)",
    "type_at_server": "use FederatedType(member, SERVER)",
    "types.at_clients": "use FederatedType(member, CLIENTS)",
    "types.at_server": "use FederatedType(member, SERVER)",
    "NamedTupleType": "use StructType",
    "FederatedValue": "use Value",
    "federated_average": "use federated_mean",
    "federated_secure_select": "use federated_select, which keeps the keys on the clients",
    "federated_secure_modular_sum": "use federated_secure_sum, then take the remainder",
    "check_returns_type": "use type_signature.result.is_equivalent_to",
    "to_value": "use federated_value to place a constant; an unplaced one needs no conversion",
    "utils": "use templates.IterativeProcess and the aggregators package",
    "program": "use simulation.train, which runs rounds and keeps checkpoints and logs",
    "test": "use type_signature.is_equivalent_to and backends.reference.set_reference_context",
    "analytics": "use federated_sum or federated_aggregate, as examples/analytics.py does",
    "backends.test": f"{_LOCAL}, which also runs secure sums",
    "backends.mapreduce": "use framework.compile, whose plan has the stages of a round",
    "backends.xla": _LOCAL,
    "backends.native.set_local_python_execution_context": _LOCAL,
    "backends.native.set_async_local_cpp_execution_context": f"{_LOCAL} with asyncio.to_thread",
    "backends.native.create_async_local_cpp_execution_context": f"{_LOCAL} with asyncio.to_thread",
    "framework.local_executor_factory": "use framework.LocalExecutor",
    "framework.create_local_executor": "use framework.LocalExecutor",
    "framework.EagerTFExecutor": "use framework.ReferenceExecutor",
    "framework.SyncExecutionContext": "use framework.ExecutionContext",
    "framework.AsyncExecutionContext": "use framework.ExecutionContext with asyncio.to_thread",
    "framework.get_context_stack": "use framework.use_context or framework.set_default_context",
    "learning.build_federated_sgd_process": "use learning.algorithms.build_fed_sgd",
    "learning.from_compiled_keras_model": "use learning.models.from_keras_model",
    "learning.assign_weights_to_keras_model": "use ModelWeights.assign_weights_to",
    "learning.state_with_new_model_weights": "use the process's set_model_weights",
    "learning.framework": "use learning.templates.compose_learning_process",
    "learning.reconstruction": "use learning.algorithms.build_personalized_fed_avg",
    "learning.metrics": "give Keras metrics to the model; they are summed and then finalized",
    "learning.algorithms.build_fed_recon": "use build_personalized_fed_avg",
    "learning.algorithms.build_weighted_fed_avg_with_optimizer_schedule": (
        "give the optimizer a function of the round number as its learning_rate"
    ),
}


def explain_missing(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`, which says what to use in place of a name that it lacks."""

    def missing(name: str) -> NoReturn:
        advice = _INSTEAD.get(f"{module}.{name}".removeprefix("fedcontract."))
        raise AttributeError(
            f"module {module!r} has no attribute {name!r}" + (f": {advice}." if advice else "")
        )

    return missing
