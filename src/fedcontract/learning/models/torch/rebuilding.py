"""Letting go of a large module that a `model_fn` built. Few things need it again."""

from __future__ import annotations

import functools
from collections.abc import Callable

import attrs

from fedcontract.learning.models.local import LocalModel
from fedcontract.torch.leaf import TorchLeaf
from fedcontract.tracing.computation import Computation


def without_module(model: LocalModel, build: Callable[[], LocalModel]) -> LocalModel:
    """The same model, which keeps no module until an eager run or a new trace needs one."""
    built = functools.cache(build)

    def detached(name: str) -> Computation:
        def retrace() -> TorchLeaf:
            return _leaf_of(built(), name)

        return Computation(attrs.evolve(_leaf_of(model, name), function=None, retrace=retrace))

    return attrs.evolve(
        model,
        train=detached("train"),
        evaluate=detached("evaluate"),
        example_gradient=lambda: built().example_gradient(),
    )


def _leaf_of(model: LocalModel, name: str) -> TorchLeaf:
    leaf = getattr(model, name).body
    assert isinstance(leaf, TorchLeaf)
    return leaf
