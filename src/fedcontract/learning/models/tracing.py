"""Each kind of TensorFlow model as a `LocalModel`."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.random.seed_generator import global_seed_generator

from fedcontract import arrays
from fedcontract.learning.models.interfaces import (
    BatchOutput,
    FunctionalModel,
    VariableModel,
    split_batch,
)
from fedcontract.learning.models.keras_model import KerasModel
from fedcontract.learning.models.local import BatchResult, LocalModel
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.tensorflow import computation
from fedcontract.tensorflow.specs import spec_of
from fedcontract.types import containers
from fedcontract.types.algebra import Type, to_type
from fedcontract.types.source import explain, type_error
from fedcontract.types.values import infer_type, to_array


def local_model(model_fn: Any) -> LocalModel:
    """The computations of a `FunctionalModel`, or of the model that a function returns."""
    if isinstance(model_fn, FunctionalModel):
        return _from_functions(model_fn)
    if isinstance(model_fn, keras.Model | VariableModel) or not callable(model_fn):
        raise type_error(
            f"Expected a function that returns a model but got {type(model_fn).__name__}.",
            "Pass the function that builds the model, without calling it.",
        )
    model, another = model_fn(), model_fn()
    if getattr(model, "keras_model", model) is getattr(another, "keras_model", another):
        problem = "model_fn returned the same model twice."
        way_out = (
            "Build a new model in each call. To start from given weights, use set_model_weights."
        )
        raise ValueError(explain(problem, way_out))
    if isinstance(model, keras.Model):
        model = KerasModel(model, None, None, None, None)
    if isinstance(model, KerasModel):
        return _from_keras(model)
    if not isinstance(model, VariableModel):
        raise type_error(
            f"model_fn returned {type(model).__name__}.",
            "Return a Keras model, from_keras_model(...) or a learning.models.VariableModel.",
        )
    return _from_variables(model_fn, model)


def _values(structure: Any) -> Any:
    def value(x: Any) -> Any:
        x = x.numpy() if hasattr(x, "numpy") else x
        return np.array(to_array(x, arrays.type_of(x)))

    return containers.map_structure(value, structure)


def _passes(
    run: Callable[..., BatchResult], weights: ModelWeights, totals: Any, batch_type: Type
) -> dict[str, Any]:
    """The fields of a `LocalModel` that follow from `run(weights, totals, batch, seed, training)`."""
    types = infer_type(weights), infer_type(totals), batch_type, np.int64

    def train(weights: Any, totals: Any, batch: Any, seed: Any) -> BatchResult:
        return run(weights, totals, batch, seed, True)

    def evaluate(weights: Any, totals: Any, batch: Any, seed: Any) -> BatchResult:
        return run(weights, totals, batch, seed, False)

    return {
        "initial_weights": weights,
        "batch_type": batch_type,
        "zero_totals": totals,
        "train": computation(train, *types),
        "evaluate": computation(evaluate, *types),
    }


def _gradients(tape: tf.GradientTape, loss: tf.Tensor, weights: Sequence[Any]) -> list[tf.Tensor]:
    gradients = tape.gradient(loss, list(weights))
    if weights and all(gradient is None for gradient in gradients):
        raise ValueError(explain("The loss depends on none of the model's trainable weights."))
    return [
        tf.zeros_like(weight) if gradient is None else tf.ensure_shape(gradient, weight.shape)
        for weight, gradient in zip(weights, gradients, strict=True)
    ]


def _result(output: BatchOutput, batch: Any, totals: Any) -> BatchResult:
    count = output.num_examples
    if count is None:
        count = tf.shape(containers.flatten(batch)[0])[0]
    loss = tf.reduce_mean(tf.cast(output.loss, tf.float32))
    return BatchResult(loss, tf.ensure_shape(tf.cast(count, tf.int64), []), totals)


def _from_keras(wrapper: KerasModel) -> LocalModel:
    model = wrapper.keras_model
    # Some metrics make their variables on first use. Tracing makes them, and runs nothing.
    tf.function(wrapper.forward_pass, autograph=False).get_concrete_function(
        wrapper.batch_like(spec_of)
    )
    variables, metrics = ModelWeights.from_model(model), wrapper.metric_variables()
    known = set(map(id, [*variables.non_trainable, *model.metrics_variables]))
    generators = [x for x in model.non_trainable_variables if id(x) not in known]
    generators.append(global_seed_generator().state)
    changing: list[int] = []

    def run(weights: Any, totals: Any, batch: Any, seed: Any, training: bool) -> BatchResult:
        seeds = [
            tf.cast(tf.stack([arrays.mix_seed(seed, index) % 2**31, 0]), generator.dtype)
            for index, generator in enumerate(generators)
        ]
        owners = [*containers.flatten(variables), *metrics, *generators]
        # A variable that is left out would be copied into the graph, and made anew at each step.
        mapping = [(x, tf.zeros(x.shape, x.dtype)) for x in model.metrics_variables]
        mapping += zip(owners, containers.flatten([weights, totals, seeds]), strict=True)
        with tf.GradientTape() as tape, keras.StatelessScope(mapping, collect_losses=True) as scope:
            before = [scope.get_current_value(x) for x in variables.non_trainable]
            watched = [scope.get_current_value(x) for x in variables.trainable]
            tape.watch(watched)
            output = wrapper.forward_pass(batch, training)
            penalty = sum(tf.reduce_sum(tf.cast(term, output.loss.dtype)) for term in model.losses)
        renewed = [tf.ensure_shape(scope.get_current_value(x), x.shape) for x in metrics]
        result = _result(output._replace(loss=output.loss - penalty), batch, renewed)
        if not training:
            return result
        after = [scope.get_current_value(x) for x in variables.non_trainable]
        changing[:] = [at for at, value in enumerate(after) if value is not before[at]]
        state = [tf.ensure_shape(after[at], before[at].shape) for at in changing]
        return result._replace(gradients=_gradients(tape, output.loss, watched), state=state)

    def finalize(totals: Any) -> Any:
        with keras.StatelessScope(list(zip(metrics, totals, strict=True))):
            return wrapper.report_local_outputs()

    def constrain(trainable: Any) -> list[Any]:
        pairs = zip(variables.trainable, trainable, strict=True)
        return [x if owner.constraint is None else owner.constraint(x) for owner, x in pairs]

    weights, totals = _values(variables), [np.zeros(x.shape, x.dtype) for x in metrics]
    passes = _passes(run, weights, totals, wrapper.batch_type)
    is_constrained = any(owner.constraint is not None for owner in variables.trainable)
    return LocalModel(
        **passes,
        finalize=computation(finalize, infer_type(totals)),
        changing=tuple(changing),
        constrain=computation(constrain, infer_type(weights.trainable)) if is_constrained else None,
        layers=containers.map_structure(functools.partial(_layer_names, _owners(model)), variables),
    )


def _owners(model: keras.Model) -> dict[int, set[str]]:
    owners: dict[int, set[str]] = collections.defaultdict(set)
    waiting = list(model.layers)
    while waiting:
        layer = waiting.pop()
        waiting += getattr(layer, "layers", ())
        for weight in layer.weights:
            owners[id(weight)] |= {layer.name, type(layer).__name__}
    return owners


def _layer_names(owners: dict[int, set[str]], weight: Any) -> frozenset[str]:
    return frozenset(owners[id(weight)])


def _from_variables(model_fn: Callable[[], VariableModel], example: VariableModel) -> LocalModel:
    def restored(totals: Any, weights: ModelWeights | None = None) -> VariableModel:
        model = model_fn()
        if weights is not None:
            weights.assign_weights_to(model)
        for variable, total in zip(model.local_variables, totals, strict=True):
            variable.assign(total)
        return model

    def run(weights: Any, totals: Any, batch: Any, seed: Any, training: bool) -> BatchResult:
        model = restored(totals, weights)
        with tf.GradientTape() as tape:
            output = model.forward_pass(batch, training=training)
        result = _result(output, batch, list(model.local_variables))
        if not training:
            return result
        trainable = [getattr(x, "_value", x) for x in model.trainable_variables]
        gradients = _gradients(tape, output.loss, trainable)
        return result._replace(gradients=gradients, state=list(model.non_trainable_variables))

    def report(totals: Any) -> Any:
        return restored(totals).report_local_unfinalized_metrics()

    def finalize(reports: Any) -> Any:
        finalizers = model_fn().metric_finalizers()
        return collections.OrderedDict(
            (name, finalizers[name](total) if name in finalizers else total)
            for name, total in containers.to_elements(reports)
            # A sum of the clients' mean losses would mean nothing; the loss is counted outside.
            if name is not None and (name != "loss" or name in finalizers)
        )

    weights, totals = (
        _values(ModelWeights.from_model(example)),
        _values(list(example.local_variables)),
    )
    reporter = computation(report, infer_type(totals))
    return LocalModel(
        **_passes(run, weights, totals, to_type(example.input_spec)),
        report=reporter,
        finalize=computation(finalize, reporter.type_signature.result),
        aggregate=getattr(example, "federated_output_computation", None),
        changing=tuple(range(len(weights.non_trainable))),
    )


def _from_functions(model: FunctionalModel) -> LocalModel:
    start, update, finalize = model.metrics_fns

    def run(weights: Any, totals: Any, batch: Any, seed: Any, training: bool) -> BatchResult:
        x, labels, sample_weight = split_batch(batch)
        with tf.GradientTape() as tape:
            tape.watch(weights.trainable)
            predictions = model.predict_on_batch(weights, x, training)
            loss = model.loss(predictions, labels, sample_weight)
        output = BatchOutput(loss, predictions, tf.shape(containers.flatten(x)[0])[0])
        result = _result(output, batch, update(totals, labels, output, sample_weight))
        return (
            result._replace(gradients=_gradients(tape, loss, weights.trainable))
            if training
            else result
        )

    weights, totals = _values(ModelWeights(*map(list, model.initial_weights))), _values(start())
    return LocalModel(
        **_passes(run, weights, totals, to_type(model.input_spec)),
        finalize=computation(lambda summed: finalize(summed), infer_type(totals)),
    )
