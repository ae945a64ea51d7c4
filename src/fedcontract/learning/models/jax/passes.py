"""A `JaxModel` as a `LocalModel`."""

from __future__ import annotations

import collections
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedcontract import arrays
from fedcontract.fingerprints.arrays import lent
from fedcontract.jax import arithmetic, computation
from fedcontract.learning.models.examples import example_type
from fedcontract.learning.models.files import WeightNames
from fedcontract.learning.models.jax.model import JaxModel
from fedcontract.learning.models.local import (
    BatchResult,
    LocalModel,
    check_batch_type,
    check_metric_names,
)
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import local_seed
from fedcontract.tracing.value import unpacked
from fedcontract.types.algebra import Type, to_type
from fedcontract.types.dtypes import is_float
from fedcontract.types.source import explain, type_error
from fedcontract.types.values import infer_type

_RETURNS = "Return loss, (loss, metrics) or (loss, metrics, state), with metrics in a dict."


def from_jax(model: JaxModel) -> LocalModel:
    """The computations of a `JaxModel`."""
    weights, batch_type = _first_weights(model), to_type(model.input_spec)
    _check(model, weights, batch_type)
    train, written = _leaf(model, weights, batch_type, training=True)
    evaluate, _ = _leaf(model, weights, batch_type, training=False)
    paths = [path for path, _ in jax.tree.leaves_with_path(model.state)]
    names, others = (_fields(leaf)[2].field_names for leaf in (train, evaluate))
    if names != others:
        problem = f"loss_fn gives the metrics {list(names)} in training, but else {list(others)}."
        raise ValueError(explain(problem, "Return the same metrics in both."))
    totals = collections.OrderedDict((name, np.float32(0)) for name in names), np.int64(0)
    types = infer_type(weights), infer_type(totals), batch_type, np.int64

    def finalize(totals: Any) -> Any:
        sums, count = unpacked(totals)
        return arrays.map_structure(lambda total: total / arrays.maximum(count, 1), sums)

    return LocalModel(
        initial_weights=weights,
        batch_type=batch_type,
        zero_totals=totals,
        train=_counting(train, types),
        evaluate=_counting(evaluate, types),
        finalize=federated_computation(finalize, types[1]),
        example_gradient=functools.partial(_example_gradient, model, types[0], batch_type),
        differentiate=_gradient_of,
        changing=tuple(written),
        statistics={at: jax.tree_util.keystr(paths[at]) for at in written},
        layers=ModelWeights(_path_names(model.params), _path_names(model.state)),
        weight_names=_weight_names(model),
    )


def _first_weights(model: JaxModel) -> ModelWeights:
    """The model's weights. JAX's own arrays never change, so on a CPU they need no copy."""
    copies = model.to_weights(model.params)
    pairs = zip(jax.tree.leaves(model.params), copies.trainable, strict=True)
    trainable = [lent(np.asarray(x)) if isinstance(x, jax.Array) else copy for x, copy in pairs]
    return copies._replace(trainable=trainable)


def _check(model: JaxModel, weights: ModelWeights, batch_type: Type) -> None:
    if not weights.trainable:
        raise ValueError(explain("The model's params have no array in them."))
    for path, weight in zip(_path_names(model.params), weights.trainable, strict=True):
        if not is_float(weight.dtype):
            raise type_error(
                f"The weight under {sorted(path)} is {weight.dtype}, which cannot be trained.",
                "Make it bfloat16, float16, float32 or float64, or put it in the model's state.",
            )
    check_batch_type(batch_type)


def _leaf(
    model: JaxModel, first: ModelWeights, batch_type: Type, *, training: bool
) -> tuple[Computation, list[int]]:
    """A pass over a batch, and the positions in the state that it writes to.

    Nothing of its own has 64 bits, which would change JAX's defaults.
    """
    written: list[int] = []

    def objective(trainable: Any, fixed: Any, batch: Any, key: Any) -> tuple[Any, Any]:
        loss, metrics, state = _called(model, ModelWeights(trainable, fixed), batch, key, training)
        means = [(name, jnp.mean(x, dtype=np.float32)) for name, x in metrics.items()]
        renewed = _new_state(model, state, fixed) if training else []
        written[:] = [at for at, new in enumerate(renewed) if new is not fixed[at]]
        return jnp.mean(loss), (collections.OrderedDict(means), [renewed[at] for at in written])

    def run(weights: Any, batch: Any, seed: Any) -> Any:
        arguments = *weights, batch, _key(seed)
        if training:
            (loss, rest), gradients = jax.value_and_grad(objective, has_aux=True)(*arguments)
        else:
            (loss, rest), gradients = objective(*arguments), []
        count = arrays.flatten(batch)[0].shape[0]
        return loss.astype(np.float32), count, rest[0], gradients, rest[1]

    run.__name__ = "train" if training else "evaluate"
    leaf: Computation = computation(run, infer_type(first), batch_type, (np.uint32, np.uint32))
    return leaf, written


