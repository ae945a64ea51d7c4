"""Letting go of a large module that a `model_fn` built. Only an eager run needs it again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from fedcontract.learning.models.local import LocalModel
from fedcontract.torch.leaf import TorchLeaf
from fedcontract.torch.running.eager import NotEagerError
from fedcontract.tracing.computation import Computation


def without_module(model: LocalModel, build: Callable[[], LocalModel]) -> LocalModel:
    """The same model, which keeps no module until its first eager run calls `build` for one."""
    built = functools.cache(build)

    def detached(leaf: TorchLeaf, rebuilt: Callable[[], Computation]) -> Computation:
        payload = leaf.payload

        def function(parts: Sequence[Any]) -> Any:
            # By now `model_fn` may give another model, as one does that reads a loop's variable.
            if (again := _leaf_of(rebuilt())).payload != payload:
                raise NotEagerError
            return again.function(parts)

        return Computation(attrs.evolve(leaf, function=function))

    return attrs.evolve(
        model,
        train=detached(_leaf_of(model.train), lambda: built().train),
        evaluate=detached(_leaf_of(model.evaluate), lambda: built().evaluate),
    )


def _leaf_of(computation: Computation) -> TorchLeaf:
    assert isinstance(computation.body, TorchLeaf)
    return computation.body
