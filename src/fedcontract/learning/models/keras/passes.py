"""A Keras model as a `LocalModel`: pure functions, in which tensors stand for its variables."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fedcontract.learning.models import examples, normalization
from fedcontract.learning.models.keras import checks, compiling, counting, state
from fedcontract.learning.models.keras.model import KerasModel
from fedcontract.learning.models.keras.naming import weight_names
from fedcontract.learning.models.keras.settings import settings_of
from fedcontract.learning.models.local import BatchResult, LocalModel
from fedcontract.learning.models.tensorflow import passes
from fedcontract.learning.models.tensorflow.interfaces import split_batch
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.tensorflow import computation
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.value import unpacked
from fedcontract.types import containers
from fedcontract.types.parts import in_containers, part_types
from fedcontract.types.source import explain, type_error
from fedcontract.types.values import infer_type


def from_keras(wrapper: KerasModel) -> LocalModel:
    """The computations of a Keras model."""
    model, metrics = wrapper.keras_model, wrapper.own_metrics()
    variables = ModelWeights.from_model(model)
    counters = list({id(x): x for metric in metrics.values() for x in metric.variables}.values())
    # The states of RNNs go from batch to batch with the totals, but are not reported with them.
    recurrent = state.recurrent_states(model)
    carried = [*counters, *recurrent]
    changing: dict[bool, tuple[int, ...]] = {}

    def run(weights: Any, totals: Any, batch: Any, seed: Any, differentiate: Any) -> BatchResult:
        training = differentiate is not None
        # A variable that is left out would be copied into the graph, and made anew at each step.
        mapping = [(x, tf.zeros(x.shape, x.dtype)) for x in model.metrics_variables]
        starts = [*map(counting.value_before, counters, totals), *totals[len(counters) :]]
        owners, tensors = map(containers.flatten, [(variables, carried), (weights, starts)])
        scope = state.SeededScope([*mapping, *zip(owners, tensors, strict=True)], seed)
        watched, before = containers.map_structure(scope.get_current_value, variables)
        with tf.GradientTape() as tape, scope, normalization.current_statistics(model):
            tape.watch(watched)
            output, loss = wrapper.run(batch, training)
        check_additive(metrics, scope)
        _check_unassigned(variables.trainable, watched, scope)
        renewed = [counting.total_after(x, totals[at], scope) for at, x in enumerate(counters)]
        renewed += [tf.ensure_shape(scope.get_current_value(x), x.shape) for x in recurrent]
        after = [scope.get_current_value(x) for x in variables.non_trainable]
        changing[training] = tuple(at for at, value in enumerate(after) if value is not before[at])
        return passes.batch_result(loss, output.num_examples, renewed)._replace(
            gradients=differentiate(tape, output.loss, watched) if training else (),
            state=[tf.ensure_shape(after[at], before[at].shape) for at in changing[training]],
        )

    def report(totals: Any) -> Any:
        return unpacked(totals)[: len(counters)]

    def finalize(totals: Any) -> Any:
        results: dict[str, Any] = collections.OrderedDict()
        with keras.StatelessScope(list(zip(counters, totals, strict=True))):
            for name, metric in metrics.items():
                result = metric.result()
                parts = result if isinstance(result, Mapping) else {name: result}
                results.update(keras.tree.map_structure(tf.convert_to_tensor, parts))
        return results

    totals = [np.zeros(x.shape, counting.dtype_of(x)) for x in counters]
    first = [*totals, *passes.values_of(recurrent)]
    trainable = passes.lent_values([x.value for x in variables.trainable])
    weights = ModelWeights(trainable, passes.values_of(variables.non_trainable))
    loss_scale = compiling.loss_scale(model)
    fields = passes.traced_passes(run, weights, first, wrapper.batch_type, loss_scale)
    trace_example_gradient = fields.pop("example_gradient")

    def example_gradient() -> Any:
        _check_for_examples(wrapper, [variables.non_trainable[at] for at in changing[True]])
        return trace_example_gradient()

    return LocalModel(
        **fields,
        example_gradient=example_gradient,
        report=federated_computation(report, infer_type(first)) if first[len(totals) :] else None,
        finalize=computation(finalize, infer_type(totals)),
        changing=changing[True],
        changing_in_evaluation=changing[False],
        statistics={at: variables.non_trainable[at].name for at in changing[True]},
        constrain=_projection(variables.trainable),
        settings=settings_of(model),
        layers=_layer_names(model, variables),
        weight_names=weight_names(model),
        cannot_train=checks.why_not_trained(variables.trainable),
        cannot_evaluate=_why_not_evaluated(model),
    )


def _check_for_examples(wrapper: KerasModel, written: list[keras.Variable]) -> None:
    """Refuse what would mean something else in a batch of one. Training changes the `written`."""
    model, batch = wrapper.keras_model, wrapper.batch_type
    for layer in state.layers_in(model):
        is_batch_norm = isinstance(layer, keras.layers.BatchNormalization)
        if is_batch_norm and any(x is layer.moving_mean for x in written):
            examples.refuse_layer(layer, layer.name)
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            examples.refuse_layer(layer, layer.name, "Give it stateful=False.")
    has_weights = split_batch(in_containers(batch, part_types(batch)))[2] is not None
    for loss in keras.tree.flatten(model.loss) if has_weights else ():
        if getattr(loss, "reduction", None) == "mean_with_sample_weight":
            examples.refuse_weighted_mean(loss.name, "sum_over_batch_size")


def _why_not_evaluated(model: keras.Model) -> str:
    if not checks.overrides(model, "test_step"):
        return ""
    return explain(
        f"{type(model).__name__} overrides test_step, which a federated evaluation does not call.",
        "Move what it computes to compute_loss and compute_metrics.",
    )


def check_additive(metrics: Mapping[str, keras.Metric], scope: keras.StatelessScope) -> None:
    """Refuse a metric, just updated in a scope, whose variables cannot be added over clients."""
    for name, metric in metrics.items():
        if any(
            scope.get_current_value(x).op.type in ("Maximum", "Minimum") for x in metric.variables
        ):
            raise type_error(
                f"The metric {name!r} keeps a maximum or a minimum, "
                "but the variables of clients' metrics are added up.",
                "Keep only sums and counts in it.",
            )


def _check_unassigned(variables: list[Any], values: list[Any], scope: state.SeededScope) -> None:
    for variable, value in zip(variables, values, strict=True):
        if scope.get_current_value(variable) is not value:
            raise type_error(
                f"The model changes its trainable weight {variable.path} when it is called, "
                "as SpectralNormalization does. Only the optimizer may.",
                "Give the weight a constraint, or compute with a changed copy of it.",
            )
    if stray := state.stray_state(scope):
        raise type_error(
            f"The model changes {stray} when it is called, but does not list it as a weight, "
            "so the change would be lost after each batch.",
            "Make it with add_weight(..., trainable=False).",
        )


def _projection(variables: list[keras.Variable]) -> Computation | None:
    def constrain(trainable: Any) -> list[Any]:
        pairs = zip(variables, trainable, strict=True)
        return [x if owner.constraint is None else owner.constraint(x) for owner, x in pairs]

    if all(variable.constraint is None for variable in variables):
        return None
    projection: Computation = computation(constrain, infer_type(passes.values_of(variables)))
    return projection


def _layer_names(model: keras.Model, variables: ModelWeights) -> ModelWeights:
    names: dict[int, set[str]] = collections.defaultdict(set)
    for layer in state.layers_in(model):
        for weight in layer.weights:
            names[id(weight)] |= {layer.name, type(layer).__name__}
    return ModelWeights(*([frozenset(names[id(x)]) for x in kind] for kind in variables))