def _example_gradient(model: JaxModel, weights_type: Type, batch_type: Type) -> Computation:
    """The gradient on one example. Only a model that takes a `key` is given a seed."""
    types = weights_type, example_type(batch_type)
    is_random = "key" in inspect.signature(model.loss_fn).parameters

    def example_gradient(weights: Any, example: Any, seed: Any) -> Any:
        batch = arrays.map_structure(lambda x: x[None], example)
        key = _key(seed) if is_random else None

        def loss(trainable: Any) -> Any:
            losses, _, _ = _called(model, ModelWeights(trainable, weights[1]), batch, key, True)
            # A label outside the classes makes the loss NaN, but leaves a finite, wrong gradient.
            mean = jnp.mean(losses)
            return mean * jnp.where(jnp.isfinite(mean), 1, jnp.nan).astype(mean.dtype)

        return jax.grad(loss)(weights[0])

    leaf = computation(example_gradient, *types, (np.uint32, np.uint32) if is_random else ())

    def seeded(weights: Any, example: Any) -> Any:
        return leaf(weights, example, _halves(local_seed()) if is_random else ())

    gradient: Computation = federated_computation(seeded, *types)
    return gradient


def _called(
    model: JaxModel, weights: ModelWeights, batch: Any, key: Any, training: bool
) -> tuple[Any, Mapping[str, Any], Any]:
    """The loss, metrics and state from `loss_fn`, which gets only the keywords that it names."""
    wanted = inspect.signature(model.loss_fn).parameters
    offered = {"key": key, "training": training, "state": model.state_of(weights)}
    keywords = {name: value for name, value in offered.items() if name in wanted}
    return _returned(model.loss_fn(model.params_of(weights), batch, **keywords))


def _halves(seed: Any) -> tuple[Any, ...]:
    return tuple(arrays.cast(x, np.uint32) for x in (seed, arrays.mix_seed(seed, 0)))


def _key(halves: Any) -> Any:
    return jax.random.wrap_key_data(jnp.stack(halves), impl="threefry2x32")


def _gradient_of(term: Callable[..., Any], *types: Type) -> Computation:
    def loss_term_gradient(weights: Any, inputs: Any) -> Any:
        return jax.grad(term, argnums=1)(arithmetic.apply, weights, inputs)

    gradient: Computation = computation(loss_term_gradient, *types)
    return gradient


def _fields(leaf: Computation) -> Any:
    """The types of a pass's loss, count, metrics, gradients and state."""
    return leaf.type_signature.result.children()


def _returned(result: Any) -> tuple[Any, Mapping[str, Any], Any]:
    members: tuple[Any, ...] = result if isinstance(result, tuple) else (result,)
    defaults: tuple[Any, ...] = None, {}, None
    loss, metrics, state = (members + defaults[len(members) :])[:3]
    if len(members) > 3 or not isinstance(loss, jax.Array) or not isinstance(metrics, Mapping):
        kinds = ", ".join(type(member).__name__ for member in members)
        raise type_error(f"loss_fn returns {kinds}.", _RETURNS)
    check_metric_names(metrics)
    return loss, metrics, state


def _new_state(model: JaxModel, state: Any, old: list[Any]) -> list[Any]:
    if state is None:
        return []
    found, expected = jax.tree.structure(state), jax.tree.structure(model.state)
    shapes = [list(map(jnp.shape, each)) for each in (jax.tree.leaves(state), old)]
    if (found, shapes[0]) != (expected, shapes[1]):
        raise type_error(
            f"loss_fn returns the state {found} with shapes {shapes[0]}, "
            f"but the model's is {expected} with shapes {shapes[1]}."
        )
    return [jnp.asarray(new, x.dtype) for new, x in zip(jax.tree.leaves(state), old, strict=True)]


def _counting(leaf: Computation, types: tuple[Any, ...]) -> Computation:
    """A pass as algorithms call it: with an int64 seed, and running totals."""

    def on_batch(weights: Any, totals: Any, batch: Any, seed: Any) -> BatchResult:
        loss, count, means, gradients, state = unpacked(leaf(weights, batch, _halves(seed)))
        sums, seen = unpacked(totals)
        count = arrays.cast(count, np.int64)
        sums = arrays.map_structure(lambda total, mean: total + mean * count, sums, means)
        return BatchResult(loss, count, (sums, seen + count), gradients, state)

    counting: Computation = federated_computation(on_batch, *types)
    return counting


def _weight_names(model: JaxModel) -> WeightNames:
    leaves = jax.tree.leaves_with_path({"params": model.params, "state": model.state})
    return WeightNames.by_paths(
        jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves
    )


def _path_names(tree: Any) -> list[set[str]]:
    """For each array of a tree, the keys that lead to it."""
    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    return [{jax.tree_util.keystr((key,), simple=True) for key in path} for path in paths]
