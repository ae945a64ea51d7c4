"""What to say when a program asks for a name of TensorFlow Federated that is not offered here."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

_LOCAL = "use backends.native.set_local_execution_context"
_OWN_MODEL = "write the Keras model, and take its data from simulation.datasets"
_DATASETS = "pass the clients' datasets, or give the ClientData to simulation.train"
_OWN_DATA = "use SqlClientData for a SQLite file, or from_table or partition for other data"
_INSTEAD = {
    "type_at_clients": "use FederatedType(member, CLIENTS)",
    "type_at_server": "use FederatedType(member, SERVER)",
    "types.type_at_clients": "use FederatedType(member, CLIENTS)",
    "types.type_at_server": "use FederatedType(member, SERVER)",
    "types.type_to_tf_tensor_specs": "use tf.TensorSpec(t.shape, t.dtype) for each tensor type",
    "types.type_from_tensors": "use to_type(tf.nest.map_structure(tf.TensorSpec.from_tensor, x))",
    "types.at_clients": "use FederatedType(member, CLIENTS)",
    "types.at_server": "use FederatedType(member, SERVER)",
    "logger": 'use logging.getLogger("fedcontract")',
    "NamedTupleType": "use StructType",
    "FederatedValue": "use Value",
    "federated_average": "use federated_mean",
    "federated_secure_select": "use federated_select, which keeps the keys on the clients",
    "federated_secure_modular_sum": "use federated_secure_sum, then take the remainder",
    "check_returns_type": "use type_signature.result.is_equivalent_to",
    "to_value": "use federated_value to place a constant; an unplaced one needs no conversion",
    "utils": "use templates.IterativeProcess and the aggregators package",
    "program": "use simulation.train, which runs rounds and keeps checkpoints and logs",
    "test": "use the assertions of the testing package",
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
    "learning.metrics.NumExamplesCounter": "leave it out; num_examples is always counted",
    "learning.metrics.NumBatchesCounter": "leave it out; num_batches is always counted",
    "learning.metrics.create_keras_metric_finalizer": "use the metric's stateless_result",
    "learning.models.weights_type_from_model": (
        "use tf_computation(lambda: ModelWeights.from_model(model_fn())).type_signature.result"
    ),
    "learning.models.model_from_functional": "give the FunctionalModel to the algorithm as it is",
    "learning.models.save": "use ModelWeights.assign_weights_to, and save the Keras model",
    "learning.LoopImplementation": "leave loop_implementation out; the executor chooses the loop",
    "learning.ddp_secure_aggregator": "use dp_aggregator(..., secure=True), whose noise is central",
    "learning.entropy_compression_aggregator": "use compression_aggregator",
    "learning.add_debug_measurements": "pass report_client_updates=True to the algorithm",
    "learning.programs": "use simulation.train",
    "learning.algorithms.build_personalization_eval_computation": (
        "use build_personalized_fed_avg, and build_fed_eval with local_layers"
    ),
    "aggregators.HadamardTransformFactory": "use EncodedSumFactory, without a rotation",
    "aggregators.federated_sample": "use federated_collect",
    "aggregators.secure_quantized_sum": "use SecureSumFactory",
    "aggregators.add_measurements": "wrap the factory in one of your own that measures",
    "structure.update_struct": "use attrs.evolve, a named tuple's _replace or a dict's |",
    "structure.from_container": "use the container as it is, or Struct(to_elements(container))",
    "structure.to_odict": "use collections.OrderedDict(to_elements(struct))",
    "structure.iter_elements": "use to_elements",
    "structure.name_list": "use to_elements",
    "learning.algorithms.build_fed_recon": "use build_personalized_fed_avg",
    "learning.algorithms.build_weighted_fed_avg_with_optimizer_schedule": (
        "give the optimizer a function of the round number as its learning_rate"
    ),
    "learning.build_personalization_eval": "use learning.algorithms.build_personalized_fed_avg",
    "simulation.baselines": _OWN_MODEL,
    "simulation.models": _OWN_MODEL,
    "simulation.compose_dataset_computation_with_computation": _DATASETS,
    "simulation.compose_dataset_computation_with_iterative_process": _DATASETS,
    "simulation.compose_dataset_computation_with_learning_process": _DATASETS,
    "simulation.datasets.celeba": _OWN_DATA,
    "simulation.datasets.gldv2": _OWN_DATA,
    "simulation.datasets.stackoverflow": _OWN_DATA,
    "simulation.FromTensorSlicesClientData": "use simulation.datasets.TestClientData",
}


def explain_missing(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`, which says what to use in place of a name that it lacks."""

    def missing(name: str) -> NoReturn:
        advice = _INSTEAD.get(f"{module}.{name}".removeprefix("fedcontract."))
        raise AttributeError(
            f"module {module!r} has no attribute {name!r}" + (f": {advice}." if advice else "")
        )

    return missing
