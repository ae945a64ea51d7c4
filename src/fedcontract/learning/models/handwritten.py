"""Models that are written by hand, as `LocalModel`s."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from tensorflow.python.framework.auto_control_deps_utils import get_read_write_resource_inputs

from fedcontract.learning.models.keras import checks, state
from fedcontract.learning.models.keras.functional import KerasFunctions
from fedcontract.learning.models.local import BatchResult, LocalModel
from fedcontract.learning.models.tensorflow import passes
from fedcontract.learning.models.tensorflow.interfaces import (
    BatchOutput,
    FunctionalModel,
    split_batch,
)
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.learning.optimizers.loss_scale import LossScale
from fedcontract.tensorflow import computation
from fedcontract.tensorflow.stored import generators
from fedcontract.tracing import draws
from fedcontract.types import containers
from fedcontract.types.algebra import to_type
from fedcontract.types.source import type_error
from fedcontract.types.values import infer_type


class _Instance(NamedTuple):
    """What one call of `model_fn` made."""

    model: Any
    weights: ModelWeights
    totals: list[tf.Variable]
    seeds: list[tf.Variable]


def from_variables(model_fn: Callable[[], Any]) -> LocalModel:
    """The computations of a `VariableModel`, or of any object with the same members."""
    example = _instantiate(model_fn)
    state.make_global_seed()
    finalizers: dict[str, Any] = getattr(example.model, "metric_finalizers", dict)()
    written: dict[bool, dict[int, str]] = {}  # In training and in evaluation.

    def restored(totals: Any) -> _Instance:
        instance = _instantiate(model_fn)
        for variable, total in zip(instance.totals, totals, strict=True):
            variable.assign(total)
        return instance

    def run(weights: Any, totals: Any, batch: Any, seed: Any, differentiate: Any) -> BatchResult:
        model, variables, counters, seeds = restored(totals)
        weights.assign_weights_to(model)
        state.reseed(seeds, seed)
        draws.watch()
        graph = tf.compat.v1.get_default_graph()
        start = len(graph.get_operations())
        with tf.GradientTape() as tape:
            tape.watch(variables.trainable)
            output = model.forward_pass(batch, training=differentiate is not None)
        changed = _written(variables.non_trainable, graph.get_operations()[start:])
        written[differentiate is not None] = changed
        if getattr(output, "loss", None) is None:
            raise type_error(
                f"{type(model).__name__}.forward_pass gives no loss.",
                "Return learning.models.BatchOutput(loss, predictions, num_examples).",
            )
        count = getattr(output, "num_examples", None)
        count = passes.count_examples(batch) if count is None else count
        result = passes.batch_result(output.loss, count, counters)
        gradients = differentiate(tape, output.loss, variables.trainable) if differentiate else ()
        renewed = [variables.non_trainable[at] for at in changed]
        return result._replace(gradients=gradients, state=renewed)

    def report(totals: Any) -> Any:
        model = restored(totals).model
        older = getattr(model, "report_local_outputs", collections.OrderedDict)
        return getattr(model, "report_local_unfinalized_metrics", older)()

    def finalize(reports: Any) -> Any:
        return collections.OrderedDict(
            (name, finalizers[name](total) if name in finalizers else total)
            for name, total in containers.to_elements(reports)
            # A sum of the clients' mean losses would mean nothing; the loss is counted outside.
            if name is not None and (name != "loss" or name in finalizers)
        )

    weights, totals = passes.values_of((example.weights, example.totals))
    reporter = computation(report, infer_type(totals))
    batch_type = to_type(example.model.input_spec)
    fields = passes.traced_passes(run, weights, totals, batch_type, LossScale())
    return LocalModel(
        **fields,
        report=reporter,
        finalize=computation(finalize, reporter.type_signature.result),
        aggregate=getattr(example.model, "federated_output_computation", None),
        changing=tuple(written[True]),
        changing_in_evaluation=tuple(written[False]),
        statistics=written[True],
        cannot_train=checks.why_not_trained(ModelWeights.from_model(example.model).trainable),
    )


def _written(variables: list[tf.Variable], ops: list[tf.Operation]) -> dict[int, str]:
    """The names of the variables that the ops write to, also inside functions, by position."""
    handles = {id(x) for op in ops for x in get_read_write_resource_inputs(op)[1]}
    return {at: x.name for at, x in enumerate(variables) if id(x.handle) in handles}


def _instantiate(model_fn: Callable[[], Any]) -> _Instance:
    made: list[tf.Variable] = []

    def record(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        made.append(create(**options))
        return made[-1]

    with tf.variable_creator_scope(record):
        model = model_fn()
    for member in ("input_spec", "trainable_variables"):
        if not hasattr(model, member):
            raise type_error(f"{type(model).__name__} has no {member}.", "Every model needs one.")
    weights = ModelWeights(*map(_tf_variables, ModelWeights.from_model(model)))
    seeds = list(filter(state.is_seed, made))
    # What is not declared, such as the state of an RNN, would otherwise start afresh at each batch.
    totals = _tf_variables(getattr(model, "local_variables", ()))
    renewed = list(filter(generators.holds_state, made))
    known = set(map(id, containers.flatten([weights, renewed, totals])))
    return _Instance(model, weights, totals + [x for x in made if id(x) not in known], seeds)


def _tf_variables(variables: Any) -> list[tf.Variable]:
    return [x.value if isinstance(x, keras.Variable) else x for x in containers.flatten(variables)]


def from_functions(model: FunctionalModel) -> LocalModel:
    """The computations of a `FunctionalModel`."""

    def run(weights: Any, totals: Any, batch: Any, seed: Any, differentiate: Any) -> BatchResult:
        x, labels, sample_weight = split_batch(batch)
        with tf.GradientTape() as tape:
            tape.watch(weights.trainable)
            predictions = model.predict_on_batch(weights, x, differentiate is not None)
            loss = model.loss(predictions, labels, sample_weight)
        output = BatchOutput(loss, predictions, passes.count_examples(x))
        totals = model.update_metrics_state(totals, labels, output, sample_weight)
        result = passes.batch_result(loss, output.num_examples, totals)
        if differentiate is None:
            return result
        return result._replace(gradients=differentiate(tape, loss, weights.trainable))

    weights = passes.values_of(ModelWeights(*map(list, model.initial_weights)))
    totals = passes.values_of(model.initialize_metrics_state())
    loss_scale = model.loss_scale if isinstance(model, KerasFunctions) else LossScale()
    return LocalModel(
        **passes.traced_passes(run, weights, totals, to_type(model.input_spec), loss_scale),
        finalize=computation(lambda summed: model.finalize_metrics(summed), infer_type(totals)),
        weight_names=model.weight_names if isinstance(model, KerasFunctions) else None,
    )
